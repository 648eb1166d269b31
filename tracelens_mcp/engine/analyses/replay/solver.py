"""The replay.

With each lane's summed gaps and durations taken out, its recurrence is a running maximum. So a stretch of a lane
whose sources are all known takes two array operations, for every scenario at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.analyses.replay.graph import Graph
from tracelens_mcp.engine.analyses.replay.weights import weights_of
from tracelens_mcp.engine.progress import check_cancelled
from tracelens_mcp.engine.trace.columns import NONE, Floats, Ints, Mask

BATCH_CELLS = 2**24  # nodes times scenarios held at once
NODES_PER_ARRAY_STEP = 25  # a plain loop settles this many nodes in the time that a stretch's array calls take


@dataclass(frozen=True, eq=False)
class Replay:
    times: Floats
    """Of each node: an event's end."""
    spans: Floats
    """Of each run, from its start to its last event's end."""
    host_floor: Floats
    """The least that each run can take, by its host work alone."""
    total_us: float


def replays(graph: Graph, scenarios: Sequence[Sequence[Remedy]]) -> Iterator[Replay]:
    nodes = graph.nodes
    starts, stops = _stretches(graph)
    source, anchors = np.maximum(nodes.source, 0), np.flatnonzero(nodes.slot == NONE)
    counted = _until_last_launch(graph)
    measured_work = _sum_by_run(graph, graph.work * counted)
    size = max(BATCH_CELLS // len(nodes), 1)
    for batch in (scenarios[first : first + size] for first in range(0, len(scenarios), size)):
        summed, lead = np.empty((2, len(batch), len(nodes)))
        work = []
        for row, remedies in enumerate(batch):
            check_cancelled()
            weights = weights_of(graph, remedies)
            step = weights.gap + weights.duration
            step[anchors] = 0
            np.cumsum(step, out=summed[row])
            lead[row] = summed[row][source] + weights.lag + weights.duration - summed[row]
            lead[row, anchors] = weights.gap[anchors] - summed[row, anchors]
            work.append(_sum_by_run(graph, weights.work * counted))
        _settle(lead, nodes.source, starts, stops)
        for times, host_work in zip(np.add(lead, summed, out=lead), work, strict=True):
            yield _outcome(graph, times, host_work, measured_work)


def _outcome(graph: Graph, times: Floats, host_work: Floats, measured_work: Floats) -> Replay:
    """A head start that the host had as the scope began is spent only once, so its own work is a floor as well."""
    program = graph.program
    measured, ends = program.run_end - program.run_start, program.run_start.astype(np.float64)
    np.maximum.at(ends, program.run, times[graph.event_node])
    spans = ends - program.run_start
    floor = host_work - np.maximum(measured_work - measured, 0)  # unchanged, it must not pass the measured span
    saving = round(float(np.sum(measured - np.maximum(spans, floor))))
    return Replay(times, spans, floor, max(program.view.span.total - saving, 0) / 1000)


def _until_last_launch(graph: Graph) -> Mask:
    """Waits after a run's last launch, and the work before them, delay nothing in it."""
    points = graph.points
    launching = np.flatnonzero(points.launch >= 0)
    last = np.full(len(graph.program.run_start), NONE)
    np.maximum.at(last, points.run[launching], launching)
    return np.arange(len(points)) <= last[points.run]


def _sum_by_run(graph: Graph, of_point: Floats | Ints) -> Floats:
    return np.bincount(graph.points.run, of_point, minlength=len(graph.program.run_start)).astype(np.float64)


def _stretches(graph: Graph) -> tuple[Ints, Ints]:
    """Ranges of nodes, each in one lane, in an order that settles every source before it is needed."""
    nodes, slots = graph.nodes, len(graph.program.view) + 1
    waiting = np.flatnonzero(nodes.source >= 0)
    waiting = waiting[nodes.lane[nodes.source[waiting]] >= len(graph.program.run_start)]
    needs = np.full(slots, NONE)
    np.maximum.at(needs, nodes.slot[waiting], nodes.slot[nodes.source[waiting]])
    needed = np.maximum.accumulate(needs)
    each = np.arange(slots)
    next_round = np.maximum(np.searchsorted(needed, each), each + 1).data

    # In a round, nothing waits for an event of the same round: the host goes first, then the streams in any order.
    opens, slot = np.zeros(slots, np.int64), 0
    while (slot := next_round[slot]) < slots:
        opens[slot] = 1
    round_of_node = np.where(nodes.slot >= 0, np.cumsum(opens)[nodes.slot], NONE)
    starts = np.flatnonzero(np.diff(round_of_node, prepend=NONE - 1))
    stops = np.append(starts[1:], len(nodes))
    order = np.flatnonzero(round_of_node[starts] >= 0)
    order = order[np.argsort(round_of_node[starts[order]], kind="stable")]
    return starts[order], stops[order]


def _settle(lead: Floats, source: Ints, starts: Ints, stops: Ints) -> None:
    """Turn each node's lead over its source into its lead over its lane's summed delays."""
    if lead.size < NODES_PER_ARRAY_STEP * len(starts):
        sizes = stops - starts
        order = np.arange(sizes.sum()) + np.repeat(stops - np.cumsum(sizes), sizes)
        _settle_one_by_one(lead, order, source)
        return
    source = np.maximum(source, 0)
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        lead[:, start:stop] += lead.take(source[start:stop], axis=1)
        stretch = lead[:, start - 1 : stop]
        np.maximum.accumulate(stretch, axis=1, out=stretch)


def _settle_one_by_one(lead: Floats, order: Ints, source: Ints) -> None:
    """Nodes are renumbered in the order of settling, after the anchors, so that the loop only appends to a list.

    One with no source has the lead of the node before it, and shares its number.
    """
    is_anchor = np.ones(lead.shape[1], np.bool_)
    is_anchor[order] = False
    anchors, order = np.flatnonzero(is_anchor), order[source[order] >= 0]
    place = np.full(lead.shape[1], NONE)
    place[np.append(anchors, order)] = np.arange(len(anchors) + len(order))
    place = place[np.maximum.accumulate(np.where(place >= 0, np.arange(len(place)), 0))]
    sources, befores = place[source[order]].data, place[order - 1].data
    for row in lead:
        check_cancelled()
        settled: list[float] = row[anchors].tolist()
        for own, awaited, before in zip(row[order].data, sources, befores, strict=True):
            waited, queued = own + settled[awaited], settled[before]
            settled.append(waited if waited > queued else queued)
        row[:] = np.array(settled)[place]
