"""Settles a graph whose lanes wait for each other too often for stretches, as with a sync after every kernel.

Once the host has waited for all work, what follows depends on nothing but that moment. So the nodes are cut into
segments at such waits, and all segments are settled side by side, each from a time of zero. A change can make an edge
across a cut bind after all, so each segment is then checked against all its edges, and settled anew if need be.
"""

import math
from itertools import count

import numpy as np

from tracelens_mcp.engine.analyses.replay.graph import Graph, Nodes
from tracelens_mcp.engine.analyses.replay.host_points import CLOCK_SKEW_NS
from tracelens_mcp.engine.progress import check_cancelled
from tracelens_mcp.engine.trace.columns import NONE, Floats, Ints, lookup

LONGEST = 4  # times the intended size: a longer segment would hold all the others up
SWEEPS = 8
ROUNDING_ULPS = 16
CUT, EARLIER = 0, 1  # the cells that stand for a segment's cut, and for all that came before it


class Segments:
    """Nodes are numbered by slot here: the anchors come first, and every edge points forwards."""

    def __init__(self, nodes: Nodes, drains: Ints) -> None:
        self._order = np.argsort(nodes.slot, kind="stable")
        self._place = place = np.empty(len(nodes), np.int64)
        place[self._order] = np.arange(len(nodes))
        self._before, self._source = place[self._order - 1], place[np.maximum(nodes.source, 0)[self._order]]

        size, drains = math.isqrt(len(nodes)), place[drains]
        cuts = drains[np.diff(drains // size, prepend=NONE) != 0]
        bounds = np.concatenate([[np.count_nonzero(nodes.slot == NONE)], cuts + 1, [len(nodes)]])
        abreast = np.diff(bounds) <= LONGEST * size
        abreast[0] = False  # it follows the anchors, not a cut
        self.nodes_left = int(np.diff(bounds)[~abreast].sum())
        """How many are settled one by one in any case."""
        self._segments = list(zip(map(slice, bounds[:-1].tolist(), bounds[1:].tolist()), abreast, strict=True))
        self._cell = self._lay_out(bounds[:-1][abreast], np.diff(bounds)[abreast])
        self._own, self._since_cut = np.empty(len(nodes)), np.empty(len(nodes) + EARLIER + 1)
        self._since_cut[[CUT, EARLIER]] = 0, -np.inf

    def _lay_out(self, starts: Ints, sizes: Ints) -> Ints:
        """Row N holds the Nth node of each segment. Returns each node's cell."""
        cell, filled = np.empty(len(self._order), np.int64), EARLIER + 1
        self._rows: list[tuple[slice, Ints, Ints, Ints]] = []
        for position in range(sizes.max(initial=0)):
            cut = starts[sizes > position] - 1
            nodes, cells = cut + 1 + position, slice(filled, filled := filled + len(cut))
            cell[nodes] = np.arange(cells.start, cells.stop)
            before, source = (
                np.where(edge > cut, cell[edge], np.where(edge == cut, CUT, EARLIER))
                for edge in (self._before[nodes], self._source[nodes])
            )
            self._rows.append((cells, nodes, before, source))
        return cell

    def settle(self, lead: Floats) -> None:
        """For one scenario."""
        own, since_cut = lead.take(self._order, out=self._own, mode="clip"), self._since_cut  # "clip" does not buffer
        for cells, nodes, before, source in self._rows:
            np.maximum(since_cut.take(before), since_cut.take(source) + own.take(nodes), out=since_cut[cells])
        for segment, abreast in self._segments:
            if not (abreast and self._joined(segment, own, since_cut.take(self._cell[segment]))):
                self._one_by_one(segment, own)
        own.take(self._place, out=lead, mode="clip")

    def _joined(self, segment: slice, own: Floats, since_cut: Floats) -> bool:
        """Moves it to its cut's time and applies every edge, until none delays a node. False if that takes long."""
        lead, cut = own[segment].copy(), own[segment.start - 1]
        own[segment] = since_cut + cut
        for _ in range(SWEEPS):
            allowed = np.maximum(own.take(self._before[segment]), own.take(self._source[segment]) + lead)
            if (allowed <= own[segment] + ROUNDING_ULPS * math.ulp(cut)).all():
                return True
            own[segment] = allowed
        own[segment] = lead
        return False

    def _one_by_one(self, segment: slice, own: Floats) -> None:
        check_cancelled()
        lead = own.data
        for node, before, source in zip(count(segment.start), self._before[segment].data, self._source[segment].data):
            waited, queued = lead[node] + lead[source], lead[before]
            lead[node] = waited if waited > queued else queued


def drain_nodes(graph: Graph) -> Ints:
    """The nodes at which the host came back from waiting, with all that it had issued done."""
    program, points = graph.program, graph.points
    last = np.flatnonzero((points.sync != NONE) & (np.diff(points.sync, append=NONE) != 0))
    done = lookup(np.maximum.accumulate(program.view.gpu.end[program.order]), points.slot[last] - 1)
    return graph.point_node[last[done <= points.time[last] + CLOCK_SKEW_NS]]
