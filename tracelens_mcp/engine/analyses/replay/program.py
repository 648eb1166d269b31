"""A view's GPU events in the order that the host issued them. Every dependency points forwards in this order."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.host_time.waits import blocking_calls, launch_calls
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.view import FOREVER, View

LONGEST_LATENCY_NS = 30_000  # a usual delay above this is a backlog or a clock offset, not launch latency
LONGEST_GAP_NS = 5_000


@dataclass(frozen=True, eq=False)
class Launches:
    """The calls that queued a view's work, in row order."""

    row: Ints
    issued: Ints
    """When the work reached the GPU's queue."""
    of_event: Ints
    cost: int
    """The usual duration of a launch that nothing holds up."""


class Program:
    """Arrays are indexed by the view's events. An event's slot is its place in the order of issue."""

    def __init__(self, view: View) -> None:
        gpu = view.gpu
        self.view = view
        self.launches = _launches(view)
        self.issued = lookup(self.launches.issued, self.launches.of_event)
        self.streams = Groups.by(gpu.stream).members()

        in_turn = self.issued.copy()  # threads race, so a stream's launches can look out of order
        for events in self.streams:
            in_turn[events] = np.maximum.accumulate(in_turn[events])
        self.order: Ints = np.argsort(in_turn, kind="stable")
        self.slot = np.empty(len(view), np.int64)
        self.slot[self.order] = np.arange(len(view))
        self._issue_times = in_turn[self.order]

        # Each run of consecutive steps is replayed on its own, from its measured start.
        runs = Groups.by(np.zeros(len(view), np.int8) if view.steps is None else np.cumsum(~view.steps)[gpu.step])
        self.run = runs.of_row
        self.run_start = gpu.start[runs.first]
        self.run_end = np.zeros(len(runs), np.int64)
        np.maximum.at(self.run_end, self.run, gpu.end)

        self.previous = self._previous_in_lane()
        self.stream_free = np.where(self.previous >= 0, gpu.end[self.previous], self.run_start[self.run])
        linked, follows = self.issued >= 0, self.previous >= 0
        self.latency = _usual((gpu.start - self.issued)[linked & (self.stream_free < self.issued)], LONGEST_LATENCY_NS)
        queued = follows & (self.issued + self.latency <= self.stream_free)
        self.gap = _usual((gpu.start - self.stream_free)[queued], LONGEST_GAP_NS)

    def issued_by(self, time: Ints) -> Ints:
        """How many events were issued up to each time, which is the slot of the next."""
        return np.searchsorted(self._issue_times, time, side="right")

    def next_issued(self, slot: Ints, among: Mask) -> Ints:
        """The first of the chosen events at or after each slot, else NONE."""
        events = self.order[among[self.order]]
        return np.append(events, NONE)[np.searchsorted(self.slot[events], slot)]

    def last_issued(self, slot: Ints, among: Mask) -> Ints:
        """The last of the chosen events before each slot, else NONE."""
        events = self.order[among[self.order]]
        return np.append(NONE, events)[np.searchsorted(self.slot[events], slot)]

    def finished(self, slot: Ints, time: Ints, skew: int = 0) -> Iterator[Ints]:
        """For each stream in turn: its last event before each slot that had ended by each time, else NONE.

        The last one issued counts even if it seems to end `skew` late, since host and GPU clocks differ.
        """
        for events in self.streams:
            ends = np.maximum.accumulate(self.view.gpu.end[events])
            issued = np.searchsorted(self.slot[events], slot)
            ended = np.searchsorted(ends, time, side="right")
            count = np.where(ends[issued - 1] <= time + skew, issued, np.minimum(issued, ended))
            yield lookup(events, count - 1)

    def last_finished(self, slot: Ints, time: Ints, skew: int = 0) -> Ints:
        """Of `finished`, the one that ended last."""
        end, latest = self.view.gpu.end, np.full(len(slot), NONE, np.int64)
        for found in self.finished(slot, time, skew):
            latest = np.where(lookup(end, found) > lookup(end, latest), found, latest)
        return latest

    def _previous_in_lane(self) -> Ints:
        previous = np.full(len(self.view), NONE, np.int64)
        for stream in self.streams:
            events = stream[np.argsort(self.run[stream], kind="stable")]
            previous[events[1:]] = np.where(np.diff(self.run[events]) == 0, events[:-1], NONE)
        return previous


def _launches(view: View) -> Launches:
    host, call = view.trace.host, launch_calls(view.trace)[view.rows]
    linked = np.flatnonzero(call >= 0)
    calls = Groups.by(call[linked])
    row, of_event = call[linked[calls.first]], np.full(len(view), NONE, np.int64)
    of_event[linked] = calls.of_row
    start, end = host.start[row], host.end[row]
    blocks = np.isin(row, blocking_calls(view.trace).row)
    plain = (end - start)[~blocks & ~view.gpu.in_graph[linked[calls.first]]]
    # The quickest tenth, since a full queue holds up most launches of a GPU-bound run.
    quick = int(np.percentile(plain, 10, method="lower")) if len(plain) else 0
    cost = _usual(plain[plain <= 3 * quick], FOREVER)
    latest = np.where(blocks, np.minimum(start + cost, end), end)
    return Launches(row, np.clip(view.gpu.start[linked[calls.first]], start, latest), of_event, cost)


def _usual(values: Ints, most: int) -> int:
    return int(np.clip(np.median(values), 0, most)) if len(values) else 0
