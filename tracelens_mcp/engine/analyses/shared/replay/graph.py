"""Builds the dependency graph of a view, weighted so that an unchanged replay gives every measured time.

Nodes lie in lanes: one for the host, and one for each stream. A node follows the one before it in its lane, and at most
one source in another lane:

    time = max(time[before] + gap, time[source] + lag) + duration

An event's waits for other streams are nodes of no duration just ahead of it. Each lane begins with an anchor, a node of
fixed time. The edge that bound a node in the recording keeps its measured delay. The others get the trace's typical
delay, which leaves them their slack.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracelens_mcp.engine.analyses.shared.profiler_cost import profiler_cost_before
from tracelens_mcp.engine.analyses.shared.replay.dependencies import HostPoints, StreamEdges, host_points, stream_edges
from tracelens_mcp.engine.analyses.shared.replay.submissions import LaunchQueue, Submissions, launch_queue
from tracelens_mcp.engine.trace.arrays import Groups, Ragged
from tracelens_mcp.engine.trace.columns import NONE, Floats, Ints, Mask, Table, column, lookup
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.view import View


@dataclass(frozen=True, eq=False)
class Nodes(Table):
    """The graph's nodes, with the terms of the recurrence in this module's docstring."""

    lane: Ints = column(np.int32)  # the host's lanes have the lowest numbers
    slot: Ints = column(np.int32)  # NONE for an anchor
    source: Ints = column(np.int64)
    lag: Floats = column(np.float64, absent=0)  # minus infinity where there is no source
    gap: Floats = column(np.float64, absent=0)  # of an anchor: its time


@dataclass(frozen=True, eq=False)
class Graph:
    """The dependency graph of a view, with what it was built from."""

    submissions: Submissions
    queue: LaunchQueue
    edges: StreamEdges
    points: HostPoints
    blocked: Intervals
    """When the host waited rather than worked."""
    worked: Ints
    """For each point, its time on a clock that stops while the host is blocked."""
    work: Floats
    """For each point, the part of its gap that is host work. The rest is a wait for something not in scope."""
    nodes: Nodes
    """Sorted by lane, then by their order within it."""
    event_node: Ints
    """The node of each GPU event."""
    point_node: Ints
    """The node of each host point."""

    @cached_property
    def profiler_share(self) -> Floats:
        """For each point, the profiler's estimated share of the host work ahead of it."""
        cost = np.diff(profiler_cost_before(self.submissions.view, self.points.time), prepend=0)
        share: Floats = np.maximum(cost, 0) / np.maximum(self.work, 1)
        return share

    @cached_property
    def event_nodes_of_run(self) -> Ragged:
        """The nodes of each run's GPU events."""
        return Ragged.of(self.event_node, self.submissions.run, len(self.submissions.run_start))

    def host_floor(self, work: Floats) -> Floats:
        """Return the least that each run can take, given the host's work ahead of each point.

        A head start that the host had as the scope began is spent only once, so the host's own work is a floor.
        """
        return self._work_between_launches(work) - self._excess_work

    @cached_property
    def _excess_work(self) -> Floats:
        """The work by which each run's unchanged floor would pass its measured span."""
        measured = self.submissions.run_end - self.submissions.run_start
        return np.maximum(self._work_between_launches(self.work) - measured, 0)

    def _work_between_launches(self, work: Floats) -> Floats:
        return np.array([work[run].sum() for run in self._between_launches], np.float64)

    @cached_property
    def _between_launches(self) -> list[slice]:
        """Each run's points after its first launch, up to its last. Other host work delays none of its events."""
        points, runs = self.points, len(self.submissions.run_start)
        launching = np.flatnonzero(points.launch >= 0)
        firsts, lasts = np.full(runs, len(points)), np.full(runs, NONE)
        np.minimum.at(firsts, points.run[launching], launching)
        np.maximum.at(lasts, points.run[launching], launching)
        return list(map(slice, firsts + 1, lasts + 1))

    @cached_property
    def openers(self) -> Ints:
        """The events that are the first of their stream in their run."""
        return np.flatnonzero(self.submissions.previous == NONE)

    @cached_property
    def overlapping(self) -> Ints:
        """The events that began before the one ahead of them on their stream had ended."""
        return np.flatnonzero(self.nodes.gap[self.event_node] < 0)


@memoised
def graph_of(view: View) -> Graph:
    """Build the dependency graph of a view, which must have events."""
    submissions = Submissions(view)
    queue, edges = launch_queue(submissions), stream_edges(submissions)
    points, blocked = host_points(submissions, queue)
    worked = points.time - blocked.covered_before(points.time)
    follows = np.diff(points.run, prepend=NONE) == 0  # false for the first point of each run
    elapsed = np.where(follows, np.diff(points.time, prepend=0), 0)
    work = np.where(follows, np.diff(worked, prepend=0), 0)
    lanes = Groups.by(submissions.run, view.gpu.stream)
    stream_lane = len(submissions.run_start) + lanes.of_row

    # Until they are sorted, nodes are numbered: events, host points, stream waits, anchors.
    events, waits = _gpu_nodes(submissions, edges, points, stream_lane)
    first_points = Groups.by(points.run).first
    anchors = Nodes.of(
        lane=np.concatenate([points.run[first_points], stream_lane[lanes.first]]),
        gap=np.concatenate([points.time[first_points], submissions.run_opens[submissions.run[lanes.first]]]),
    )
    nodes = Nodes.concat([events, _host_nodes(submissions, points, elapsed, elapsed - work), waits, anchors])
    # Points are in order already; an event comes after its waits.
    within_lane = np.concatenate(
        [2 * events.slot + 1, np.arange(len(points)), 2 * waits.slot, np.full(len(anchors), NONE)]
    )
    order = np.argsort(nodes.lane.astype(np.int64) * (2 * len(nodes) + 2) + within_lane, kind="stable")
    place = np.empty(len(nodes), np.int64)
    place[order] = np.arange(len(nodes))
    nodes = nodes.take(order)
    nodes = nodes.replace(source=lookup(place, nodes.source), lag=np.where(nodes.source >= 0, nodes.lag, -np.inf))
    event_node, point_node = place[: len(view)], place[len(view) : len(view) + len(points)]
    return Graph(
        submissions, queue, edges, points, blocked, worked, work.astype(np.float64), nodes, event_node, point_node
    )


def _gpu_nodes(submissions: Submissions, edges: StreamEdges, points: HostPoints, lane: Ints) -> tuple[Nodes, Nodes]:
    """Make the nodes of the GPU events, and those of their waits for other streams."""
    gpu, count = submissions.view.gpu, len(submissions.view)
    issuing = np.flatnonzero(points.launch >= 0)
    point_of_launch = np.empty(len(issuing), np.int64)
    point_of_launch[points.launch[issuing]] = issuing
    point = lookup(point_of_launch, submissions.launches.of_event)
    linked: Mask = (point >= 0) & (lookup(points.run, point) == submissions.run)

    awaited_end = gpu.end[edges.source]
    free = submissions.stream_free.copy()  # when its stream and all that it awaits were done
    np.maximum.at(free, edges.target, np.minimum(awaited_end, gpu.start[edges.target]))
    after_launch, after_stream = gpu.start - submissions.issued, gpu.start - free
    launch_bound = linked & (submissions.issued + submissions.latency > free + submissions.gap)
    events = Nodes.of(
        lane=lane,
        slot=submissions.slot,
        source=np.where(linked, count + point, NONE),
        lag=np.where(launch_bound, after_launch, np.minimum(after_launch, submissions.latency)),
        gap=np.where(launch_bound, np.minimum(after_stream, submissions.gap), after_stream),
    )
    waits = Nodes.of(
        lane=lane[edges.target],
        slot=submissions.slot[edges.target],
        source=edges.source,
        lag=np.minimum(gpu.start[edges.target] - awaited_end, 0),
    )
    return events, waits


def _host_nodes(submissions: Submissions, points: HostPoints, elapsed: Ints, waited: Ints) -> Nodes:
    """Make the nodes of the host's points. One that its source woke keeps the delay after it, not the time waited."""
    source_end = lookup(submissions.view.gpu.end, points.source)
    after_source = points.time - source_end
    woken: Mask = (points.source >= 0) & (waited > 0) & (after_source <= waited + submissions.launches.cost)
    return Nodes.of(
        lane=points.run,
        slot=points.slot,
        source=points.source,
        lag=np.where(woken, after_source, np.minimum(after_source, 0)),
        gap=elapsed - np.where(woken, waited, 0),
    )
