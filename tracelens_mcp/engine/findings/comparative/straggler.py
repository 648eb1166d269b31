"""Collectives that take longer only because they wait for one rank."""

from dataclasses import replace

from tracelens_mcp.engine.analyses.collectives.study import study_of
from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.findings.comparative.contest import Contest
from tracelens_mcp.engine.findings.finding import Evidence, Finding

_MOSTLY = 0.5


def with_straggler(contest: Contest, finding: Finding) -> Finding:
    """A finding of exposed communication, blamed on the late rank if waiting for it is most of the gap."""
    job, view = contest.run.job, contest.run.view
    if len(job.parts) < 2:
        return finding
    try:
        study = study_of(job, replace(view.scope, rank=None))
    except TraceLensError:  # the ranks cannot be paired, which collective_report explains
        return finding
    if (rank := study.blame.straggler) is None or rank == view.trace.metadata.rank:
        return finding
    late = study.straggler(rank)
    if (late.peer_exposed_wait_us or 0) < _MOSTLY * finding.time_us:
        return finding
    extra_us = _extra_waiting_us(contest)
    if extra_us is not None and finding.saving and extra_us < _MOSTLY * finding.saving.mid_us:
        return finding  # the reference waits as long, so it is the transfer that grew
    action = f"Fix rank {rank}, not the network: compare it with another rank to see what it does more slowly."
    last = f"Rank {rank} arrives last in {late.times_last} of {late.out_of}: {late.explanation}."
    return replace(
        finding,
        kind="straggler",
        title=f"Collectives wait for rank {rank}",
        insight=f"{finding.insight} {last}",
        action=action,
        reasoning="A collective ends only when its last rank has arrived, so the others' kernels run while they wait.",
        resolution=action,
        evidence=[*finding.evidence[:1], Evidence("collective_report")],
    )


def _extra_waiting_us(contest: Contest) -> float | None:
    pair, jobs = contest.pair, contest.pair.jobs
    if not jobs or not jobs.waiting or not jobs.reference_waiting:
        return None
    ours, theirs = jobs.waiting.share * pair.trace.total_us, jobs.reference_waiting.share * pair.reference.total_us
    return contest.whole_us(ours - theirs)
