"""Sets of time intervals, with union, intersection and difference."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tracelens_mcp.engine.trace.columns import Ints

_ALL_TIME = np.iinfo(np.int64)


@dataclass(frozen=True, eq=False)
class Intervals:
    """Sorted, non-empty intervals in nanoseconds, no two of which touch."""

    start: Ints
    end: Ints

    @classmethod
    def union(cls, start: Ints, end: Ints) -> Self:
        """Merge intervals that may overlap and come in any order."""
        order = np.flatnonzero(end > start)
        order = order[np.argsort(start[order], kind="stable")]
        start, reach = start[order], np.maximum.accumulate(end[order])
        if not len(start):
            return cls(start, reach)
        opens = np.append(True, start[1:] > reach[:-1])
        return cls(start[opens], reach[np.append(opens[1:], True)])

    @classmethod
    def between(cls, start: int, end: int) -> Self:
        """Make the set that holds one interval."""
        return cls.union(np.array([start], np.int64), np.array([end], np.int64))

    def __len__(self) -> int:
        return len(self.start)

    @property
    def total(self) -> int:
        """The summed length in nanoseconds."""
        return int((self.end - self.start).sum())

    def overlap(self, start: Ints, end: Ints) -> Ints:
        """Measure how much of each given interval lies in this set."""
        return self.covered_before(end) - self.covered_before(start)

    def covered_before(self, time: Ints) -> Ints:
        """Measure how much of this set lies before each time."""
        if not len(self):
            return np.zeros(len(time), np.int64)
        last = np.maximum(np.searchsorted(self.start, time, side="right") - 1, 0)
        lengths = self.end - self.start
        covered: Ints = (np.cumsum(lengths) - lengths)[last] + np.clip(time - self.start[last], 0, lengths[last])
        return covered

    def __or__(self, other: Self) -> Self:
        if not len(self) or not len(other):
            return self or other
        return self.union(np.concatenate([self.start, other.start]), np.concatenate([self.end, other.end]))

    def __and__(self, other: Self) -> Self:
        first = np.searchsorted(other.end, self.start, side="right")
        met = np.searchsorted(other.start, self.end) - first
        own = np.repeat(np.arange(len(self)), met)
        theirs = (first - np.cumsum(met) + met)[own] + np.arange(len(own))
        start, end = np.maximum(self.start[own], other.start[theirs]), np.minimum(self.end[own], other.end[theirs])
        return type(self)(start, end)

    def __sub__(self, other: Self) -> Self:
        if not len(other):
            return self
        return self & type(self)(np.append(_ALL_TIME.min, other.end), np.append(other.start, _ALL_TIME.max))
