"""Work on a product's output that the product's own kernel could do before it writes: bias, activation, residual."""

from collections.abc import Sequence
from itertools import pairwise

from tracelens_mcp.engine.analyses.fusion.match import AroundAnchor, Match, streamed, walk
from tracelens_mcp.engine.analyses.fusion.ops import Op, Role

_ORDER = ("scale", "bias", "activation", "residual")
_ACTIVATIONS = ("relu", "gelu", "silu", "tanh")
_AUTOTUNED = 'a GEMM with that epilogue, which torch.compile(mode="max-autotune") generates'
_ASSUMPTION = "An epilogue is charged its own operands and one more write of the output; the GEMM is not counted."


def _is_anchor(op: Op) -> bool:
    return op.role is Role.PRODUCT and not op.backward and op.elements is not None


def _match(ops: Sequence[Op], at: int) -> Match | None:
    product = ops[at]
    tail = walk(ops, at, 1, lambda op: op.role is Role.POINTWISE and op.elements == product.elements, len(_ORDER))
    members = [ops[index] for index in tail]
    parts = [part for op in members if op.cost and (part := _part(op, product))]
    if not parts or len(parts) < len(tail) or any(_ORDER.index(a) >= _ORDER.index(b) for a, b in pairwise(parts)):
        return None
    output = product.size("output_bytes")
    operands = sum(max(op.size("input_bytes") - output, 0) for op in members)
    m, n, k = map(product.size, "MNK")
    batch = f"{product.size('B')} x " if product.size("B") > 1 else ""
    return Match(
        "gemm_epilogue",
        tail,
        members[0].place,
        f"{' + '.join(parts)} after {batch}({m},{k})x({k},{n}) {product.largest.dtype}",
        "low" if parts == ["residual"] else "medium",
        _replacement(parts, members, product),
        streamed("gemm", operands + members[-1].size("output_bytes"), kernels=0),
        assumption=_ASSUMPTION,
    )


def _part(op: Op, product: Op) -> str | None:
    if op.largest.dims[-1:] != (product.size("N"),):
        return None
    if op.label in _ACTIVATIONS:
        return "activation"
    if op.name in ("mul", "div") and len(op.inputs) == 1:
        return "scale"
    if op.name != "add" or len(op.inputs) != 2:
        return None
    smaller = min(operand.stored for operand in op.inputs)
    return "bias" if smaller == product.size("N") else "residual" if smaller == product.elements else None


def _replacement(parts: list[str], members: list[Op], product: Op) -> str:
    if parts == ["scale"]:
        return "no kernel at all: fold the scale into the weights, or pass it as addmm's or baddbmm's alpha"
    if product.name not in ("mm", "addmm"):
        return _AUTOTUNED
    if parts == ["bias"] and product.name == "mm":
        return "F.linear(x, weight, bias), on a contiguous x so that it runs as one addmm"
    activation = members[-1].label
    if activation in ("relu", "gelu") and "scale" not in parts:
        gelu = ", use_gelu=True" if activation == "gelu" else ""
        return f"{_AUTOTUNED}; for inference, torch._addmm_activation(bias, x, weight.t(){gelu})"
    return _AUTOTUNED


PATTERN = AroundAnchor(_is_anchor, len(_ORDER), _match)
