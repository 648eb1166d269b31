"""A backward pass that autograd's links do not lead to: it was compiled, or its forward pass is out of scope."""

from collections.abc import Sequence

from tracelens_mcp.engine.analyses.fusion.match import Match
from tracelens_mcp.engine.analyses.fusion.ops import Op
from tracelens_mcp.engine.analyses.fusion.patterns.attention import advice, scores

_PRODUCTS = 4  # for the gradients of V, the scores, K and Q
_UNMASKED = "A backward pass matched without its forward pass is taken not to be causal."


def is_anchor(op: Op) -> bool:
    return op.name == "_softmax_backward_data" or "softmax_backward" in scores.generated_softmax(op)


def match(ops: Sequence[Op], at: int) -> Match | None:
    softmax = ops[at]
    before = _products(ops, at, -1)[: _PRODUCTS // 2]
    after = _products(ops, at, 1)[: _PRODUCTS - len(before)]
    of_scores = next((ops[index] for index in before if scores.writes_scores(ops[index], softmax)), None)
    of_queries = next((ops[index] for index in after if scores.reads_scores(ops[index], softmax)), None)
    if of_scores is None or of_queries is None:
        return None
    members = [
        index
        for index in range(before[-1], after[-1] + 1)
        if index in (at, *before, *after)
        or (ops[index].role in scores.ON_SCORES and ops[index].covers(softmax.elements))
    ]
    shape, dtype = scores.attention_shape(softmax, of_queries.size("N"), of_scores.size("K")), of_scores.largest.dtype
    return Match(
        "attention",
        members,
        softmax.place,
        scores.describe(shape, dtype),
        "high" if shape else "medium",
        advice.replacement(softmax, [], shape, dtype, masked=False, causal=False),
        None,
        scores.fused(shape, dtype, backward=True, dropout=scores.drops_out([ops[index] for index in members])),
        _UNMASKED if shape else None,
        advice.setting(softmax),
    )


def _products(ops: Sequence[Op], at: int, step: int) -> list[int]:
    """Batched products that read or write something of the scores' size, nearest first."""
    size = ops[at].largest.numel if ops[at].inputs else None

    def touches_scores(op: Op) -> bool:
        return op.covers(size) or any(operand.numel == size for operand in op.inputs)

    return [
        index
        for index in scores.nearby(ops, at, step)
        if ops[index].name in scores.BATCHED and touches_scores(ops[index])
    ]
