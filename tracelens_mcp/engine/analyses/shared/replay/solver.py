"""Applies changes to the dependency graph, and replays it to predict the new total.

A *scenario* is a set of changes that are applied together.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from tracelens_mcp.engine.analyses.shared.profiler_cost import MAX_PROFILER_SHARE
from tracelens_mcp.engine.analyses.shared.replay.change import ReplayChange
from tracelens_mcp.engine.analyses.shared.replay.graph import Graph, graph_of
from tracelens_mcp.engine.analyses.shared.replay.longest_paths import choose_settler
from tracelens_mcp.engine.runtime.progress import check_cancelled
from tracelens_mcp.engine.runtime.threads import map_in_halves
from tracelens_mcp.engine.trace.columns import NONE, Floats, Ints
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.view import FOREVER, View

BATCH_CELLS = 2**22  # Nodes times scenarios held at once, which keeps each working array to 32 MiB.
_SCALINGS_KEPT = 4  # Of the host's work. Each takes 8 MB for a million launches.

_HostFactors = tuple[tuple[Intervals, float], ...]


@dataclass(frozen=True, eq=False)
class Weights:
    """The graph's delays once changes are applied, in nanoseconds, for each node unless said otherwise."""

    gap: Floats
    lag: Floats
    duration: Floats
    work: Floats
    """Host work ahead of each point."""


@dataclass(frozen=True, eq=False)
class Replay:
    """The outcome of one scenario. Times are in nanoseconds, but for `total_us`."""

    times: Floats
    """Each node's time. For a GPU event it is the end."""
    work: Floats
    """Host work ahead of each point."""
    starts: Floats
    """When each run's first event starts."""
    spans: Floats
    """Each run's length, from its start to its last event's end."""
    host_floor: Floats
    """The least that each run can take, by its host work alone."""
    most_saved: float
    """The most that the changes may save, by their claims."""
    withheld: int
    """What the changes save beyond their claims, which the total therefore keeps."""
    total_us: float


def replays(graph: Graph, scenarios: Sequence[Sequence[ReplayChange]]) -> Iterator[Replay]:
    """Replay each scenario, and yield the outcomes in the same order."""
    nodes = graph.nodes
    source, anchors = np.maximum(nodes.source, 0), np.flatnonzero(nodes.slot == NONE)
    settle, size = choose_settler(graph, nodes, max(min(BATCH_CELLS // len(nodes), len(scenarios)), 1))
    summed, lead = np.empty((2, size, len(nodes)))  # reused, since touching new memory costs as much as the arithmetic

    def weigh(numbered: tuple[int, Sequence[ReplayChange]]) -> tuple[Floats, Floats]:
        row, changes = numbered
        check_cancelled()
        weights = weights_of(graph, changes)
        _fill_leads(weights, source, anchors, summed[row], lead[row])
        return weights.work, weights.duration[graph.event_node[graph.openers]]

    for batch in (scenarios[first : first + size] for first in range(0, len(scenarios), size)):
        weighed = map_in_halves(weigh, list(enumerate(batch)))
        settle(lead[: len(batch)])
        for row, changes in enumerate(batch):
            yield _outcome(graph, changes, lead[row] + summed[row], *weighed[row])


def weights_of(graph: Graph, changes: Sequence[ReplayChange]) -> Weights:
    """Apply the changes together. Factors on the same work multiply."""
    submissions, nodes = graph.submissions, graph.nodes
    factor = event_factors(graph, changes)
    duration = np.zeros(len(nodes))
    duration[graph.event_node] = submissions.view.durations * factor

    gap = nodes.gap.copy()
    # Where events overlap on one stream, the second starts at the same fraction of the first.
    gap[graph.event_node[graph.overlapping]] *= factor[submissions.previous[graph.overlapping]]
    if unlaunched := [change.events for change in changes if change.unlaunched]:
        removed = graph.event_node[np.concatenate(unlaunched)]
        gap[removed] -= np.clip(gap[removed], 0, submissions.gap)

    work = host_work(graph, changes)
    if work is not graph.work:
        gap[graph.point_node] += work - graph.work

    lag = nodes.lag
    if dropped := [change.dropped_syncs for change in changes if len(change.dropped_syncs)]:
        points = np.flatnonzero(np.isin(graph.points.sync, np.concatenate(dropped), kind="table"))
        lag = lag.copy()
        lag[graph.point_node[points]] = -np.inf
        gap[graph.point_node[points]] = work[points]
    return Weights(gap, lag, duration, work)


def event_factors(graph: Graph, changes: Sequence[ReplayChange]) -> Floats:
    """Return the factor on each GPU event's duration."""
    factor = np.ones(len(graph.submissions.view))
    for change in changes:
        factor[change.events] *= change.factor
    return factor


def host_work(graph: Graph, changes: Sequence[ReplayChange]) -> Floats:
    """Return the host's work ahead of each point. Where nothing changes it, that is the graph's own array."""
    work = graph.work
    host_factors = tuple((change.host, change.host_factor) for change in changes if change.host)
    if host_factors and len(graph.points):
        work = _host_work_scaler(graph.submissions.view)(host_factors)
    if removed_share := sum(change.profiler_removed for change in changes):
        work = work * (1 - np.minimum(removed_share * graph.profiler_share, MAX_PROFILER_SHARE))
    return work


def _total_saving_bound_ns(graph: Graph, changes: Sequence[ReplayChange]) -> float:
    """Return the most that a scenario may save. There is no bound unless one of its changes has a claim."""
    if all(change.claim_ns is None for change in changes):
        return np.inf
    return sum(_saving_bound_ns(graph, change) for change in changes)


def _saving_bound_ns(graph: Graph, change: ReplayChange) -> float:
    """Return the most that one change may save: its claim, else the work that it takes away."""
    if change.claim_ns is not None:
        return change.claim_ns
    if len(change.dropped_syncs) or change.unlaunched:
        return np.inf
    on_gpu = graph.submissions.view.durations[change.events] * np.maximum(1 - change.factor, 0)
    on_host = change.host.total * max(1 - change.host_factor, 0) if change.host else 0
    return float(on_gpu.sum()) + on_host


@memoised
def _host_work_scaler(view: View) -> Callable[[_HostFactors], Floats]:
    """Remember the last few scalings, since a plan tries one change on the host with many changes to kernels."""
    return lru_cache(_SCALINGS_KEPT)(partial(_scaled_host_work, graph_of(view)))


def _scaled_host_work(graph: Graph, factors: _HostFactors) -> Floats:
    """Return the host's work ahead of each point, with each factor applied during its intervals."""
    if any(not factor and during.start[0] <= 0 and during.end[0] == FOREVER for during, factor in factors):
        return np.zeros(len(graph.points))
    whole = Intervals.between(int(graph.points.time.min()), int(graph.points.time.max()) + 1)
    sets = [whole, *(during for during, _ in factors)]
    edges = np.concatenate([ends for each in sets for ends in (each.start, each.end)])
    edges = np.sort(edges.clip(whole.start[0], whole.end[0]), kind="stable")
    clock = edges - graph.blocked.covered_before(edges)
    work = np.diff(clock).astype(np.float64)
    for during, factor in factors:
        work[np.diff(during.covered_before(edges)) > 0] *= factor
    done = np.append(0, np.cumsum(work))
    between: Floats = np.interp(graph.worked, clock, done) - np.interp(graph.worked - graph.work, clock, done)
    return between


def _fill_leads(weights: Weights, source: Ints, anchors: Ints, summed: Floats, lead: Floats) -> None:
    """Fill in the summed delays, and each node's lead over its source. It works in place, as the arrays are large."""
    np.add(weights.gap, weights.duration, out=summed)
    summed[anchors] = 0
    np.cumsum(summed, out=summed)
    summed.take(source, out=lead, mode="clip")
    lead -= summed
    lead += weights.lag
    lead += weights.duration
    lead[anchors] = weights.gap[anchors] - summed[anchors]


def _outcome(
    graph: Graph, changes: Sequence[ReplayChange], times: Floats, work: Floats, opener_durations: Floats
) -> Replay:
    """Work out a scenario's total from its nodes' times."""
    submissions, floor = graph.submissions, graph.host_floor(work)
    starts, ends = np.full(len(floor), np.inf), graph.event_nodes_of_run.maxima(times, 0)
    np.minimum.at(starts, submissions.run[graph.openers], times[graph.event_node[graph.openers]] - opener_durations)
    starts = np.where(submissions.run_opens < submissions.run_start, starts, submissions.run_start)
    spans, most_saved = np.maximum(ends - starts, 0), _total_saving_bound_ns(graph, changes)
    saving = round(float(np.sum(submissions.run_end - submissions.run_start - np.maximum(spans, floor))))
    withheld = saving - round(min(saving, most_saved))
    total_us = max(submissions.view.span.total - saving + withheld, 0) / 1000
    return Replay(times, work, starts, spans, floor, most_saved, withheld, total_us)
