"""The replay.

With each lane's summed gaps and durations taken out, its recurrence is a running maximum. So a stretch of a lane
whose sources are all known takes two array operations, for every scenario at once. Where stretches are
short, `segments` takes over.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.analyses.replay.graph import Graph, Nodes
from tracelens_mcp.engine.analyses.replay.segments import Segments, drain_nodes
from tracelens_mcp.engine.analyses.replay.weights import Weights, most_saved_ns, weights_of
from tracelens_mcp.engine.progress import check_cancelled
from tracelens_mcp.engine.trace.columns import NONE, Floats, Ints

BATCH_CELLS = 2**24  # nodes times scenarios held at once
NODES_PER_STRETCH = 25  # a plain loop settles this many nodes in the time that a stretch's array calls take
ABREAST_SHARE = 0.1  # of a plain loop's time, for segments side by side


@dataclass(frozen=True, eq=False)
class Replay:
    times: Floats
    """Of each node: an event's end."""
    spans: Floats
    """Of each run, from its start to its last event's end."""
    host_floor: Floats
    """The least that each run can take, by its host work alone."""
    withheld: int
    """What the remedies save beyond their claims, and the total therefore keeps."""
    total_us: float


def replays(graph: Graph, scenarios: Sequence[Sequence[Remedy]]) -> Iterator[Replay]:
    nodes = graph.nodes
    source, anchors = np.maximum(nodes.source, 0), np.flatnonzero(nodes.slot == NONE)
    counted = _until_last_launch(graph)
    measured_work = _sum_by_run(graph.work, counted)
    settle, size = _settler(graph, nodes, max(min(BATCH_CELLS // len(nodes), len(scenarios)), 1))
    summed, lead = np.empty((2, size, len(nodes)))  # reused, since touching new memory costs as much as the arithmetic
    for batch in (scenarios[first : first + size] for first in range(0, len(scenarios), size)):
        work = []
        for row, remedies in enumerate(batch):
            check_cancelled()
            weights = weights_of(graph, remedies)
            _leads(weights, source, anchors, summed[row], lead[row])
            work.append(_sum_by_run(weights.work, counted))
        settle(lead[: len(batch)])
        for row, remedies in enumerate(batch):
            yield _outcome(graph, lead[row] + summed[row], work[row], measured_work, most_saved_ns(graph, remedies))


def _leads(weights: Weights, source: Ints, anchors: Ints, summed: Floats, lead: Floats) -> None:
    """Fills in the summed delays, and each node's lead over its source. In place, since the arrays are large."""
    np.add(weights.gap, weights.duration, out=summed)
    summed[anchors] = 0
    np.cumsum(summed, out=summed)
    summed.take(source, out=lead, mode="clip")
    lead -= summed
    lead += weights.lag
    lead += weights.duration
    lead[anchors] = weights.gap[anchors] - summed[anchors]


def _outcome(graph: Graph, times: Floats, host_work: Floats, measured_work: Floats, most_saved: float) -> Replay:
    """A head start that the host had as the scope began is spent only once, so its own work is a floor as well."""
    program = graph.program
    measured, ends = program.run_end - program.run_start, program.run_start.astype(np.float64)
    np.maximum.at(ends, program.run, times[graph.event_node])
    spans = ends - program.run_start
    floor = host_work - np.maximum(measured_work - measured, 0)  # unchanged, it must not pass the measured span
    saving = round(float(np.sum(measured - np.maximum(spans, floor))))
    withheld = saving - round(min(saving, most_saved))
    return Replay(times, spans, floor, withheld, max(program.view.span.total - saving + withheld, 0) / 1000)


def _until_last_launch(graph: Graph) -> list[slice]:
    """Each run's points. Waits after its last launch, and the work before them, delay nothing in it."""
    points, runs = graph.points, np.arange(len(graph.program.run_start))
    launching = np.flatnonzero(points.launch >= 0)
    stops = np.zeros(len(runs), np.int64)
    np.maximum.at(stops, points.run[launching], launching + 1)
    return list(map(slice, np.searchsorted(points.run, runs), stops))


def _sum_by_run(of_point: Floats, runs: list[slice]) -> Floats:
    return np.array([of_point[run].sum() for run in runs], np.float64)


def _stretches(graph: Graph, nodes: Nodes) -> tuple[Ints, Ints]:
    """Ranges of nodes, each in one lane, in an order that settles every source before it is needed."""
    slots = len(graph.program.view) + 1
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


def _settler(graph: Graph, nodes: Nodes, scenarios: int) -> tuple[Callable[[Floats], None], int]:
    """The quicker way to turn each node's lead over its source into its lead over its lane's summed delays.

    With it comes how many of the scenarios it takes at once.
    """
    drains = drain_nodes(graph)
    drains = drains[nodes.source[drains] >= 0]
    segments, stretches = cache(partial(Segments, nodes, drains)), cache(partial(_stretches, graph, nodes))

    def too_many(count: int) -> bool:
        spare = NODES_PER_STRETCH * count / scenarios - ABREAST_SHARE * len(nodes)
        return spare > 0 and spare > segments().nodes_left

    def by_segment(lead: Floats) -> None:
        [scenario] = lead
        if np.isfinite(scenario[drains]).all():
            segments().settle(scenario)
        else:  # without the waits that it drops, stretches may be long again
            settle, _ = _settler(graph, nodes.replace(source=np.where(np.isfinite(scenario), nodes.source, NONE)), 1)
            settle(lead)

    if too_many(len(drains)) or too_many(len(stretches()[0])):  # each drain begins a stretch
        return by_segment, 1
    return partial(_settle_stretches, np.maximum(nodes.source, 0), *stretches()), scenarios


def _settle_stretches(source: Ints, starts: Ints, stops: Ints, lead: Floats) -> None:
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        lead[:, start:stop] += lead.take(source[start:stop], axis=1)
        stretch = lead[:, start - 1 : stop]
        np.maximum.accumulate(stretch, axis=1, out=stretch)
