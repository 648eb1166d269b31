"""The same steps on every rank."""

import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tracelens_mcp.engine.analyses.steps.timing import busy_ns, times_of
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.results.steps import RankSpread
from tracelens_mcp.engine.scope import Scope


class _OnRank(NamedTuple):
    rank: int | None
    duration_us: float
    compute_us: float


def spread_over_ranks(job: Job, numbers: list[int]) -> dict[int, RankSpread]:
    """By step number, on each rank's busiest device."""
    found: dict[int, list[_OnRank]] = defaultdict(list)
    for part in job.parts:
        view = job.view(Scope(rank=part.rank))
        times, steps = times_of(view), np.flatnonzero(np.isin(view.trace.steps.number, numbers))
        for step, compute in zip(steps.tolist(), busy_ns(view, steps, compute_only=True), strict=True):
            on_rank = _OnRank(part.rank, int(times.end[step] - times.start[step]) / 1000, compute / 1000)
            found[int(view.trace.steps.number[step])].append(on_rank)
    return {number: _spread(ranks) for number, ranks in found.items()}


def _spread(ranks: list[_OnRank]) -> RankSpread:
    slowest, busiest = max(ranks, key=lambda one: one.duration_us), max(ranks, key=lambda one: one.compute_us)
    return RankSpread(
        ranks=len(ranks),
        min_us=min(one.duration_us for one in ranks),
        median_us=statistics.median(one.duration_us for one in ranks),
        max_us=slowest.duration_us,
        slowest_rank=slowest.rank,
        min_compute_us=min(one.compute_us for one in ranks),
        max_compute_us=busiest.compute_us,
        busiest_rank=busiest.rank,
    )
