"""A ranking as the rows of `findings`."""

from collections.abc import Callable

from tracelens_mcp.engine.findings.finding import Evidence
from tracelens_mcp.engine.findings.ranking import Ranked, Ranking
from tracelens_mcp.engine.results.base import ALL_ROWS, Call, Page
from tracelens_mcp.engine.results.findings import FindingRow, Findings


def list_findings(ranking: Ranking, to_call: Callable[[Evidence], Call], page: Page = ALL_ROWS) -> Findings:
    """`to_call` completes a finding's evidence with the trace and scope as the caller named them."""
    case = ranking.case

    def row(ranked: Ranked) -> FindingRow:
        finding = ranked.finding
        saving_us = finding.saving.mid_us if finding.saving else None
        return FindingRow(
            id=ranked.id,
            tier=finding.tier,
            kind=finding.kind,
            category=finding.category,
            title=finding.title,
            time_us=finding.time_us,
            saving_us=saving_us,
            impact_score=None if saving_us is None else case.share_pct(saving_us),
            wall_saving_us=ranked.wall_saving_us,
            insight=finding.insight,
            action=finding.action,
            caveat=ranked.caveat,
            evidence=[to_call(evidence) for evidence in finding.evidence],
        )

    return Findings(
        total_us=case.total_us,
        arch=case.arch.name if case.arch else None,
        top_three_us=ranking.top_fixes_total_us,
        remarks=[*case.headlines, *case.remarks],
        rows=[row(ranked) for ranked in page.of(ranking.findings)],
        **page.fields(len(ranking.findings)),
        scope=case.view.covered(),
        warnings=[*case.view.notices, *case.notices],
        next="Make a finding's evidence calls to see its numbers; inspect with its id gives the detail, and "
        "write_analysis the full report."
        if ranking.findings
        else "top_ops shows where the time goes, and load_trace what was recorded.",
    )
