"""Two jobs, rank against rank."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from tracelens_mcp.engine.analyses.collectives.study import study_of
from tracelens_mcp.engine.analyses.compare.pair import Jobs, pair_of
from tracelens_mcp.engine.analyses.compare.run import Run, Waiting
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.scope import Scope


@dataclass(frozen=True)
class Ranks:
    """One side's runs by rank. A run that names no rank is rank 0."""

    runs: Mapping[int, Run]
    waiting: Waiting | None


def waiting_of(job: Job, scope: Scope) -> Waiting | None:
    """None unless every rank is there."""
    study = study_of(job, scope)
    meetings, shares = study.meetings, []
    for rank, survey in meetings.surveys.items():
        calls = meetings.calls_of(rank)
        wait_us = int(meetings.exposed_wait[calls[~study.blame.structural[calls]]].sum()) / 1000
        shares += [wait_us / survey.breakdown.total_us] if survey.breakdown.total_us else []
    if not meetings.has_every_rank or len(shares) < 2:
        return None
    return Waiting(straggler_rank=study.blame.straggler, share=round(statistics.fmean(sorted(shares)[1:]), 6))


def jobs_of(ours: Ranks, theirs: Ranks) -> Jobs:
    return Jobs(
        pairs={rank: pair_of(run, theirs.runs[rank]) for rank, run in ours.runs.items() if rank in theirs.runs},
        only_in_trace=sorted(ours.runs.keys() - theirs.runs.keys()),
        only_in_reference=sorted(theirs.runs.keys() - ours.runs.keys()),
        waiting=ours.waiting,
        reference_waiting=theirs.waiting,
    )
