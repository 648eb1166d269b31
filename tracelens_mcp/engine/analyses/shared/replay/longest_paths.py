"""Works out every node's time in the dependency graph, with few enough Python steps for a million nodes.

With each lane's summed gaps and durations taken out, its recurrence is a running maximum. What is left of a node's time
is its *lead*. To *settle* the graph is to turn each node's lead over its source into its lead over its lane's summed
delays.

A *stretch* of a lane whose sources are all known takes two array operations, for every scenario at once. Where
stretches are short, `Segments` takes over.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import count

import numpy as np

from tracelens_mcp.engine.analyses.shared.replay.dependencies import CLOCK_SKEW_NS
from tracelens_mcp.engine.analyses.shared.replay.graph import Graph, Nodes, graph_of
from tracelens_mcp.engine.runtime.progress import check_cancelled
from tracelens_mcp.engine.runtime.threads import map_in_halves
from tracelens_mcp.engine.trace.columns import NONE, Floats, Ints, Mask, lookup
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.view import View

NODES_PER_STRETCH = 25  # a plain loop settles this many nodes in the time that a stretch's array calls take
STRETCH_CELLS = 1000  # With this many nodes times scenarios in a stretch, a larger batch only takes more memory.
LEAST_BATCH = 2  # Scenarios, so that each of two threads has one.
SEGMENT_TIME_SHARE = 0.1  # What settling segments side by side takes, as a share of a plain loop's time.
MAX_SEGMENT_FACTOR = 4  # Times the intended size. A longer segment would hold all the others up.
MAX_SWEEPS = 8  # Each sweep carries a delay one node on, so a longer chain is left to the plain loop.
ROUNDING_ULPS = 16  # Sums taken in another order differ in their last bits, which is no delay.
CUT, EARLIER = 0, 1  # the cells that stand for a segment's cut, and for all that came before it


def choose_settler(graph: Graph, nodes: Nodes, scenarios: int) -> tuple[Callable[[Floats], object], int]:
    """Choose the quicker way to settle this graph. Return it, and how many of the scenarios to give it at once."""
    layouts = _own_layouts(graph.submissions.view) if nodes is graph.nodes else _Layouts(graph, nodes)

    def too_many(count: int) -> bool:
        spare = NODES_PER_STRETCH * count / scenarios - SEGMENT_TIME_SHARE * len(nodes)
        return spare > 0 and spare > layouts.nodes_left

    def by_segment(scenario: Floats) -> None:
        if np.isfinite(scenario[layouts.drains]).all():
            layouts.segments.settle(scenario)
        else:  # without the waits that it drops, stretches may be long again
            still_waiting = nodes.replace(source=np.where(np.isfinite(scenario), nodes.source, NONE))
            settle, _ = choose_settler(graph, still_waiting, 1)
            settle(scenario[np.newaxis])

    if too_many(len(layouts.drains)) or too_many(len(layouts.stretches[0])):  # each drain begins a stretch
        return lambda lead: map_in_halves(by_segment, list(lead)), min(scenarios, LEAST_BATCH)
    worthwhile = max(STRETCH_CELLS * len(layouts.stretches[0]) // len(nodes), LEAST_BATCH)
    return partial(_settle_stretches, np.maximum(nodes.source, 0), *layouts.stretches), min(scenarios, worthwhile)


class _Layouts:
    """The stretches and the segments of a graph's nodes, each laid out when it is first needed."""

    def __init__(self, graph: Graph, nodes: Nodes) -> None:
        self._graph, self._nodes = graph, nodes
        drains = _drain_nodes(graph)
        self.drains: Ints = drains[nodes.source[drains] >= 0]

    @cached_property
    def stretches(self) -> tuple[Ints, Ints]:
        return _stretches(self._graph, self._nodes)

    @cached_property
    def _cuts(self) -> tuple[Ints, Mask]:
        return _cut_into_segments(self._nodes, self.drains)

    @property
    def nodes_left(self) -> int:
        """How many nodes would be settled one by one in spite of the segments."""
        bounds, in_parallel = self._cuts
        return int(np.diff(bounds)[~in_parallel].sum())

    @cached_property
    def segments(self) -> "Segments":
        return Segments(self._nodes, *self._cuts)


@memoised
def _own_layouts(view: View) -> _Layouts:
    """Return the layouts of a view's graph with all its edges, which nearly every replay needs."""
    return _Layouts(graph_of(view), graph_of(view).nodes)


def _stretches(graph: Graph, nodes: Nodes) -> tuple[Ints, Ints]:
    """Return the starts and stops of the stretches, in an order that settles every source before it is needed."""
    slots = len(graph.submissions.view) + 1
    waiting = np.flatnonzero(nodes.source >= 0)
    waiting = waiting[nodes.lane[nodes.source[waiting]] >= len(graph.submissions.run_start)]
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


def _settle_stretches(source: Ints, starts: Ints, stops: Ints, lead: Floats) -> None:
    """Settle each stretch in turn, for all scenarios at once."""
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        stretch, with_previous = lead[:, start:stop], lead[:, start - 1 : stop]
        stretch += lead.take(source[start:stop], axis=1)
        np.fmax.accumulate(with_previous, axis=1, out=with_previous)  # no lead is NaN, and `maximum` is slower


def _drain_nodes(graph: Graph) -> Ints:
    """Find the nodes at which the host came back from waiting, with all that it had issued done."""
    submissions, points = graph.submissions, graph.points
    last = np.flatnonzero((points.sync != NONE) & (np.diff(points.sync, append=NONE) != 0))
    done = lookup(np.maximum.accumulate(submissions.view.gpu.end[submissions.order]), points.slot[last] - 1)
    return graph.point_node[last[done <= points.time[last] + CLOCK_SKEW_NS]]


def _cut_into_segments(nodes: Nodes, drains: Ints) -> tuple[Ints, Mask]:
    """Cut the nodes, in the order of their slots, at some of the drains. Mark the segments to settle side by side."""
    is_drain, size = np.zeros(len(nodes), np.bool_), math.isqrt(len(nodes))
    is_drain[drains] = True
    places = np.flatnonzero(is_drain[np.argsort(nodes.slot, kind="stable")])
    cuts = places[np.diff(places // size, prepend=NONE) != 0]
    bounds = np.concatenate([[np.count_nonzero(nodes.slot == NONE)], cuts + 1, [len(nodes)]])
    in_parallel = np.diff(bounds) <= MAX_SEGMENT_FACTOR * size
    in_parallel[0] = False  # it follows the anchors, not a cut
    return bounds, in_parallel


class Segments:
    """Settles a graph whose lanes wait for each other too often for stretches, as with a sync after every kernel.

    Once the host has waited for all work, what follows depends on nothing but that moment. So the nodes are cut into
    segments at such waits, and all segments are settled side by side, each from a time of zero. A change can make an
    edge across a cut bind after all, so each segment is then checked against all its edges, and settled anew if need
    be.

    Nodes are numbered by slot here: the anchors come first, and every edge points forwards.
    """

    def __init__(self, nodes: Nodes, bounds: Ints, in_parallel: Mask) -> None:
        self._order = np.argsort(nodes.slot, kind="stable")
        self._place = place = np.empty(len(nodes), np.int64)
        place[self._order] = np.arange(len(nodes))
        self._before, self._source = place[self._order - 1], place[np.maximum(nodes.source, 0)[self._order]]
        self._segments = list(zip(map(slice, bounds[:-1].tolist(), bounds[1:].tolist()), in_parallel, strict=True))
        self._cell = self._lay_out(bounds[:-1][in_parallel], np.diff(bounds)[in_parallel])

    def _lay_out(self, starts: Ints, sizes: Ints) -> Ints:
        """Arrange the segments so that row N holds the Nth node of each, and return each node's cell."""
        cell, filled = np.empty(len(self._order), np.int64), EARLIER + 1
        self._rows: list[tuple[slice, Ints, Ints, Ints]] = []
        for position in range(sizes.max(initial=0)):
            cut = starts[sizes > position] - 1
            nodes, cells = cut + 1 + position, slice(filled, filled + len(cut))
            filled = cells.stop
            cell[nodes] = np.arange(cells.start, cells.stop)
            before, source = (
                np.where(edge > cut, cell[edge], np.where(edge == cut, CUT, EARLIER))
                for edge in (self._before[nodes], self._source[nodes])
            )
            self._rows.append((cells, nodes, before, source))
        return cell

    def settle(self, lead: Floats) -> None:
        """Settle one scenario's leads in place."""
        own, since_cut = lead[self._order], np.empty(len(lead) + EARLIER + 1)
        since_cut[[CUT, EARLIER]] = 0, -np.inf
        for cells, nodes, before, source in self._rows:
            np.maximum(since_cut.take(before), since_cut.take(source) + own.take(nodes), out=since_cut[cells])
        for segment, in_parallel in self._segments:
            if not (in_parallel and self._join(segment, own, since_cut.take(self._cell[segment]))):
                self._settle_serially(segment, own)
        own.take(self._place, out=lead, mode="clip")  # "clip" is unbuffered

    def _join(self, segment: slice, own: Floats, since_cut: Floats) -> bool:
        """Move a segment to its cut's time, and apply every edge until none delays a node. Return whether it did."""
        lead, cut = own[segment].copy(), own[segment.start - 1]
        own[segment] = since_cut + cut
        for _ in range(MAX_SWEEPS):
            allowed = np.maximum(own.take(self._before[segment]), own.take(self._source[segment]) + lead)
            if (allowed <= own[segment] + ROUNDING_ULPS * math.ulp(cut)).all():
                return True
            own[segment] = allowed
        own[segment] = lead
        return False

    def _settle_serially(self, segment: slice, own: Floats) -> None:
        check_cancelled()
        lead = own.data
        for node, before, source in zip(count(segment.start), self._before[segment].data, self._source[segment].data):
            waited, queued = lead[node] + lead[source], lead[before]
            lead[node] = waited if waited > queued else queued
