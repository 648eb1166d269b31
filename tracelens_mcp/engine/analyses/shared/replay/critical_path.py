"""Finds the chain of work that sets a replay's total, and says what it consists of."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tracelens_mcp.engine.analyses.shared.groupings import by_category
from tracelens_mcp.engine.analyses.shared.replay.change import ReplayChange
from tracelens_mcp.engine.analyses.shared.replay.graph import Graph
from tracelens_mcp.engine.analyses.shared.replay.solver import Replay, Weights, weights_of
from tracelens_mcp.engine.trace.arrays import Groups, consecutive
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask

HOST = "host"  # The host's own work.
GAPS = "gaps"  # Launch latency, and the gaps between queued kernels.
OTHER_WAITS = "other_waits"  # The host's waits for work that is not in scope.


def critical_path(graph: Graph, changes: Sequence[ReplayChange], replay: Replay) -> dict[str, float]:
    """Return the nanoseconds on the path by category of GPU work, with HOST, GAPS and OTHER_WAITS.

    They sum to the replay's total.
    """
    submissions, weights, categories = (
        graph.submissions,
        weights_of(graph, changes),
        by_category(graph.submissions.view),
    )
    by_source = _bound_by_source(graph, weights, replay)
    parent = np.where(by_source, graph.nodes.source, np.arange(len(graph.nodes)) - 1)
    parent[graph.nodes.slot == NONE] = NONE
    stretch_start = _stretch_starts(parent)

    host_bound = replay.host_floor > replay.spans
    spent = np.zeros(len(graph.nodes))
    for run, events in enumerate(Groups.by(submissions.run).members()):
        if not host_bound[run]:
            last = graph.event_node[events[replay.times[graph.event_node[events]].argmax()]]
            path, start = _walk(parent, stretch_start, int(last)), replay.starts[run]
            reached = np.clip(np.maximum.accumulate(replay.times[path]), start, start + replay.spans[run])
            spent[path] = np.diff(reached, prepend=start)

    running = np.minimum(spent, weights.duration)[graph.event_node]
    on_host = np.where(by_source, 0, spent)[graph.point_node]
    working = np.minimum(on_host, weights.work).sum()
    times: dict[str, float] = defaultdict(float)
    for label, time in zip(categories.labels, np.bincount(categories.of_event, running), strict=False):
        times[label] += float(time)
    times[HOST] += float(working + replay.host_floor[host_bound].sum() + replay.withheld)
    times[OTHER_WAITS] += float(on_host.sum() - working)
    times[GAPS] += float(spent.sum() - running.sum() - on_host.sum())
    return {label: time for label, time in times.items() if time >= 1}


def _bound_by_source(graph: Graph, weights: Weights, replay: Replay) -> Mask:
    """Mark the nodes that their source held up. On a tie, to half a nanosecond, the path stays in its lane."""
    by_source: Mask = replay.times[graph.nodes.source] + weights.lag > np.roll(replay.times, 1) + weights.gap + 0.5
    return by_source


def _stretch_starts(parent: Ints) -> Ints:
    """Return, for each node, the first of the consecutive nodes up to it in which each follows the one before."""
    nodes = np.arange(len(parent))
    return np.maximum.accumulate(np.where(parent == nodes - 1, 0, nodes))


def _walk(parent: Ints, stretch_start: Ints, node: int) -> Ints:
    """Return the path that leads to a node, from its anchor on. It is walked back a stretch at a time."""
    parents, starts, ends = parent.data, stretch_start.data, []
    while node != NONE:
        ends.append(node)
        node = parents[starts[node]]
    last = np.array(ends[::-1])
    return consecutive(stretch_start[last], last + 1)
