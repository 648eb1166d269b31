"""One GPU's allocations, in the form that a trace and a memory snapshot both give.

Time is counted in points: point 0 is the state before the first event, and point N the state after the Nth.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, Table, column, lookup


class Activity(IntEnum):
    """What the program was doing when it allocated or freed a block."""

    UNKNOWN = 0
    FORWARD = 1  # or any other code of the user's
    BACKWARD = 2
    ACCUMULATING = 3  # the part of a backward pass that adds a gradient to its parameter's
    OPTIMIZER = 4
    MODEL_SET_UP = 5


@dataclass(frozen=True)
class Site:
    """A place in the program that allocates memory."""

    op: str | None = None
    """The outermost op or autograd node."""
    modules: tuple[str, ...] = ()
    """Outermost first."""
    source: str | None = None
    activity: Activity = Activity.UNKNOWN
    in_softmax: bool = False
    in_loss: bool = False
    in_cast: bool = False
    in_fsdp: bool = False
    """FSDP itself allocates there, for gathered weights or for gradients that it reduces."""

    @property
    def module(self) -> str | None:
        """The innermost module."""
        return self.modules[-1] if self.modules else None


NO_SITE = 0
"""Every list of sites starts with the one that says nothing."""


@dataclass(frozen=True, eq=False)
class Blocks(Table):
    """Allocations, in the order in which they were made. Each is live from point `born` until before point `died`."""

    size: Ints = column(np.int64)
    born: Ints = column(np.int64, absent=0)  # 0 for a block that is older than the recording
    died: Ints = column(np.int64)  # the number of points, for one that outlives it
    site: Ints = column(np.int32, absent=NO_SITE)
    op_row: Ints = column(np.int32)  # in a trace, the host row of the op that allocated it

    def live_at(self, point: int) -> Mask:
        """Mark the blocks that are allocated at a point."""
        return (self.born <= point) & (point < self.died)

    def curve(self, points: int, sizes: Ints) -> Ints:
        """Add up, at each point, the given sizes of the blocks that are live there."""
        change = np.zeros(points + 1, np.int64)
        np.add.at(change, self.born, sizes)
        np.subtract.at(change, self.died, sizes)
        return np.cumsum(change[:points])


@dataclass(frozen=True)
class FailedAllocation:
    """A request that raised an out-of-memory error."""

    point: int
    size: int
    site: int
    device_free: int | None
    """What the driver still had, where that was recorded."""


@dataclass(frozen=True, eq=False)
class AllocationHistory:
    """The blocks, and the allocator's totals at each point."""

    time_ns: Ints
    allocated: Ints
    reserved: Ints
    """NONE where it was not recorded."""
    activity: Ints
    """That of the event which led to each point."""
    blocks: Blocks
    sites: list[Site]
    failures: list[FailedAllocation] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.allocated)

    def blocks_where(self, test: Callable[[Site], object]) -> Mask:
        """Mark the blocks whose site passes a test."""
        return np.array([bool(test(site)) for site in self.sites])[self.blocks.site]

    def born_in(self) -> Ints:
        """Give the activity in which each block was allocated."""
        return np.array([site.activity for site in self.sites], np.int8)[self.blocks.site]

    def died_in(self) -> Ints:
        """Give the activity in which each block was freed, which is unknown for one that never was."""
        return np.append(self.activity, np.int8(Activity.UNKNOWN))[self.blocks.died]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What a memory snapshot holds about one GPU."""

    device: int
    history: AllocationHistory
    has_times: bool
    """Without times, events are put a microsecond apart."""
    expandable_segments: bool | None
    pool_bytes: int
    """Reserved for private pools, such as those of CUDA graphs, when the snapshot was taken."""
    idle_pool_bytes: int
    """The part of that which no tensor held."""
    uses_ddp: bool
    shards_optimizer: bool
    uses_autocast: bool
    is_llm_server: bool


def pair_events(address: Ints, change: Ints, site: Ints, op_row: Ints | None = None) -> Blocks:
    """Turn events into blocks, by pairing each allocation with the next event at its address.

    `change` is negative for a free, and 0 for an event that is neither. A free with no allocation before it gives a
    block that is older than the recording.
    """
    events = np.flatnonzero(change)
    order = events[np.argsort(address[events], kind="stable")]
    same = address[order[1:]] == address[order[:-1]]
    following, follows_allocation = np.full(len(change), len(change)), np.zeros(len(change), np.bool_)
    following[order[:-1][same]] = order[1:][same]
    follows_allocation[order[1:][same]] = change[order[:-1][same]] > 0
    older, made = np.flatnonzero((change < 0) & ~follows_allocation), np.flatnonzero(change > 0)
    op_rows = NONE if op_row is None else lookup(op_row, made)
    return Blocks.concat(
        [
            Blocks.of(size=-change[older], died=older + 1),
            Blocks.of(size=change[made], born=made + 1, died=following[made] + 1, site=site[made], op_row=op_rows),
        ]
    )
