"""Triton kernels that torch.compile generates. Their op lists inputs and outputs alike, then the loop sizes."""

from itertools import permutations
from math import prod

from tracelens_mcp.engine.costs.build import total_bytes
from tracelens_mcp.engine.costs.ceilings import vector_math
from tracelens_mcp.engine.costs.dtypes import bytes_of
from tracelens_mcp.engine.costs.gemm import gemm_cost
from tracelens_mcp.engine.costs.model import Cost, OpCall
from tracelens_mcp.engine.costs.operands import Operand, Operands
from tracelens_mcp.engine.costs.registry import cost_model

_PART_USED = 8  # a tensor this many times the loop's size is sliced or indexed, not streamed
_MAX_TEMPLATE_TENSORS = 8
_MOVED_ONCE = "Each tensor counts once, so a buffer updated in place moves more than this."


@cost_model(pattern=r"triton_(poi|red|per|for|spl|mix)_\w+", category="triton")
def fused_loop(call: OpCall, operands: Operands) -> Cost | None:
    tensors = operands.tensors
    if not tensors:
        return None
    points = _loop_size(call, operands)
    touched = [_touched(tensor, tensors, points) for tensor in tensors]
    moved = sum(bytes_of(count, tensor.type) for count, tensor in zip(touched, tensors, strict=True))
    elements = max(touched)
    dtype = tensors[touched.index(elements)].type
    parameters = {"elements": elements, "tensors": len(tensors), "dtype": dtype}
    return Cost(elements, moved, vector_math("fp32"), "triton", parameters, (_MOVED_ONCE,))


def _loop_size(call: OpCall, operands: Operands) -> int | None:
    """The trailing scalars are the loop's extents: one or more if pointwise, two or more with a reduction."""
    scalars = [operands.integer(slot) for slot in range(len(operands)) if not operands[slot].is_tensor]
    sizes = [size for size in scalars if size]
    if not sizes or None in scalars:
        return None
    # Other scalars may be among them. Too large a product only makes `_touched` count a tensor whole.
    return prod(sizes[-3:]) if call.name[7:10] != "for" else None


def _touched(tensor: Operand, tensors: list[Operand], points: int | None) -> int:
    if points and tensor.stored > _PART_USED * points:
        return points
    if len(tensor.dims) == 2:  # an embedding table, if there are indices and a result with a row for each
        counts = {other.numel for other in tensors if other.dtype in ("int32", "int64") and other.dims}
        for other in tensors:
            same_rows = other.dims[-1:] == tensor.dims[-1:] and other.dtype == tensor.dtype
            if same_rows and prod(other.dims[:-1]) in counts and other.numel * _PART_USED < tensor.numel:
                return other.numel
    return tensor.stored


@cost_model(pattern=r"triton_tem_fused\w*_(add|b|badd)?mm(_\w+)?", category="gemm")
def matmul_template(call: OpCall, operands: Operands) -> Cost | None:
    """The two factors are the first pair whose product has the size of another argument."""
    tensors = operands.tensors
    for a, b, out in permutations(tensors[:_MAX_TEMPLATE_TENSORS], 3):
        if len(a.dims) < 2 or len(b.dims) < 2 or a.dims[-1] != b.dims[-2]:
            continue
        if out.numel == prod(a.dims[:-1]) * b.dims[-1]:
            epilogue = total_bytes(tensors) - total_bytes((a, b, out))
            return gemm_cost(a, b, call.kernels, out_dtype=out.dtype, extra_bytes=epilogue)
    return None
