"""Record each fusion pattern before and after its fix. Needs a GPU and PyTorch, not tracelens-mcp.

    python -m benchmarks.fusion_pairs FOLDER

`benchmarks.fusion_error` reads the folder.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile

Step = Callable[[], object]
CALLS = 3


def random(*dims: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(*dims, dtype=dtype, device="cuda", requires_grad=True)


def training(function: Callable[..., Any], *inputs: Any) -> Step:
    gradient = torch.randn_like(function(*inputs))
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    return lambda: torch.autograd.grad(function(*inputs), wanted, gradient)


def attention(q: Any, k: Any, v: Any, mask: Any) -> Any:
    scores = q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5 + mask
    return functional.dropout(scores.softmax(-1, dtype=torch.float32).to(q.dtype), 0.1) @ v


def fused_attention(q: Any, k: Any, v: Any, mask: Any) -> Any:
    return functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=0.1)


def biased_attention(q: Any, k: Any, v: Any, bias: Any) -> Any:
    """In an order that torch.compile does not rewrite to fused attention."""
    return ((q @ k.transpose(-2, -1) + bias) * 0.125).softmax(-1) @ v


def fused_biased_attention(q: Any, k: Any, v: Any, bias: Any) -> Any:
    return functional.scaled_dot_product_attention(q, k, v, attn_mask=bias * 0.125, scale=0.125)


def math_backend(q: Any, k: Any, v: Any) -> Any:
    with sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(q, k, v)


def rms_norm(x: Any, weight: Any) -> Any:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    centred = x - x.mean(-1, keepdim=True)
    return weight * (centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5)) + bias


def rope(x: Any, cos: Any, sin: Any) -> Any:
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def gelu(x: Any) -> Any:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3))))


def swiglu(gate: Any, up: Any) -> Any:
    return functional.silu(gate) * up


def chain(x: Any, scale: Any, shift: Any, residual: Any) -> Any:
    return torch.relu(x * scale + shift + residual)


def adam(**options: bool) -> Step:
    parameters = [random(2048, 2048, dtype=torch.float32) for _ in range(24)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return torch.optim.AdamW(parameters, **options).step


def pairs() -> Iterator[tuple[str, Step, Step]]:
    x, row, wide = random(8, 1024, 4096), random(4096), random(8, 1024, 11008)
    heads = [random(8, 16, 1024, 128) for _ in range(3)]
    table, mask = random(1, 1, 1024, 128).detach(), random(8, 1, 1024, 1024).detach()
    trained: dict[str, tuple[Any, Any, list[Any]]] = {
        "attention_mask_dropout": (attention, fused_attention, [*heads, mask]),
        "attention_compiled": (torch.compile(biased_attention), fused_biased_attention, [*heads, mask]),
        "attention_math_backend": (math_backend, functional.scaled_dot_product_attention, heads),
        "rms_norm": (rms_norm, lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6), [x, row]),
        "layer_norm": (layer_norm, lambda x, w, b: functional.layer_norm(x, w.shape, w, b), [x, row, random(4096)]),
        "rope": (rope, torch.compile(rope), [heads[0], table, table.clone()]),
        "gelu": (gelu, lambda x: functional.gelu(x, approximate="tanh"), [wide]),
        "swiglu": (swiglu, torch.compile(swiglu), [wide, random(*wide.shape)]),
        "chain": (chain, torch.compile(chain), [x, row.detach(), random(4096).detach(), random(*x.shape)]),
    }
    for name, (before, after, inputs) in trained.items():
        yield name, training(before, *inputs), training(after, *inputs)
    bias, left, right = row.detach(), random(8192, 1024).detach(), random(4096, 1024).detach()
    yield (
        "gelu_epilogue",
        lambda: functional.gelu(functional.linear(left, right, bias)),
        lambda: torch._addmm_activation(bias, left, right.t(), use_gelu=True),
    )
    yield "bias_epilogue", lambda: left @ right.t() + bias, lambda: functional.linear(left, right, bias)
    yield "adam_foreach", adam(foreach=True), adam(fused=True)
    yield "adam_by_tensor", adam(foreach=False), adam(fused=True)


def record(step: Step, path: Path) -> None:
    for _ in range(CALLS):
        step()
    torch.cuda.synchronize()
    with profile(record_shapes=True, with_stack=True) as profiler:
        for _ in range(CALLS):
            step()
    profiler.export_chrome_trace(str(path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, before, after in pairs():
        record(before, folder / f"{name}.before.json.gz")
        record(after, folder / f"{name}.after.json.gz")
        print(f"recorded {name}", flush=True)


if __name__ == "__main__":
    main()
