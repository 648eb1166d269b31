"""Aligning two call trees: which work on one side is which on the other, whatever it is called.

The trees are folded first, so that all calls from one place are one node. Alignment then costs the same for one
step as for a thousand, and an extra call shifts nothing.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tracelens_mcp.engine.analyses.compare.pair import Pair, Side
from tracelens_mcp.engine.analyses.compare.run import BACKWARD, Leaf, Place, Span
from tracelens_mcp.engine.analyses.workload import COMMUNICATION, MEMCPY

_SAME_COUNT = 0.02
_MOSTLY = 0.9

Item = tuple[Place, Leaf]
"""A leaf, and what remains of the way to it."""
Branches = dict[Span, list[Item]]


@dataclass(frozen=True, eq=False)
class Match:
    """The same work on both sides. Every leaf is in exactly one match; one side may have none."""

    place: Place
    """The lowest point that both share."""
    ours: list[Item]
    theirs: list[Item]
    replaced: bool = False
    """Different ops do it, and not one for one."""


def align(pair: Pair) -> list[Match]:
    ours, theirs = ([(_route(leaf, pair.have_ops), leaf) for leaf in side.run.leaves()] for side in pair.sides)
    shared = _spans(ours) & _spans(theirs)
    return list(_Aligner(pair).node((), _without_wrappers(ours, shared), _without_wrappers(theirs, shared)))


def category_in(pair: Pair) -> Callable[[Leaf], str]:
    return (lambda leaf: leaf.category) if pair.have_ops else (lambda leaf: leaf.kernel_category)


def leading(items: Iterable[Item], key: Callable[[Leaf], str]) -> str | None:
    """The key that takes most time."""
    times = Counter[str]()
    for _, leaf in items:
        times[key(leaf)] += leaf.time_ns
    return max(times, key=times.__getitem__, default=None)


def calls_of(pair: Pair, side: Side, items: Iterable[Item]) -> int | float:
    return side.count(sum(leaf.calls if pair.have_ops else leaf.launches for _, leaf in items))


def same_count(count: float, other: float) -> bool:
    return abs(count - other) <= _SAME_COUNT * max(count, other)


def _route(leaf: Leaf, with_ops: bool) -> Place:
    """A kernel without an op stands under its category, the one name that holds across vendors and profilers."""
    if not with_ops:
        return (*(span for span in leaf.place if span[0] == "annotation"), ("op", f"{leaf.kernel_category} kernels"))
    return leaf.place if leaf.place and leaf.place[-1][0] == "op" else (*leaf.place, ("op", f"{leaf.category} kernels"))


def _spans(items: Sequence[Item]) -> set[Span]:
    return {span for route in {route for route, _ in items} for span in route}


def _without_wrappers(items: Sequence[Item], shared: set[Span]) -> list[Item]:
    """Drops what only one side has around shared code (a launcher, DDP), and kinds that only one side recorded."""
    kinds = {kind for kind, _ in shared}

    def trimmed(route: Place) -> Place:
        code = [at for at, span in enumerate(route) if span in shared and span[0] not in ("op", "pass")]
        return tuple(
            span
            for at, span in enumerate(route)
            if span in shared or span[0] in ("op", "pass") or (span[0] in kinds and not (code and at < code[-1]))
        )

    routes = {route: trimmed(route) for route in {route for route, _ in items}}
    return [(routes[route], leaf) for route, leaf in items]


def _branches(items: Iterable[Item]) -> Branches:
    found: Branches = {}
    for item in items:
        if item[0]:
            found.setdefault(item[0][0], []).append(item)
    return found


def _inside(items: Iterable[Item]) -> list[Item]:
    return [(route[1:], leaf) for route, leaf in items]


def _joined(branches: Iterable[list[Item]]) -> list[Item]:
    return [item for items in branches for item in items]


def _is_code(span: Span) -> bool:
    return span[0] != "op" and span != BACKWARD


class _Aligner:
    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.category = category_in(pair)

    def node(self, place: Place, ours: list[Item], theirs: list[Item]) -> Iterator[Match]:
        own, other_own = ([item for item in items if not item[0]] for items in (ours, theirs))
        left, right = self._unwrapped(_branches(ours), _branches(theirs))
        shared = {span: (left.pop(span), right.pop(span)) for span in list(left) if span in right}
        if own and other_own:
            yield Match(place, own, other_own)
        else:  # kernels that an op launches itself on one side, and through inner ops on the other
            left |= {("op", ""): own} if own else {}
            right |= {("op", ""): other_own} if other_own else {}
        yield from self._renamed(place, left, right)
        yield from self._apart(place, left, right, shared)
        for span, (here, there) in shared.items():
            yield from self.node((*place, span), _inside(here), _inside(there))

    def _unwrapped(self, left: Branches, right: Branches) -> tuple[Branches, Branches]:
        """Opens a one-sided span whose contents the other side has in its place."""
        for mine, other in ((left, right), (right, left)):
            lone_code = any(_is_code(span) and span not in mine for span in other)
            while wrappers := [
                span
                for span, items in mine.items()
                if span not in other and span != BACKWARD and not lone_code and self._wraps(span, items, mine, other)
            ]:
                for span, items in _branches(_inside(_joined(mine.pop(span) for span in wrappers))).items():
                    mine.setdefault(span, []).extend(items)
        return left, right

    def _wraps(self, span: Span, items: list[Item], mine: Branches, other: Branches) -> bool:
        if any(len(route) < 2 for route, _ in items):
            return False
        if _is_code(span):  # what it holds is either among the siblings or new, and pairs with theirs in both cases
            return any(inner in other for route, _ in items for inner in route[1:])
        found = sum(leaf.time_ns for route, leaf in items if any(i in other and i not in mine for i in route[1:]))
        return found > _MOSTLY * sum(leaf.time_ns for _, leaf in items)

    def _renamed(self, place: Place, left: Branches, right: Branches) -> Iterator[Match]:
        """Code that has another name on each side is opened, and its contents aligned."""
        ours, theirs = ([span for span in branches if _is_code(span)] for branches in (left, right))
        if ours and theirs:
            here, there = _joined(map(left.pop, ours)), _joined(map(right.pop, theirs))
            name = " vs ".join(" + ".join(name for _, name in spans[:3]) for spans in (ours, theirs))
            yield from self.node((*place, (ours[0][0], name)), _inside(here), _inside(there))

    def _apart(
        self, place: Place, left: Branches, right: Branches, shared: dict[Span, tuple[list[Item], list[Item]]]
    ) -> Iterator[Match]:
        """Pairs the one-sided branches. Takes from `shared` the ops that make up for them with extra calls."""
        ours, theirs = self._by_category(left), self._by_category(right)
        for category in dict.fromkeys([*ours, *theirs]):
            here, there = ours.get(category, []), theirs.get(category, [])
            if category in (COMMUNICATION, MEMCPY, BACKWARD[1]) or (here and there and not self._surplus(here, there)):
                yield Match(place, ours.pop(category, []), theirs.pop(category, []))
        here, there = _joined(ours.values()), _joined(theirs.values())
        wanted = {1} if there and not here else {-1} if here and not there else {1, -1} if here else set()
        for span, (mine, other) in list(shared.items()):
            computes = leading(mine, self.category) != COMMUNICATION
            if span[0] == "op" and computes and self._surplus(mine, other) in wanted:
                del shared[span]
                here, there = here + mine, there + other
        if here and there:
            yield Match(place, here, there, replaced=True)
            return
        for span, items in _branches(here + there).items():
            yield Match((*place, span), _inside(items) if here else [], _inside(items) if there else [])
        if own := [item for item in here + there if not item[0]]:
            yield Match(place, own if here else [], own if there else [])

    def _by_category(self, branches: Branches) -> dict[str | None, list[Item]]:
        found: dict[str | None, list[Item]] = {}
        for span, items in branches.items():
            found.setdefault(span[1] if span == BACKWARD else leading(items, self.category), []).extend(items)
        return found

    def _surplus(self, ours: list[Item], theirs: list[Item]) -> int:
        """1 if the trace makes more calls, -1 if the reference does, else 0."""
        count, other = calls_of(self.pair, self.pair.trace, ours), calls_of(self.pair, self.pair.reference, theirs)
        return 0 if same_count(count, other) else 1 if count > other else -1
