"""Norms written out: a statistic over each row, its root, and the scaling of the row."""

from collections.abc import Sequence
from itertools import takewhile

from tracelens_mcp.engine.analyses.fusion.match import AroundAnchor, Match, streamed, walk
from tracelens_mcp.engine.analyses.fusion.ops import Op, Role, shape_of
from tracelens_mcp.engine.results.fusion_candidates import PatternName

_ROOTED = ("std", "std_mean", "norm", "linalg_vector_norm")  # reductions that take the root themselves
_CENTRED = ("sub", "var", "var_mean", "std", "std_mean")
_STATISTICS = ("mean", "sum", "var", "var_mean", *_ROOTED)
_ON_STATISTIC = ("add", "mul", "div", "clamp", "clamp_min", "reciprocal")
_MOST_EACH_SIDE = 8


def _is_anchor(op: Op) -> bool:
    return op.name in ("rsqrt", "sqrt", *_ROOTED) and not op.backward


def _match(ops: Sequence[Op], at: int) -> Match | None:
    anchor = ops[at]
    statistic = next((op for op in ops[at::-1][:5] if op.name in _STATISTICS), None)
    if statistic is None:
        return None
    full, rows = statistic.elements, statistic.size("outputs") or None
    if anchor is not statistic and not anchor.covers(rows):
        return None
    before = _trimmed(ops, walk(ops, at, -1, lambda op: _leads(op, anchor, full, rows), _MOST_EACH_SIDE))
    after = _scaling(ops, at, full, rows)
    members = [ops[index] for index in (*before, at, *after)]
    if statistic not in members or not after or _is_global(statistic):
        return None

    pattern = _kind(members, statistic)
    source = next((op for op in members if op.elements == full), statistic).largest
    last = members[-1]
    known = source.is_tensor and last.cost is not None
    read, written = source.bytes, last.size("output_bytes")
    return Match(
        pattern,
        [*before, at, *after],
        anchor.place,
        shape_of(source),
        "high" if known or anchor.mentions("norm") else "medium",
        _replacement(pattern, statistic),
        streamed("rmsnorm" if pattern == "rms_norm" else "norm_fwd", read + written if known else None),
        # One kernel for the input's gradient and one for the weight's: both read the input and the output's gradient.
        streamed("norm_bwd", 3 * read + 2 * written if known else None, kernels=2),
    )


def _is_global(statistic: Op) -> bool:
    """One figure for a whole tensor, as in gradient clipping, rather than for a batch of one row."""
    dims = statistic.largest.dims
    return statistic.size("outputs") == 1 and (len(dims) < 2 or dims[-1] != statistic.elements)


def _leads(op: Op, anchor: Op, full: int | None, rows: int | None) -> bool:
    if op.backward or op.place.module != anchor.place.module:
        return False
    if op.name in (*_STATISTICS, "pow", "square", "sub") or op.is_cast:
        return op.covers(full)
    return (op.name in _ON_STATISTIC and op.covers(rows)) or (op.name == "mul" and op.covers(full))


def _trimmed(ops: Sequence[Op], before: list[int]) -> list[int]:
    """A norm starts at its cast if it has one; else at its first reduction, or the squaring just ahead of that."""
    first = next((index for index in before if ops[index].role is Role.REDUCE), None)
    if first is None:
        return [index for index in before[-1:] if ops[index].is_cast]
    if first - 1 in before and ops[first - 1].name in ("pow", "square", "mul"):
        first -= 1
    if first - 1 in before and ops[first - 1].is_cast:
        first -= 1
    return [index for index in before if index >= first]


def _scaling(ops: Sequence[Op], at: int, full: int | None, rows: int | None) -> list[int]:
    """The ops after the root, up to the last that works on whole rows; empty unless one scales them."""
    anchor = ops[at]
    width = full // rows if full and rows else None

    def follows(op: Op) -> bool:
        if op.backward or op.place.module != anchor.place.module:
            return False
        if op.role is Role.COPY:
            widens = op.size("output_bytes") > op.size("input_bytes")  # that starts something else
            return op.is_cast and (op.covers(width) or (op.covers(full) and not widens))
        if op.name not in (*_ON_STATISTIC, "sub"):
            return False
        if not op.inputs or op.elements != full:
            return op.covers(rows, width)
        return len(op.inputs) == 1 or min(operand.stored for operand in op.inputs) in (rows, width)

    after = walk(ops, at, 1, follows, _MOST_EACH_SIDE)
    if full is None:  # without shapes, an add may be the residual's
        after = list(takewhile(lambda index: ops[index].name != "add" or index == at + 1, after))[:3]
    while after and not ops[after[-1]].covers(full):
        after.pop()
    return after if any(ops[index].name in ("mul", "div") and ops[index].covers(full) for index in after) else []


def _kind(members: list[Op], statistic: Op) -> PatternName:
    if any(op.name in _CENTRED for op in members):
        return "layer_norm"
    return "rms_norm" if statistic.name == "mean" or statistic.mentions("rms") else "l2_norm"


def _replacement(pattern: PatternName, statistic: Op) -> str:
    dims, rows = statistic.largest.dims, statistic.size("outputs")
    axes = statistic.operands.integers(2 if "norm" in statistic.name else 1)
    on_last = not dims or (rows * dims[-1] == statistic.elements and axes in (None, (-1,), (len(dims) - 1,)))
    if pattern == "l2_norm" or not on_last:
        return "one kernel, by putting it under torch.compile"
    width = f"({dims[-1]},)" if dims else "weight.shape"
    if pattern == "layer_norm":
        unbiased = " (which divides the variance by n, not n - 1)" if statistic.name != "mean" else ""
        return f"F.layer_norm(x, {width}, weight, bias, eps){unbiased}"
    return f"F.rms_norm(x, {width}, weight, eps) (one kernel from PyTorch 2.9; before that, under torch.compile)"


PATTERN = AroundAnchor(_is_anchor, _MOST_EACH_SIDE, _match)
