"""Which match each call is part of."""

from collections.abc import Hashable

import numpy as np

from tracelens_mcp.engine.analyses.fusion.match import Match
from tracelens_mcp.engine.analyses.fusion.ops import Op
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask


class Instances:
    def __init__(self, calls: int) -> None:
        self.matches: list[Match] = []
        self.match: Ints = np.full(calls, NONE)
        """For each position, an index into `matches`, or NONE."""
        self.instance: Ints = np.full(calls, NONE)
        """The position at which the call's instance starts; for a linked gradient, that of the forward pass."""
        self.gradient: Mask = np.zeros(calls, np.bool_)
        """Whether the call is part of its match's backward pass."""
        self._distinct: dict[Hashable, int] = {}

    def claim(self, match: Match, members: list[Op], positions: Ints) -> None:
        """`positions` has a row for each instance. One that overlaps another is dropped whole."""
        positions = positions[(self.match[positions] < 0).all(axis=1)]
        positions = positions[positions[:, 0] > np.append(NONE, positions[:-1, -1])]
        if not len(positions):
            return
        # Layers differ in what surrounds a match, and still repeat it.
        work = ((op.label, op.cost and op.cost.bytes) for op in members)
        key = (match.pattern, match.place, match.shape, match.replacement, *work)
        if key not in self._distinct:
            self._distinct[key] = len(self.matches)
            self.matches.append(match)
        self.match[positions] = self._distinct[key]
        self.instance[positions] = positions[:, :1]
        self.gradient[positions] = match.forward is None
