"""Why an op that only moves data is slow: elementwise ops, copies, indexing, optimizers and generated kernels."""

from math import prod

from tracelens_mcp.engine.costs.dtypes import SIZES
from tracelens_mcp.engine.costs.operands import Operand
from tracelens_mcp.engine.findings.compute.causes.settings import channels_last, compile_it, fuse_it
from tracelens_mcp.engine.findings.compute.diagnosis import Diagnose, Diagnosis
from tracelens_mcp.engine.findings.compute.work import Work, function_name
from tracelens_mcp.engine.text import plural, size

_INDEXED_KERNEL = r"(?<![a-z_])elementwise_kernel(_manual_unroll)?<\d+, ?\d+"
_SHORT_NS = 10_000
_NOT_VECTORISED = (
    "PyTorch uses wide loads only when all operands are dense and have one shape and type. Otherwise it works out "
    "each element's address, and loads it alone."
)


def cast(work: Work) -> Diagnosis | None:
    target, source = work.operands.at(0), work.operands.at(1)
    if work.unit.name != "aten::copy_" or not source.dtype or not target.dtype or source.dtype == target.dtype:
        return None
    shorter = min(source.type, target.type, key=SIZES.__getitem__)
    return Diagnosis(
        "dtype casts",
        f"It only casts {source.dtype} to {target.dtype}.",
        f"{compile_it(work)}, which folds the cast into the kernel beside it, or keep the tensor in {shorter} on "
        "both sides if accuracy allows.",
        "A cast on its own is a full read and write that computes nothing.",
    )


def layout_copy(work: Work) -> Diagnosis | None:
    loose = [operand for operand in work.operands[:2] if not operand.is_contiguous]
    if work.unit.name != "aten::copy_" or not loose:
        return None
    view = loose[-1]
    if len(view.dims) == 4 and view.strides and view.strides[1] == 1 and _is_dense(view):
        return Diagnosis(
            "copies between memory formats",
            f"It copies to or from strides {view.strides}, which are those of channels_last.",
            "keep one memory format from the data loader to the last convolution.",
            _NOT_VECTORISED,
        )
    return Diagnosis(
        "copies that only change the layout",
        f"It copies a view with strides {view.strides}, as .contiguous() or a reshape after a transpose does.",
        f"{compile_it(work)}, which writes this gradient in the layout that its reader needs."
        if work.is_backward
        else f"pass the view on as it is, since matmul and fused attention take strides, or {compile_it(work)}.",
        _NOT_VECTORISED,
    )


def concatenation(work: Work) -> Diagnosis | None:
    if not work.runs("CatArrayBatchedCopy"):
        return None
    parts = work.operands.at(0).items
    loose = sum(not part.is_contiguous for part in parts)
    views = f". With {plural(loose, 'strided view')} among them, the vectorised kernel cannot run" if loose else ""
    return Diagnosis(
        "concatenation",
        f"It only copies {plural(len(parts), 'tensor') if parts else 'tensors'} into one{views}.",
        f"{compile_it(work)}, which writes this gradient of a split or an unbind in place."
        if work.is_backward
        else f"have the producers write into slices of one buffer, or {compile_it(work)}, which does so.",
        "A concatenation computes nothing, and its general kernel works out an address for every element.",
    )


def strided(work: Work) -> Diagnosis | None:
    if work.library != "ATen" or work.runs("vectorized"):
        return None
    loose = next((operand for operand in work.operands.tensors if not _is_dense(operand)), None)
    orders = {operand.strides for operand in work.operands.tensors if operand.dims == work.operands.at(0).dims}
    if loose is None and len(orders) > 1 and work.runs(_INDEXED_KERNEL):
        loose = next((operand for operand in work.operands.tensors if not operand.is_contiguous), None)
    if loose is None or loose.stored < loose.numel:
        return None
    return Diagnosis(
        "strided operands",
        f"The {loose.dims} operand is a view with strides {loose.strides}, so loads are not vectorised.",
        f"do it before the transpose or slice, while the tensor is dense, or {compile_it(work)}.",
        _NOT_VECTORISED,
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
        f"{compile_it(work)}, which vectorises the broadcast and fuses it with its neighbours.",
        _NOT_VECTORISED,
    )


def mixed_types(work: Work) -> Diagnosis | None:
    types = sorted({operand.type for operand in work.operands.tensors if operand.dims} - {"bool"})
    if work.model != "elementwise" or len(types) < 2:
        return None
    return Diagnosis(
        "operands of different types",
        f"It mixes {' and '.join(types)}, so each element is converted as it is loaded.",
        f"give the operands one dtype where they are made, or {compile_it(work)}.",
        _NOT_VECTORISED,
    )


def indexed_kernel(work: Work) -> Diagnosis | None:
    if not work.runs(_INDEXED_KERNEL):
        return None
    return Diagnosis(
        "kernels that are not vectorised",
        "It ran on ATen's general elementwise kernel, so an operand is strided, broadcast or of another type.",
        f"make its operands dense and alike, or {compile_it(work)}.",
        _NOT_VECTORISED,
    )


def sorted_scatter(work: Work) -> Diagnosis | None:
    if not work.runs("indexing_backward_kernel"):
        return None
    return Diagnosis(
        "an accumulating index_put, which serialises repeated indices",
        "It ran on indexing_backward_kernel, the gradient of x[indices].",
        "index with torch.index_select or F.embedding in the forward pass, whose gradients add in parallel.",
        "That kernel sorts the indices, then one warp adds up all the rows that share an index.",
    )


def embedding_gradient(work: Work) -> Diagnosis | None:
    if work.model != "embedding" or not work.sizes.get("backward"):
        return None
    return Diagnosis(
        "a dense embedding gradient, made by sorting",
        f"It sorts {work.operands.at(1).numel:,} indices and sums their rows in {work.kernels_per_call:.0f} kernels, "
        f"into a {size(work.sizes['output_bytes'])} gradient.",
        f"{compile_it(work)}, which adds the rows in one kernel; for a very large table, pass sparse=True.",
        "Sorting makes the sum repeatable, and takes many short kernels.",
    )


def scattered_access(work: Work) -> Diagnosis | None:
    table = work.operands.at(0)
    if work.unit.category not in ("indexing", "embedding") or not work.unit.name.startswith("aten::") or not table.dims:
        return None
    return Diagnosis(
        "scattered reads and writes",
        f"It follows indices into a {table.dims} tensor of {size(table.bytes)}.",
        "sort and deduplicate the indices, and move whole rows (index_select, index_add_), not single elements.",
        "Memory is fetched in whole cache lines, and writes to a repeated index wait for each other.",
        "The roofline assumes sequential access, which random indices cannot reach.",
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
        "keep small parameters in one flat buffer, or put the optimizer's step under torch.compile.",
        "A launch takes a limited number of tensors in 64K-element blocks, so small tensors leave the GPU idle.",
    )


def generated_kernel(work: Work) -> Diagnosis | None:
    if not work.runs(r"^triton_(poi|red|per)_") or work.limit is None or work.limit.time_ns < _SHORT_NS:
        return None
    kind = "pointwise" if work.runs("^triton_poi") else "reduction"
    grid = f" in {plural(work.blocks, 'block')}" if work.blocks else ""
    return Diagnosis(
        "generated kernels with untuned block sizes",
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
        f"{layout}{compile_it(work)}, which keeps 8-bit offsets and fuses it with the activation.",
        "Overlapping windows read each element several times, in loads that are not vectorised.",
    )


def little_data(work: Work) -> Diagnosis | None:
    cost = work.unit.cost
    if cost is None or work.limit is None or work.limit.time_ns >= _SHORT_NS:
        return None
    blocks, units = work.blocks, work.compute_units
    grid = f", in {plural(blocks, 'block')} for {work.all_compute_units}" if blocks and units and blocks < units else ""
    return Diagnosis(
        "too little data to reach full bandwidth",
        f"It moves only {size(cost.bytes)}{grid}.",
        f"{fuse_it(work)}, or give each call a larger batch.",
        "Memory reaches its full rate only with many loads in flight, and a short kernel is mostly ramp and tail.",
    )


def dense_but_slow(work: Work) -> Diagnosis | None:
    cost = work.unit.cost
    if cost is None or not work.runs("vectorized_elementwise_kernel") or not work.is_memory_bound:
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
    *(cast, layout_copy, concatenation, sorted_scatter, embedding_gradient, scattered_access),
    *(tensor_lists, generated_kernel, pooling),
    *(mixed_types, strided, broadcast, indexed_kernel, little_data, dense_but_slow),
)


def _is_dense(operand: Operand) -> bool:
    """Without gaps in some order of its dimensions, as a channels-last tensor is."""
    if operand.strides is None:
        return True
    reach = sum((length - 1) * stride for length, stride in zip(operand.dims, operand.strides, strict=True))
    return reach + 1 <= prod(operand.dims) or 0 in operand.dims
