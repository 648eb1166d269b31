"""Pairs the events of one graph launch with the nodes of one captured graph. What is in doubt stays unpaired."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tracelens_mcp.engine.trace.capture.graphs import Graph, Node
from tracelens_mcp.engine.trace.capture.plausibility import fits_by_position, has_other_gemms
from tracelens_mcp.engine.trace.columns import NONE, Ints
from tracelens_mcp.engine.trace.tables import Interner

LEAST_SHARED = 0.75  # of the longer list; with less in common it is another graph
LENGTH_TOLERANCE = 0.02  # under one layer of most models, so that a deeper one of the same family is refused
LENGTH_SLACK = 2
MAX_TABLE_CELLS = 2**25

Method = Literal["names", "reordered", "position"]


@dataclass(frozen=True)
class Replayed:
    """What one launch ran, in order of start."""

    work: tuple[str, ...]
    concurrent: bool
    """Whether branches ran side by side, so that the order of start need not be the order of capture."""


@dataclass(frozen=True, eq=False)
class Alignment:
    node: Ints
    """For each event, its position in the graph, else NONE."""
    method: Method

    @property
    def paired(self) -> int:
        return int((self.node >= 0).sum())


def align(replayed: Replayed, graph: Graph) -> Alignment | None:
    """None if the launch is not a replay of this graph."""
    events, nodes = len(replayed.work), len(graph.nodes)
    if not events or not nodes or abs(events - nodes) > max(LENGTH_SLACK, LENGTH_TOLERANCE * nodes):
        return None
    if any(node.work is None for node in graph.nodes):
        fits = events == nodes and not replayed.concurrent and fits_by_position(replayed.work, graph)
        return Alignment(np.arange(events), "position") if fits else None

    codes = Interner[str | None]()
    ran, captured = np.array([codes[work] for work in replayed.work]), np.array([codes[n.work] for n in graph.nodes])
    if np.array_equal(ran, captured):
        return Alignment(np.arange(events), "names")
    if np.array_equal(np.sort(ran), np.sort(captured)):
        node = np.empty(events, np.int64)
        node[np.argsort(ran, kind="stable")] = np.argsort(captured, kind="stable")
        return Alignment(node, "reordered")
    if events * nodes > MAX_TABLE_CELLS or has_other_gemms(replayed.work, graph):
        return None
    return _common_subsequence(ran, captured, graph.nodes)


def _common_subsequence(ran: Ints, captured: Ints, nodes: Sequence[Node]) -> Alignment | None:
    """An event is paired only if every longest common subsequence gives it the same op and arguments."""
    before, after = _lengths(ran, captured), _lengths(ran[::-1], captured[::-1])[::-1, ::-1]
    longest = int(before[-1, -1])
    if longest < LEAST_SHARED * max(len(ran), len(captured)):
        return None
    node = np.full(len(ran), NONE, np.int64)
    for event, work in enumerate(ran.tolist()):
        can_be_left_out = (before[event] + after[event + 1] == longest).any()
        options = np.flatnonzero((captured == work) & (before[event, :-1] + 1 + after[event + 1, 1:] == longest))
        if not can_be_left_out and len({nodes[option] for option in options.tolist()}) == 1:
            node[event] = options[0]
    return Alignment(node, "names")


def _lengths(first: Ints, second: Ints) -> Ints:
    """At [i, j], the length of the longest subsequence common to first[:i] and second[:j]."""
    table = np.zeros((len(first) + 1, len(second) + 1), np.int16)
    for row, value in enumerate(first.tolist()):
        table[row + 1, 1:] = np.maximum.accumulate(np.maximum(table[row, 1:], table[row, :-1] + (second == value)))
    return table
