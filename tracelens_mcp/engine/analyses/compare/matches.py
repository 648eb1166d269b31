"""Work that two runs have in common, and the measures of it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tracelens_mcp.engine.analyses.compare.pair import Pair, Side
from tracelens_mcp.engine.analyses.compare.run import BACKWARD, Leaf, Place

_SAME_COUNT = 0.02
_DTYPE = re.compile(r"\) \w+")

Item = tuple[Place, Leaf]
"""A leaf, and what remains of the way to it."""


@dataclass(frozen=True, eq=False)
class Match:
    """The same work on both sides. Every leaf is in exactly one match; one side may have none."""

    place: Place
    """The lowest point that both share."""
    ours: list[Item]
    theirs: list[Item]
    replaced: bool = False
    """Different ops do it, and not one for one."""
    dimensions: str = ""
    """Of its inputs, where an op runs on several at one place."""


def category_in(pair: Pair) -> Callable[[Leaf], str]:
    return (lambda leaf: leaf.category) if pair.have_ops else (lambda leaf: leaf.kernel_category)


def dimensions_of(leaf: Leaf) -> str:
    return _DTYPE.sub(")", leaf.shapes)


def leading(items: Iterable[Item], key: Callable[[Leaf], str]) -> str | None:
    """The key that takes most time."""
    times = Counter[str]()
    for _, leaf in items:
        times[key(leaf)] += leaf.time_ns
    return max(times, key=times.__getitem__, default=None)


def op_name(leaf: Leaf) -> str:
    """The owner, as top_ops names it; the kernel where there is none."""
    return leaf.place[-1][1] if leaf.place and leaf.place[-1][0] == "op" else leaf.kernel


def fused_form(pair: Pair, fused: Sequence[Item], unfused: Sequence[Item]) -> list[Item]:
    """What characterises the side with fewer calls: its forward work in categories that the other side lacks."""
    category = category_in(pair)
    common = {category(leaf) for _, leaf in unfused}
    distinct = [item for item in fused if category(item[1]) not in common] or list(fused)
    return [item for item in distinct if not is_backward(item[1])] or distinct


def calls_of(pair: Pair, side: Side, items: Iterable[Item]) -> int | float:
    return side.count(sum(leaf.calls if pair.have_ops else leaf.launches for _, leaf in items))


def same_count(count: float, other: float) -> bool:
    return abs(count - other) <= _SAME_COUNT * max(count, other)


def is_backward(leaf: Leaf) -> bool:
    return BACKWARD in leaf.place
