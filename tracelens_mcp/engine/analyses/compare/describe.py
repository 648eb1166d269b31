"""Aligned work in words."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal

from tracelens_mcp.engine.analyses.compare.matches import (
    Item,
    Match,
    calls_of,
    dimensions_of,
    leading,
    op_name,
    same_count,
)
from tracelens_mcp.engine.analyses.compare.pair import Pair, Side
from tracelens_mcp.engine.analyses.compare.run import Leaf, Place
from tracelens_mcp.engine.text import NAME_WIDTH, number, shorten
from tracelens_mcp.engine.trace.naming import brief_kernel

Difference = Literal["ops", "calls", "dtypes", "shapes", "kernels", "speed"]

TOP_LEVEL = "(top level)"
_LISTED = 4
_TENSOR_DTYPE = re.compile(r"\d\) (\w+)")  # not that of a scalar


def place_name(place: Place, levels: int = 5) -> str:
    """The innermost levels."""
    names = [shorten(name, 60) for _, name in place[-levels:]]
    while len(names) > 1 and len(" > ".join(names)) > NAME_WIDTH:
        del names[0]
    return " > ".join(names) or TOP_LEVEL


def match_name(match: Match) -> str:
    return f"{place_name(match.place)} {shorten(match.dimensions, 60)}".strip()


def dtype_of(leaf: Leaf) -> str:
    """The math type where it is known, which tells TF32 from FP32."""
    if leaf.math and leaf.math.startswith("matrix_"):
        return leaf.math.removeprefix("matrix_")
    return "+".join(dict.fromkeys(_TENSOR_DTYPE.findall(leaf.shapes)))


def difference_of(pair: Pair, match: Match) -> Difference:
    """The first thing that differs, of those that explain a change in time."""
    if match.replaced or not (match.ours and match.theirs):
        return "ops"
    if not same_count(calls_of(pair, pair.trace, match.ours), calls_of(pair, pair.reference, match.theirs)):
        return "calls"
    same_ops = {op_name(leaf) for _, leaf in match.ours} == {op_name(leaf) for _, leaf in match.theirs}
    if pair.have_ops and _differ(match, dtype_of):
        return "dtypes"
    if pair.have_ops and same_ops and _differ(match, dimensions_of):
        return "shapes"
    return "kernels" if _differ(match, lambda leaf: leaf.kernel) else "speed"


def work_of(pair: Pair, side: Side, items: Sequence[Item], difference: Difference) -> str | None:
    """One side of a match, by what sets it apart from the other."""
    if not items or difference in ("calls", "speed"):
        return None
    if difference == "ops" or (pair.have_ops and any(route for route, _ in items)):
        return ops_of(pair, side, items)
    if difference == "kernels":
        kernels = len({leaf.kernel for _, leaf in items})
        return brief_kernel(leading(items, lambda leaf: leaf.kernel) or "", 70) + (
            f" +{kernels - 1}" if kernels > 1 else ""
        )
    shapes = shorten(leading(items, lambda leaf: leaf.shapes) or "", 80)
    dtype = leading(items, dtype_of) or ""
    return (
        shapes if difference == "shapes" or all(part in shapes for part in dtype.split("+")) else f"{shapes} as {dtype}"
    )


def ops_of(pair: Pair, side: Side, items: Sequence[Item]) -> str:
    """Such as "aten::bmm ×2, aten::softmax ×1", longest first."""
    groups: dict[str, list[Item]] = {}
    times = Counter[str]()
    for item in items:
        name = op_name(item[1]) if pair.have_ops else item[1].kernel
        groups.setdefault(name, []).append(item)
        times[name] += item[1].time_ns
    listed = [
        f"{brief_kernel(name, 45)} ×{number(calls_of(pair, side, groups[name]))}"
        for name, _ in times.most_common(_LISTED)
    ]
    return ", ".join(listed) + (f" and {len(groups) - _LISTED} more" if len(groups) > _LISTED else "")


def _differ(match: Match, key: Callable[[Leaf], str]) -> bool:
    """Whether the value that takes most time on either side is absent from the other. Unknown values never differ."""
    for items, others in ((match.ours, match.theirs), (match.theirs, match.ours)):
        value, known = leading(items, key), {key(leaf) for _, leaf in others} - {""}
        if value and known and value not in known:
            return True
    return False
