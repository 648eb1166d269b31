"""Why a straggler is late: what it spent time on that a typical peer did not."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tracelens_mcp.engine.analyses.collectives.meetings import Meetings
from tracelens_mcp.engine.analyses.collectives.stragglers import Blame
from tracelens_mcp.engine.analyses.groupings import shapes_of
from tracelens_mcp.engine.analyses.host_time import busiest_sites, host_activity
from tracelens_mcp.engine.analyses.host_time.threads import any_gpu_busy
from tracelens_mcp.engine.analyses.owners import UNATTRIBUTED, by_op
from tracelens_mcp.engine.analyses.timeline import credited_ns
from tracelens_mcp.engine.results.collective_report import LateCause
from tracelens_mcp.engine.text import shorten
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints, Mask
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.view import View

EXPLAINED_SHARE = 0.25  # of the peer's extra waiting: a smaller excess is not called the cause
PLACE_PCT = 30  # with less of it in any one place, the excess is spread out


@dataclass(frozen=True, eq=False)
class Lateness:
    cause: LateCause | None
    extra_ns: dict[LateCause, int]
    """The straggler's time less the peer's."""
    where: str | None
    """The host code or the op with the largest part of it; None if it is spread out."""
    idle: dict[LateCause, Intervals]
    """When the straggler's GPU was idle for each cause, on its own clock."""
    peer_idle_pct: float
    """How much of the same time the peer's GPU also idled for its host."""
    shapes_known: bool
    """Without shapes or grids, larger inputs look like slower kernels."""


class _Window(NamedTuple):
    start: int
    work_start: int
    """Earlier than `start` where the ranks recorded the same steps, whose work compares whenever it ran."""
    end: int


def typical_peer(meetings: Meetings, blame: Blame, straggler: int) -> int | None:
    """The rank of median computation among those that share a group with it and do the same work."""
    own = meetings.calls_of(straggler)
    groups = np.unique(meetings.group[own[~blame.structural[own]]]).tolist()
    peers = {rank for group in groups for rank in blame.members[group] if rank in meetings.surveys} - {straggler}
    ordered = sorted(peers, key=lambda rank: (meetings.surveys[rank].breakdown.computation_us, rank))
    return ordered[(len(ordered) - 1) // 2] if ordered else None


def why_late(meetings: Meetings, straggler: View, peer: View) -> Lateness:
    ranks = [view.trace.metadata.rank or 0 for view in (straggler, peer)]
    windows = _common_windows(meetings, ranks, [straggler, peer])
    own, other = (_Spending(view, window) for view, window in zip((straggler, peer), windows, strict=True))
    slower, more = _compare_work(own, other)
    extra: dict[LateCause, int] = {
        "input": own.idle["input"].total - other.idle["input"].total,
        "host": own.idle["host"].total - other.idle["host"].total,
        "slower_kernels": round(sum(slower.values())),
        "more_work": round(sum(more.values())),
        "copies": own.copies_ns - other.copies_ns,
    }
    own_wait, peer_wait = (int(meetings.exposed_wait[meetings.calls_of(rank)].sum()) for rank in ranks)
    largest = max(extra, key=extra.__getitem__)
    cause = largest if extra[largest] > max(0, EXPLAINED_SHARE * (peer_wait - own_wait)) else None
    places: list[tuple[str, float]] = []
    if cause in own.idle:
        places = busiest_sites(straggler.trace, own.idle[cause], 1)
    elif cause in ("slower_kernels", "more_work"):
        by_op_ns = slower if cause == "slower_kernels" else more
        places = [(shorten(op, 80), 100 * ns / extra[cause]) for op, ns in by_op_ns.most_common(1)]
    where = next((place for place, pct in places if pct >= PLACE_PCT and place != UNATTRIBUTED), None)
    peer_idle_pct = 100 * other.idle["host"].total / max(windows[1].end - windows[1].start, 1)
    return Lateness(cause, extra, where, own.idle, peer_idle_pct, own.shapes_known)


def _common_windows(meetings: Meetings, ranks: list[int], views: list[View]) -> list[_Window]:
    """On each one's clock: from when both were recording and either had work, to the last collective of both."""
    shifts = [meetings.shift_ns(rank) for rank in ranks]
    first_work = min(
        (int(v.span.start[0]) + shift for v, shift in zip(views, shifts, strict=True) if v.span), default=0
    )
    own, other = (calls[meetings.calls.in_scope[calls]] for calls in map(meetings.calls_of, ranks))
    ends = meetings.calls.end[own[np.isin(meetings.instance[own], meetings.instance[other])]]
    start = work_start = max(*shifts, first_work)
    end = int(ends.max(initial=start))
    if start > first_work:  # one was at work before the other recorded, so equal times do not hold equal work
        steps = [set(view.trace.steps.number[view.gpu.step[view.gpu.step >= 0]].tolist()) for view in views]
        if steps[0] and steps[0] == steps[1]:
            work_start = first_work
        else:
            start = work_start = int(ends.min(initial=end))
    return [_Window(start - shift, work_start - shift, end - shift) for shift in shifts]


class _Spending:
    """Where one rank's time went within a window, collectives aside."""

    def __init__(self, view: View, window: _Window) -> None:
        trace, credit = view.trace, credited_ns(view)
        inside: Mask = (view.gpu.start >= window.work_start) & (view.gpu.start < window.end)
        idle = Intervals.between(window.start, window.end) - any_gpu_busy(trace)
        activity, never = host_activity(trace, idle), Intervals.between(0, 0)
        fetching, unseen = activity.get("input_pipeline", never), activity.get("unknown", never)
        self.idle: dict[LateCause, Intervals] = {"input": fetching, "host": idle - fetching - unseen}
        self.copies_ns = round(credit[inside & view.copies].sum())
        self.work: dict[tuple[str, Hashable], tuple[int, float]] = {}
        """By op and what it ran: the launches and their time."""
        self.shapes_known = False
        self._add_work(view, np.flatnonzero(inside & view.computation))

    def _add_work(self, view: View, events: Ints) -> None:
        ops, shapes, gpu = by_op(view), shapes_of(view), view.gpu
        alike = Groups.by(ops.of_event[events], shapes.of_event[events], gpu.name[events], gpu.args[events])
        figures = (events[alike.first], alike.sizes(), alike.sum(credited_ns(view)[events]))
        for event, count, time_ns in zip(*(column.tolist() for column in figures), strict=True):
            row = int(view.rows[event])
            size = shapes.label(event), tuple(view.trace.launch_shape(row).grid or ())
            key = ops.label(event), (view.trace.gpu_name(row), size)
            earlier = self.work.get(key, (0, 0.0))
            self.work[key] = (earlier[0] + count, earlier[1] + time_ns)
            self.shapes_known |= any(size)


def _compare_work(own: _Spending, other: _Spending) -> tuple[Counter[str], Counter[str]]:
    """By op: the extra time of launches that both made, and that of the launches that differ."""
    slower: Counter[str] = Counter()
    more: Counter[str] = Counter()
    for key in {**own.work, **other.work}:
        (count, time_ns), (other_count, other_ns) = own.work.get(key, (0, 0.0)), other.work.get(key, (0, 0.0))
        shared = min(count, other_count)
        same_work_ns = shared * (time_ns / count - other_ns / other_count) if shared else 0
        slower[key[0]] += round(same_work_ns)
        more[key[0]] += round(time_ns - other_ns - same_work_ns)
    return slower, more
