"""How far each rank's clock is from the lowest rank's. A synchronising collective ends everywhere at once."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.collectives.survey import Calls
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints, Mask

NOISE_NS = 25_000  # ranks of one node end a collective this far apart
NOISE_DEVIATIONS = 3


@dataclass(frozen=True)
class Clock:
    estimate_ns: int = 0
    """The median by which its collectives end later than the reference's."""
    correction_ns: int = 0
    """What is taken off its times: the part of the estimate that stands out from the noise."""
    samples: int = 0

    def beyond(self, step: "Clock", sign: int) -> "Clock":
        return Clock(
            self.estimate_ns + sign * step.estimate_ns, self.correction_ns + sign * step.correction_ns, step.samples
        )


def estimate_clocks(calls: Calls, instance: Ints, synchronising: Mask, sends: Mask, receives: Mask) -> dict[int, Clock]:
    """A rank that shares no collective with the reference is reached through others. One with no link is absent."""
    instances = Groups.by(instance)
    anchor = instances.first[instances.of_row]  # calls are in rank order, so this is the lowest rank's
    links: dict[int, list[tuple[bool, int, int, Clock]]] = defaultdict(list)
    for by_message, usable in ((False, synchronising), (True, sends | receives)):
        rows = np.flatnonzero(usable & (calls.rank != calls.rank[anchor]))
        for part in Groups.by(calls.rank[anchor[rows]], calls.rank[rows]).members():
            own = rows[part]
            # A small send ends before its receive, which one direction alone would take for an offset.
            if not by_message or (sends[own].any() and receives[own].any()):
                low, high = int(calls.rank[anchor[own[0]]]), int(calls.rank[own[0]])
                step = _difference(calls.end[own] - calls.end[anchor[own]], sends[own] if by_message else None)
                links[low].append((by_message, high, 1, step))
                links[high].append((by_message, low, -1, step))
    return _spread(links, sorted(links))


def _difference(later_by: Ints, direction: Mask | None) -> Clock:
    sides = [later_by] if direction is None else [later_by[direction], later_by[~direction]]
    middle = sum(int(np.median(side)) for side in sides) // len(sides)
    noise = max(NOISE_NS, *(NOISE_DEVIATIONS * float(np.median(abs(side - middle))) for side in sides))
    return Clock(middle, middle if abs(middle) > noise else 0, len(later_by))


def _spread(links: dict[int, list[tuple[bool, int, int, Clock]]], ranks: Iterable[int]) -> dict[int, Clock]:
    """Outwards from the lowest rank: through collectives before sends, and by the fewest links."""
    clocks: dict[int, Clock] = {}
    for reference in ranks:
        reached, frontier = [Clock()], [(False, 0, reference, 0)]
        while frontier:
            _, hops, rank, position = heapq.heappop(frontier)
            if rank in clocks:
                continue
            clocks[rank] = reached[position]
            for by_message, other, sign, step in links[rank]:
                heapq.heappush(frontier, (by_message, hops + 1, other, len(reached)))
                reached.append(clocks[rank].beyond(step, sign))
    return clocks
