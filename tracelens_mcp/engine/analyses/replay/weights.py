"""The graph's delays once remedies are applied."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.remedy import Remedy, no_events
from tracelens_mcp.engine.analyses.replay.graph import Graph
from tracelens_mcp.engine.trace.columns import Floats
from tracelens_mcp.engine.trace.intervals import Intervals


@dataclass(frozen=True, eq=False)
class Weights:
    """In nanoseconds, for each node unless said otherwise."""

    gap: Floats
    lag: Floats
    duration: Floats
    work: Floats
    """Host work ahead of each point."""


def weights_of(graph: Graph, remedies: Sequence[Remedy]) -> Weights:
    program, nodes = graph.program, graph.nodes
    factor = np.ones(len(program.view))
    for remedy in remedies:
        factor[remedy.events] *= remedy.factor
    duration = np.zeros(len(nodes))
    duration[graph.event_node] = program.view.durations * factor

    gap = nodes.gap.copy()
    # Where events overlap on one stream, the second starts at the same fraction of the first.
    gap[graph.event_node[graph.overlapping]] *= factor[program.previous[graph.overlapping]]
    removed = graph.event_node[np.concatenate([no_events(), *(each.events for each in remedies if each.unlaunched)])]
    gap[removed] -= np.clip(gap[removed], 0, program.gap)

    work = _host_work(graph, [(each.host, each.host_factor) for each in remedies if each.host])
    if work is not None:
        gap[graph.point_node] += work - graph.work
    work = graph.work if work is None else work

    lag = nodes.lag
    if dropped := [remedy.dropped_syncs for remedy in remedies if len(remedy.dropped_syncs)]:
        points = np.isin(graph.points.sync, np.concatenate(dropped))
        lag = lag.copy()
        lag[graph.point_node[points]] = -np.inf
        gap[graph.point_node[points]] = work[points]
    return Weights(gap, lag, duration, work)


def most_saved_ns(graph: Graph, remedies: Sequence[Remedy]) -> float:
    """Remedies with a claim save no more than that, and the others no more than the work that they take away."""
    if all(remedy.claim_ns is None for remedy in remedies):
        return np.inf
    return sum(_most_saved_ns(graph, remedy) for remedy in remedies)


def _most_saved_ns(graph: Graph, remedy: Remedy) -> float:
    if remedy.claim_ns is not None:
        return remedy.claim_ns
    if len(remedy.dropped_syncs) or remedy.unlaunched:
        return np.inf
    on_gpu = graph.program.view.durations[remedy.events] * np.maximum(1 - remedy.factor, 0)
    return float(on_gpu.sum()) + (remedy.host.total * max(1 - remedy.host_factor, 0) if remedy.host else 0)


def _host_work(graph: Graph, changes: Sequence[tuple[Intervals, float]]) -> Floats | None:
    if not changes or not len(graph.points):
        return None
    whole = Intervals.between(int(graph.points.time.min()), int(graph.points.time.max()) + 1)
    sets = [whole, *(during for during, _ in changes)]
    edges = np.concatenate([ends for each in sets for ends in (each.start, each.end)])
    edges = np.sort(edges.clip(whole.start[0], whole.end[0]), kind="stable")
    clock = edges - graph.blocked.covered_before(edges)
    work = np.diff(clock).astype(np.float64)
    for during, factor in changes:
        work[np.diff(during.covered_before(edges)) > 0] *= factor
    done = np.append(0, np.cumsum(work))
    between: Floats = np.interp(graph.worked, clock, done) - np.interp(graph.worked - graph.work, clock, done)
    return between
