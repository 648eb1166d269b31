"""Why an op that only moves data is slow: elementwise ops, optimizers and generated kernels."""

import re

from tracelens_mcp.engine.findings.compute.causes.copies import DENSE_ONCE, NOT_VECTORISED
from tracelens_mcp.engine.findings.compute.causes.settings import COMPILED_OPTIMIZER, channels_last, compile_it, fuse_it
from tracelens_mcp.engine.findings.compute.diagnosis import Diagnose, Diagnosis
from tracelens_mcp.engine.findings.compute.targets import SHORT_NS, is_short
from tracelens_mcp.engine.findings.compute.work import Work, function_name
from tracelens_mcp.engine.text import plural, size

_INDEXED_KERNEL = r"(?<![a-z_])elementwise_kernel(_manual_unroll)?<\d+, ?\d+"
_COSTLY = r"gelu|erf|tanh|exp|log(?!ical)|sin|cos|sigmoid|silu|mish|softplus"


def strided(work: Work) -> Diagnosis | None:
    if work.library != "ATen" or work.runs("vectorized"):
        return None
    loose = next((operand for operand in work.operands.tensors if not operand.is_dense), None)
    orders = {operand.strides for operand in work.operands.tensors if operand.dims == work.operands.at(0).dims}
    if loose is None and len(orders) > 1 and work.runs(_INDEXED_KERNEL):
        loose = next((operand for operand in work.operands.tensors if not operand.is_contiguous), None)
    if loose is None or loose.stored < loose.numel:
        return None
    fix = DENSE_ONCE if loose.is_dense else "do it before the slice, while the tensor is dense"
    return Diagnosis(
        "strided operands",
        f"The {loose.dims} operand is a view with strides {loose.strides}, so loads are not vectorised.",
        f"{fix}. Or {compile_it(work)}.",
        NOT_VECTORISED,
    )


def broadcast(work: Work) -> Diagnosis | None:
    sized = sorted((each for each in work.operands.tensors if each.dims), key=lambda operand: operand.stored)
    if work.model != "elementwise" or not sized or not work.runs(_INDEXED_KERNEL):
        return None
    if sized[0].stored >= work.sizes["elements"]:
        return None
    return Diagnosis(
        "broadcasts, which are not vectorised",
        f"Broadcasting {plural(sized[0].stored, 'value')} over {work.sizes['elements']:,} puts it on the kernel "
        "that indexes each element.",
        f"{compile_it(work, ', which vectorises the broadcast and fuses it with its neighbours')}.",
        NOT_VECTORISED,
    )


def mixed_types(work: Work) -> Diagnosis | None:
    types = sorted({operand.type for operand in work.operands.tensors if operand.dims} - {"bool"})
    if work.model != "elementwise" or len(types) < 2:
        return None
    return Diagnosis(
        "operands of different types",
        f"It mixes {' and '.join(types)}, so each element is converted as it is loaded.",
        f"give the operands one dtype where they are made, or {compile_it(work)}.",
        NOT_VECTORISED,
    )


def indexed_kernel(work: Work) -> Diagnosis | None:
    if not work.runs(_INDEXED_KERNEL):
        return None
    return Diagnosis(
        "kernels that are not vectorised",
        "It ran on ATen's general elementwise kernel, so an operand is strided, broadcast or of another type.",
        f"make its operands dense and alike, or {compile_it(work)}.",
        NOT_VECTORISED,
    )


def tensor_lists(work: Work) -> Diagnosis | None:
    if work.unit.category not in ("multi_tensor_apply", "optimizer") or not work.runs("multi_tensor_apply"):
        return None
    blocks, units = work.blocks, work.compute_units
    grid = f" A launch has {plural(blocks, 'block')} for {work.all_compute_units}." if blocks and units else ""
    if work.unit.name.startswith("aten::_foreach"):
        return Diagnosis(
            "one pass over the parameters for each step of the update",
            f"It is one of a series of foreach ops, each of which reads and writes whole tensor lists.{grid}",
            "if it is the optimizer's, construct that with fused=True; otherwise compile the function around it.",
            "A launch takes a limited number of tensors in 64K-element blocks, so small tensors leave the GPU idle.",
        )
    if not blocks or not units or blocks >= 2 * units:
        return None
    return Diagnosis(
        "launches with too few blocks",
        grid.strip(),
        f"keep small parameters in one flat buffer, or try {COMPILED_OPTIMIZER}.",
        "A launch takes a limited number of tensors in 64K-element blocks, so small tensors leave the GPU idle.",
    )


def generated_kernel(work: Work) -> Diagnosis | None:
    if not work.runs(r"^triton_(poi|red|per)_") or work.limit is None or work.limit.time_ns < SHORT_NS:
        return None
    kind = "pointwise" if work.runs("^triton_poi") else "reduction"
    grid = f" in {plural(work.blocks, 'block')}" if work.blocks else ""
    return Diagnosis(
        "generated kernels below full bandwidth",
        f"This {kind} kernel from Inductor covers {work.sizes.get('elements', 0):,} elements{grid}.",
        "recompile with TORCHINDUCTOR_COORDINATE_DESCENT_TUNING=1, and read its loads with TORCH_LOGS=output_code.",
        "Inductor picks block sizes from a short list unless it is asked to search.",
    )


def pooling(work: Work) -> Diagnosis | None:
    if work.limit is None or not work.runs(r"max_pool_(forward|backward)_n(chw|hwc)"):
        return None
    layout = f"{channels_last(work)}, or " if work.runs("_nchw") else ""
    return Diagnosis(
        "max pooling with 64-bit indices",
        f"{function_name(work.kernel)} visits each window element by element, with an int64 index for every output.",
        f"{layout}{compile_it(work, ', which keeps 8-bit offsets and fuses it with the activation')}.",
        "Overlapping windows read each element several times, in loads that are not vectorised.",
    )


def little_data(work: Work) -> Diagnosis | None:
    cost = work.unit.cost
    if cost is None or not is_short(work):
        return None
    blocks, units = work.blocks, work.compute_units
    grid = f", in {plural(blocks, 'block')} for {work.all_compute_units}" if blocks and units and blocks < units else ""
    return Diagnosis(
        "too little data to reach full bandwidth",
        f"It moves only {size(cost.bytes)}{grid}.",
        f"{fuse_it(work)}, or give each call a larger batch.",
        "Memory reaches its full rate only with many loads in flight, and a short kernel is mostly ramp and tail.",
    )


def rolling(work: Work) -> Diagnosis | None:
    if not work.runs("roll_cuda_kernel"):
        return None
    return Diagnosis(
        "torch.roll, which copies element by element",
        "It ran on roll_cuda_kernel, which makes one pass over the tensor for each rolled dimension.",
        f"{compile_it(work, ', which turns the shift into an index in the kernel that reads it')}.",
        "Each thread works out one address with 64-bit divisions, and moves one element.",
    )


def costly_function(work: Work) -> Diagnosis | None:
    if not work.runs("vectorized_elementwise_kernel") or work.sizes.get("dtype") not in ("bf16", "fp16"):
        return None
    if not re.match(_COSTLY, work.unit.name.removeprefix("aten::")) or (work.efficiency or 0) < 0.4:
        return None
    return Diagnosis(
        "costly arithmetic on each element",
        "Its loads are vectorised, but it evaluates a transcendental function in FP32 for every two-byte value.",
        f"{fuse_it(work)}.",
        "The roofline counts a few operations for each element. This takes tens, which memory no longer hides.",
    )


def dense_but_slow(work: Work) -> Diagnosis | None:
    cost = work.unit.cost
    if cost is None or not work.runs("vectorized_elementwise_kernel") or not work.is_memory_bound:
        return None
    if work.limit and work.limit.time_ns < SHORT_NS:
        return None
    shorter = " Keeping these tensors in BF16 would halve the bytes." if work.sizes.get("dtype") == "fp32" else ""
    return Diagnosis(
        "poor bandwidth on large dense tensors",
        f"It moves {size(cost.bytes)} with the vectorised kernel, so neither layout nor size explains that.",
        "time it alone (export with format replay) to rule out a shared or throttled GPU, then capture its counters "
        f"with the command in this finding's detail.{shorter}",
        "A dense elementwise kernel is normally limited by memory alone. What else can slow it is costly arithmetic, "
        "a lowered clock, or another process on the GPU.",
    )


CAUSES: tuple[Diagnose, ...] = (
    *(tensor_lists, generated_kernel, pooling, rolling),
    *(mixed_types, strided, broadcast, indexed_kernel, little_data, costly_function, dense_but_slow),
)
