"""Attention over a paged KV cache. Shapes give the heads; the step's token statistics give the work."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tracelens_mcp.engine.costs.ceilings import matrix_math
from tracelens_mcp.engine.costs.dtypes import SIZES, bytes_of
from tracelens_mcp.engine.costs.model import Cost, OpCall
from tracelens_mcp.engine.costs.operands import Operands, UnreadableError
from tracelens_mcp.engine.costs.registry import cost_model
from tracelens_mcp.engine.trace.kernel_categories import category_of_kernel

# For prefill (c) and decode (g) requests, with q tokens scheduled and k tokens of context: Σq, Σk, Σq², Σq·k.
STEP_STATISTICS = ("c_sq", "c_sk", "c_sqsq", "c_sqsk", "g_sq", "g_sk", "g_sqsq", "g_sqsk")

_FP8_CACHE_KERNEL = re.compile(r"(?i:kve4m3)|Fp8KVCacheDataType\)[12]")
_FULL_CONTEXT = "Every layer is taken to attend to the whole context; a sliding-window layer does less."


class _Slots(NamedTuple):
    q: int
    k: int  # V follows. Both end in (heads, size)
    is_cache: bool  # whether K is the cache itself, and so shows its type


_SLOTS = {
    "vllm::unified_attention": _Slots(0, 1, False),
    "vllm::unified_attention_with_output": _Slots(0, 1, False),
    "sglang::unified_attention_with_output": _Slots(0, 1, False),
    "aiter::mha_batch_prefill": _Slots(0, 1, True),
    "aiter::paged_attention_ragged": _Slots(2, 3, True),
    "sglang_profiler::attention_paged_attention_ragged": _Slots(2, 3, True),
    "_vllm_fa2_C::varlen_fwd": _Slots(0, 1, True),
    "_vllm_fa3_C::fwd": _Slots(0, 1, True),
    "sgl_kernel::fwd": _Slots(0, 1, True),
}


def _category(call: OpCall, kernel: str) -> str:
    return "kv_cache" if category_of_kernel(kernel) == "kv_cache" else "inferenceattention"


@cost_model(*_SLOTS, category=_category, per_step=True, wraps=True)
def paged_attention(call: OpCall, operands: Operands) -> Cost | None:
    if any(call.context.get(key) is None for key in STEP_STATISTICS):
        return None
    slots = _SLOTS.get(call.name) or _SLOTS[call.name.rpartition("_")[0]]
    q, k, v = operands.tensor(slots.q), operands.tensor(slots.k), operands.tensor(slots.k + 1)
    (hq, dqk), (hkv, dk), dv = q.dims[1:], k.dims[-2:], v.dims[-1]
    tokens, context_tokens, pairs = _work(call.context)
    if dk != dqk or tokens > q.dims[0] or (call.name.endswith("fwd") and len(k.dims) != 4):
        raise UnreadableError  # not this step's attention over the cache: an image encoder's, or a draft model's
    fp8_cache = q.dtype == "fp8" or any(_FP8_CACHE_KERNEL.search(kernel) for kernel in call.kernels)
    cache_dtype = k.type if slots.is_cache else "fp8" if fp8_cache else k.type
    out_dtype = q.type if SIZES[q.type] > 1 else "bf16"
    cache = bytes_of(context_tokens * hkv * (dqk + dv), cache_dtype)
    read, written = bytes_of(tokens * hq * dqk, q.type) + cache, bytes_of(tokens * hq * dv, out_dtype)
    parameters = {
        **{"tokens": tokens, "context_tokens": context_tokens, "Hq": hq, "Hkv": hkv, "dqk": dqk, "dv": dv},
        **{"dtype": q.dtype, "cache_dtype": cache_dtype, "cache_bytes": cache},
        **{"input_bytes": read, "output_bytes": written},
    }
    assumptions = () if call.context.get("sliding_window") else (_FULL_CONTEXT,)
    flops = round(2 * hq * (dqk + dv) * pairs)
    return Cost(flops, read + written, matrix_math(q.type), "paged_attention", parameters, assumptions)


def _work(step: Mapping[str, Any]) -> tuple[int, int, float]:
    """Query tokens, context tokens read, and query and key pairs scored."""
    prefill_pairs, decode_pairs, decode_context = step["c_sqsk"] - step["c_sqsq"] / 2, step["g_sqsk"], step["g_sk"]
    if window := step.get("sliding_window"):
        prefill_pairs = min(prefill_pairs, step["c_sq"] * window)
        decode_pairs, decode_context = (min(total, step["g_sq"] * window) for total in (decode_pairs, decode_context))
    return step["c_sq"] + step["g_sq"], step["c_sk"] + decode_context, prefill_pairs + decode_pairs
