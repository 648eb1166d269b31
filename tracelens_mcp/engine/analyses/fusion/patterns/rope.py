"""Rotary position embedding written out, in its two usual forms."""

from collections.abc import Sequence

from tracelens_mcp.engine.analyses.fusion.match import AroundAnchor, Match, streamed
from tracelens_mcp.engine.analyses.fusion.ops import Op, Role, shape_of

# The names of the ops before the join and after it.
_FORMS = (
    (("mul", "neg"), ("mul", "add")),  # x * cos + cat(-x2, x1) * sin
    (("neg",), ("mul", "mul", "add")),  # the same with the rotation first
    (("mul", "mul", "sub", "mul", "mul", "add"), ()),  # cat(x1 * cos - x2 * sin, x2 * cos + x1 * sin)
    (("mul", "mul", "add", "mul", "neg", "mul", "add"), ()),  # cat(x1 * cos + x2 * sin, x1 * -sin + x2 * cos)
    (("mul", "mul", "add", "neg", "mul", "mul", "add"), ()),
)


def _match(ops: Sequence[Op], at: int) -> Match | None:
    for before, after in _FORMS:
        span = range(at - len(before), at + len(after) + 1)
        if tuple(ops[index].name for index in span) == (*before, "cat", *after):
            return _rotation([ops[index] for index in span], span, ops[at])
    return None


def _rotation(members: list[Op], span: range, join: Op) -> Match | None:
    full = join.elements
    products = [op for op in members if op.name == "mul"]
    if not all(op.covers(full, full and full // 2) for op in products):
        return None
    x = products[0].largest
    moved = None
    if full and products[0].elements and members[-1].cost and len(products[0].inputs) == 2:
        table = min(operand.bytes for operand in products[0].inputs)
        moved = x.bytes * full // products[0].elements + 2 * table + members[-1].size("output_bytes")
    replacement = "one kernel, by putting it under torch.compile or calling flash_attn's apply_rotary_emb"
    return Match(
        "rope",
        span,
        products[0].place,
        shape_of(x),
        "high" if moved or join.mentions("rotary", "rope", "rotate") else "medium",
        replacement,
        streamed("rope_fwd", moved),
        streamed("rope_bwd", moved),
    )


PATTERN = AroundAnchor(lambda op: op.role is Role.JOIN, max(len(before) for before, _ in _FORMS), _match)
