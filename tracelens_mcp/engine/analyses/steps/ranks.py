"""The same steps on every rank."""

import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tracelens_mcp.engine.analyses.steps.timing import busy_ns, times_of
from tracelens_mcp.engine.errors import Notice, TraceLensError
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.results.steps import RankSpread
from tracelens_mcp.engine.scope import Scope
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View


class _OnRank(NamedTuple):
    rank: int | None
    duration_us: float
    computation_us: float


def spread_over_ranks(job: Job, numbers: list[int]) -> tuple[dict[int, RankSpread], list[Notice]]:
    """By step number, on each rank's busiest device."""
    found: dict[int, list[_OnRank]] = defaultdict(list)
    notices = []
    for part, outcome in zip(job.parts, job.map_ranks(_step_times_us, tuple(numbers)), strict=True):
        if isinstance(outcome, TraceLensError):
            notices.append(Notice("rank_left_out", f"Rank {part.rank} is not in the spread. {outcome.message}"))
            continue
        for number, times in outcome.items():
            found[number].append(_OnRank(part.rank, *times))
    return {number: _spread(ranks) for number, ranks in found.items()}, notices


def _step_times_us(trace: Trace, numbers: tuple[int, ...]) -> dict[int, tuple[float, float]]:
    """Each step's duration and compute time."""
    view = View(trace, Scope())
    # Such a rank would seem to compute less than its peers. A job on CPUs alone has no API calls.
    codes = ("truncated", "no_gpu_work") if trace.has(HostKind.API) else ("truncated",)
    if lost := next((notice for notice in view.notices if notice.code in codes), None):
        raise TraceLensError("not_available", lost.message)
    times, steps = times_of(view), np.flatnonzero(np.isin(trace.steps.number, numbers))
    return {
        int(trace.steps.number[step]): (int(times.end[step] - times.start[step]) / 1000, compute / 1000)
        for step, compute in zip(steps.tolist(), busy_ns(view, steps, compute_only=True), strict=True)
    }


def _spread(ranks: list[_OnRank]) -> RankSpread:
    slowest, busiest = max(ranks, key=lambda one: one.duration_us), max(ranks, key=lambda one: one.computation_us)
    return RankSpread(
        rank_count=len(ranks),
        min_us=min(one.duration_us for one in ranks),
        median_us=statistics.median(one.duration_us for one in ranks),
        max_us=slowest.duration_us,
        slowest_rank=slowest.rank,
        min_computation_us=min(one.computation_us for one in ranks),
        max_computation_us=busiest.computation_us,
        busiest_rank=busiest.rank,
    )
