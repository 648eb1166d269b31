"""What a pattern is, and what it reports."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tracelens_mcp.engine.analyses.fusion.ops import Op, Place
from tracelens_mcp.engine.costs.model import Cost
from tracelens_mcp.engine.results.base import Confidence
from tracelens_mcp.engine.results.fusion_candidates import PatternName


@dataclass(frozen=True)
class Fused:
    """The form that would replace a match, or its backward pass."""

    category: str
    cost: Cost | None
    """None without shapes."""
    kernels: int = 1


@dataclass(frozen=True)
class Match:
    pattern: PatternName
    members: Sequence[int]
    """Indexes of the ops that the fused form replaces, in order, among those that the pattern was given."""
    place: Place
    shape: str | None
    confidence: Confidence
    replacement: str
    """What to write instead, as a phrase that follows "with"."""
    forward: Fused | None
    """None if the members are themselves a backward pass."""
    backward: Fused | None = None
    """None if fusing leaves the backward pass as it is."""
    assumption: str | None = None
    setting: str | None = None
    """A sentence naming a switch that may fuse it with no change to the model's code."""


@dataclass(frozen=True)
class AroundAnchor:
    """A pattern that is looked for around each op of a telling kind."""

    is_anchor: Callable[[Op], bool]
    reach: int
    """How many ops it is shown on each side."""
    match: Callable[[Sequence[Op], int], Match | None]
    """Takes those ops and the anchor's index among them."""


@dataclass(frozen=True)
class WithinRun:
    """A pattern that is looked for in each unbroken run of loose ops (see `is_loose`) that could be part of it."""

    belongs: Callable[[Op], bool]
    matches: Callable[[Sequence[Op]], Iterable[Match]]


Pattern = AroundAnchor | WithinRun


def streamed(category: str, moved_bytes: int | None, kernels: int = 1) -> Fused:
    """A fused form that takes as long as its memory traffic does."""
    return Fused(category, None if moved_bytes is None else Cost(None, moved_bytes, None, "fused"), kernels)


def walk(ops: Sequence[Op], start: int, step: int, accepts: Callable[[Op], bool], most: int) -> list[int]:
    """Indexes of the accepted ops next to `start` in one direction, up to the first that is not, in order."""
    found: list[int] = []
    at = start + step
    while len(found) < most and 0 <= at < len(ops) and accepts(ops[at]):
        found.append(at)
        at += step
    return found[::step]
