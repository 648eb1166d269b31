"""The dependency graph, weighed so that an unchanged replay gives every measured time.

Nodes lie in lanes: the host's sequence, and each stream. A node follows the one before it and at most one source:

    time = max(time[before] + gap, time[source] + lag) + duration

An event's waits for other streams are nodes of no duration just ahead of it. Each lane begins with an anchor, a
node of fixed time. Whichever edge bound a node in the measured run keeps its measured delay; the others get the
trace's usual one, which leaves them their slack.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracelens_mcp.engine.analyses.replay.host_points import HostPoints, host_points
from tracelens_mcp.engine.analyses.replay.launch_queue import LaunchQueue, launch_queue
from tracelens_mcp.engine.analyses.replay.program import Program
from tracelens_mcp.engine.analyses.replay.stream_edges import StreamEdges, stream_edges
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Floats, Ints, Mask, Table, column, lookup
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.view import View


@dataclass(frozen=True, eq=False)
class Nodes(Table):
    lane: Ints = column(np.int64)  # the host's lanes have the lowest numbers
    slot: Ints = column(np.int64)  # NONE for an anchor
    source: Ints = column(np.int64)
    lag: Floats = column(np.float64, absent=0)  # minus infinity where there is no source
    gap: Floats = column(np.float64, absent=0)  # of an anchor: its time


@dataclass(frozen=True, eq=False)
class Graph:
    program: Program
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
    """By lane, then in order."""
    event_node: Ints
    point_node: Ints

    @cached_property
    def overlapping(self) -> Ints:
        """The events that began before the one ahead of them on their stream had ended."""
        return np.flatnonzero(self.nodes.gap[self.event_node] < 0)


@memoised
def graph_of(view: View) -> Graph:
    """The view must have events."""
    program = Program(view)
    queue, edges = launch_queue(program), stream_edges(program)
    points, blocked = host_points(program, queue)
    worked, follows = points.time - blocked.covered_before(points.time), np.diff(points.run, prepend=NONE) == 0
    elapsed, work = (np.diff(clock, prepend=0) * follows for clock in (points.time, worked))
    lanes = Groups.by(program.run, view.gpu.stream)
    stream_lane = len(program.run_start) + lanes.of_row

    # Until they are sorted, nodes are numbered: events, host points, stream waits, anchors.
    events, waits = _gpu_nodes(program, edges, points, stream_lane)
    first_points = Groups.by(points.run).first
    anchors = Nodes.of(
        lane=np.concatenate([points.run[first_points], stream_lane[lanes.first]]),
        gap=np.concatenate([points.time[first_points], program.run_start[program.run[lanes.first]]]),
    )
    nodes = Nodes.concat([events, _host_nodes(program, points, elapsed, elapsed - work), waits, anchors])
    # Points are in order already; an event comes after its waits.
    within_lane = np.concatenate(
        [2 * events.slot + 1, np.arange(len(points)), 2 * waits.slot, np.full(len(anchors), NONE)]
    )
    order = np.argsort(nodes.lane * (2 * len(nodes) + 2) + within_lane, kind="stable")
    place = np.empty(len(nodes), np.int64)
    place[order] = np.arange(len(nodes))
    nodes = nodes.take(order)
    nodes = nodes.replace(source=lookup(place, nodes.source), lag=np.where(nodes.source >= 0, nodes.lag, -np.inf))
    event_node, point_node = place[: len(view)], place[len(view) : len(view) + len(points)]
    return Graph(program, queue, edges, points, blocked, worked, work.astype(np.float64), nodes, event_node, point_node)


def _gpu_nodes(program: Program, edges: StreamEdges, points: HostPoints, lane: Ints) -> tuple[Nodes, Nodes]:
    """The events, and their waits for other streams."""
    gpu, count = program.view.gpu, len(program.view)
    issuing = np.flatnonzero(points.launch >= 0)
    point_of_launch = np.empty(len(issuing), np.int64)
    point_of_launch[points.launch[issuing]] = issuing
    point = lookup(point_of_launch, program.launches.of_event)
    linked: Mask = (point >= 0) & (lookup(points.run, point) == program.run)

    awaited_end = gpu.end[edges.source]
    free = program.stream_free.copy()  # when its stream and all that it awaits were done
    np.maximum.at(free, edges.target, np.minimum(awaited_end, gpu.start[edges.target]))
    after_launch, after_stream = gpu.start - program.issued, gpu.start - free
    launch_bound = linked & (program.issued + program.latency > free + program.gap)
    events = Nodes.of(
        lane=lane,
        slot=program.slot,
        source=np.where(linked, count + point, NONE),
        lag=np.where(launch_bound, after_launch, np.minimum(after_launch, program.latency)),
        gap=np.where(launch_bound, np.minimum(after_stream, program.gap), after_stream),
    )
    waits = Nodes.of(
        lane=lane[edges.target],
        slot=program.slot[edges.target],
        source=edges.source,
        lag=np.minimum(gpu.start[edges.target] - awaited_end, 0),
    )
    return events, waits


def _host_nodes(program: Program, points: HostPoints, elapsed: Ints, waited: Ints) -> Nodes:
    source_end = lookup(program.view.gpu.end, points.source)
    after_source = points.time - source_end
    woken: Mask = (points.source >= 0) & (waited > 0) & (after_source <= waited + program.launches.cost)
    return Nodes.of(
        lane=points.run,
        slot=points.slot,
        source=points.source,
        lag=np.where(woken, after_source, np.minimum(after_source, 0)),
        gap=elapsed - np.where(woken, waited, 0),
    )
