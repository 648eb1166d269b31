"""The scores that a softmax works on, and the products and other ops around them."""

from collections.abc import Sequence
from math import prod

from tracelens_mcp.engine.analyses.fusion.match import Fused, walk
from tracelens_mcp.engine.analyses.fusion.ops import STREAMING, Op, Role
from tracelens_mcp.engine.costs.attention import AttentionShape, attention_cost
from tracelens_mcp.engine.text import plural

BATCHED = ("bmm", "baddbmm")
ON_SCORES = STREAMING | {Role.GENERATED}


def generated_softmax(op: Op) -> str:
    """The name of a compiled reduction that holds a softmax or its gradient; else empty."""
    name = op.call.name if op.call and op.role is Role.GENERATED else ""
    return (
        name if name.startswith(("triton_per", "triton_red")) and "softmax" in name.replace("log_softmax", "") else ""
    )


def nearby(ops: Sequence[Op], at: int, step: int) -> list[int]:
    """Nearest first, up to an op that cannot lie inside attention. Look-ups can: position biases use them."""

    def may_lie_inside(op: Op) -> bool:
        return op.role in ON_SCORES or op.role is Role.PRODUCT or op.category in ("indexing", "embedding")

    return walk(ops, at, step, may_lie_inside, len(ops))[::step]


def writes_scores(product: Op, softmax: Op) -> bool:
    """True also where shapes were not recorded."""
    if not (product.cost and softmax.inputs):
        return True
    return product.elements == softmax.largest.numel and product.size("N") == softmax.largest.dims[-1]


def reads_scores(product: Op, softmax: Op) -> bool:
    if not (product.cost and softmax.inputs):
        return True
    return prod(map(product.size, "BMK")) == softmax.largest.numel and product.size("K") == softmax.largest.dims[-1]


def attention_shape(softmax: Op, key_width: int, value_width: int) -> AttentionShape | None:
    """With three dimensions, heads and sequences cannot be told apart: all count as heads."""
    dims = softmax.largest.dims
    if not (key_width and value_width and len(dims) > 1 and all(dims)):
        return None
    batch, heads = (dims[0], prod(dims[1:-2])) if len(dims) > 3 else (1, prod(dims[:-2]))
    return AttentionShape(batch, heads, heads, dims[-2], dims[-1], key_width, value_width)


def fused(
    shape: AttentionShape | None,
    dtype: str | None,
    *,
    backward: bool,
    causal: bool = False,
    mask_bytes: int = 0,
    dropout: bool = False,
) -> Fused:
    category = "sdpa_bwd" if backward else "sdpa_fwd"
    if shape is None or dtype is None:
        return Fused(category, None)
    cost = attention_cost(shape, dtype, causal=causal, backward=backward, bias_bytes=mask_bytes, dropout=dropout)
    return Fused(category, cost)


def drops_out(on_scores: Sequence[Op]) -> bool:
    """A compiled kernel is named after the ops in it."""
    return any(op.call and ("dropout" in op.call.name or op.name == "bernoulli") for op in on_scores)


def describe(shape: AttentionShape | None, dtype: str | None) -> str | None:
    if shape is None:
        return None
    batch = f"batch {shape.B}, " if shape.B > 1 else ""
    return f"{batch}{plural(shape.Hq, 'head')} of {shape.dqk}, {shape.Sq}x{shape.Sk} scores, {dtype}"
