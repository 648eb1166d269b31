"""Each collective as a whole, and how long each of its ranks waited, and for whom."""

from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.collectives.clocks import NOISE_NS
from tracelens_mcp.engine.analyses.collectives.pairing import Pairing
from tracelens_mcp.engine.analyses.collectives.survey import Calls
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints, Mask, Table, column


@dataclass(frozen=True, eq=False)
class Instances(Table):
    """Figures are over the ranks that were seen."""

    call: Ints = column(np.int64)  # the lowest rank's
    last_call: Ints = column(np.int64)  # the one that started last
    seen: Ints = column(np.int64)
    complete: Mask = column(np.bool_, absent=False)  # every member was seen
    latency: Ints = column(np.int64)  # the shortest kernel
    first_start: Ints = column(np.int64)
    median_start: Ints = column(np.int64)
    last_start: Ints = column(np.int64)
    first_end: Ints = column(np.int64)
    last_end: Ints = column(np.int64)

    @property
    def together(self) -> Mask:
        """No rank had finished before the last one started."""
        return self.last_start <= self.first_end + NOISE_NS


def instances_of(calls: Calls, pairing: Pairing) -> Instances:
    instance = pairing.instance
    groups, by_start = Groups.by(instance), np.lexsort((calls.start, instance))
    seen = groups.sizes()
    low = np.cumsum(seen) - seen
    start, end = calls.start[by_start], calls.end[by_start]
    return Instances.of(
        call=groups.first,
        last_call=by_start[low + seen - 1],
        seen=seen,
        complete=seen == pairing.members[groups.first],
        latency=np.minimum.reduceat(end - start, low),
        first_start=start[low],
        median_start=start[low + (seen - 1) // 2],
        last_start=start[low + seen - 1],
        first_end=np.minimum.reduceat(end, low),
        last_end=np.maximum.reduceat(end, low),
    )


def awaited_calls(calls: Calls, instance: Ints) -> Ints:
    """For each call, the last of its instance to start before it ended. It may be the call itself."""
    count = len(calls)
    is_end = np.arange(2 * count) >= count
    order = np.lexsort((is_end, np.concatenate([calls.start, calls.end]), np.tile(instance, 2)))
    latest_start = order[np.maximum.accumulate(np.where(order < count, np.arange(2 * count), 0))]
    awaited = np.empty(count, np.int64)
    awaited[order[order >= count] - count] = latest_start[order >= count]
    # Of the operations that share a kernel, the one that waited longest held it up.
    kernels, own = Groups.by(calls.rank, calls.row), np.arange(count)
    longest = kernels.heaviest(own, calls.start[awaited] - calls.start)
    return np.where(longest[kernels.of_row] == own, awaited, own)
