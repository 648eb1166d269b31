"""The answer of `compare`."""

from tracelens_mcp.engine.analyses.compare.changes import Line, lines_of, row_of
from tracelens_mcp.engine.analyses.compare.fairness import fairness_notices, lost_events
from tracelens_mcp.engine.analyses.compare.pair import Jobs, Pair
from tracelens_mcp.engine.analyses.filters import category_matches, name_matches, no_match_notice
from tracelens_mcp.engine.analyses.owners import UNATTRIBUTED
from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.results.base import ALL_ROWS, Page
from tracelens_mcp.engine.results.compare import ComparedBy, Comparison, JobChange

_MOSTLY_UNMATCHED = 0.5
_NEXT = {
    "category": "compare with by=tree and category=NAME says where in the model, and what differs there.",
    "op": "compare with by=tree pairs the same work under other names; by=shape or kernel narrows an op down.",
}


def compare(
    pair: Pair,
    by: ComparedBy | None = None,
    page: Page = ALL_ROWS,
    *,
    category: str | None = None,
    name: str | None = None,
) -> Comparison:
    by = by or ("op" if pair.have_ops else "category")
    lines = lines_of(pair, by)
    notices = _unmatched_notices(pair, by, lines)
    if category:
        present = [line.category for line in lines if line.category]
        lines = [line for line in lines if line.category and category_matches(category, line.category)]
        notices += [] if lines else [no_match_notice("category", category, present)]
    if name and lines:
        present = [line.name for line in lines]
        wanted = name_matches(name, present)
        lines = [line for line in lines if line.name in wanted]
        notices += [] if lines else [no_match_notice("name", name, present)]
    ours, theirs = pair.sides
    return Comparison(
        verdict=pair.verdict,
        total_us=ours.total_us,
        reference_total_us=theirs.total_us,
        total_delta_us=pair.delta_us,
        total_delta_pct=pair.delta_pct,
        noise_us=pair.total_noise_us,
        per_step=pair.per_step,
        step_count=ours.facts.pace.steps,
        reference_step_count=theirs.facts.pace.steps,
        incomplete=[side.role for side in pair.sides if lost_events(side.facts)],
        job=_job_change(pair.jobs) if pair.jobs and pair.jobs.pairs else None,
        by=by,
        rows=[row_of(pair, line) for line in page.of(lines)],
        **page.fields(len(lines)),
        scope=ours.facts.scope,
        reference_scope=theirs.facts.scope,
        warnings=[*notices, *fairness_notices(pair)],
        next=_NEXT.get(by, "findings with reference ranks the regressions and gives each a cause."),
    )


def _job_change(jobs: Jobs) -> JobChange:
    worst = max(jobs.pairs, key=lambda rank: jobs.pairs[rank].delta_pct)
    ours, theirs = jobs.waiting, jobs.reference_waiting
    return JobChange(
        rank_count=len(jobs.pairs),
        slower_rank_count=len(jobs.slower_ranks),
        worst_rank=worst,
        worst_delta_pct=jobs.pairs[worst].delta_pct,
        straggler_rank=jobs.straggler,
        reference_straggler_rank=theirs.straggler_rank if theirs else None,
        waiting_pct=100 * ours.share if ours else None,
        reference_waiting_pct=100 * theirs.share if theirs else None,
    )


def _unmatched_notices(pair: Pair, by: ComparedBy, lines: list[Line]) -> list[Notice]:
    if by in ("module", "source", "annotation"):
        blank = [side.role for side in pair.sides if set(side.run.tallies(by)) == {UNATTRIBUTED}]
        if blank:
            return [Notice("not_recorded", f"No GPU work of the {' or the '.join(blank)} has a recorded {by}.")]
    work = [line for line in lines if line.counts]
    lone_us = sum(abs(line.delta_us) for line in work if not (line.time_us and line.reference_us))
    all_us = sum(line.time_us + line.reference_us for line in work)
    if by in ("category", "tree") or lone_us <= _MOSTLY_UNMATCHED * all_us:
        return []
    message = f"{lone_us / all_us:.0%} of the time is under names that only one run has. by=tree or category pairs it."
    return [Notice("names_differ", message)]
