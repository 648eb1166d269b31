"""A finding as `inspect` shows it."""

from collections.abc import Callable

from tracelens_mcp.engine.analyses.inspect.relatives import gpu_parts
from tracelens_mcp.engine.findings.finding import Evidence
from tracelens_mcp.engine.findings.listing import list_findings
from tracelens_mcp.engine.findings.lookup import find_finding
from tracelens_mcp.engine.findings.ranking import Ranking
from tracelens_mcp.engine.results.base import Call, Page
from tracelens_mcp.engine.results.inspect import Inspection
from tracelens_mcp.engine.text import NAME_WIDTH, shorten


def inspect_finding(ranking: Ranking, wanted: str, to_call: Callable[[Evidence], Call], limit: int) -> Inspection:
    ranked, view = find_finding(ranking, wanted), ranking.case.view
    finding, listed = ranked.finding, list_findings(ranking, to_call, Page(1, ranking.findings.index(ranked)))
    events = finding.events if len(finding.events) or not finding.remedy else finding.remedy.events
    rows = view.rows[events]
    detail = {name: getattr(finding, name) for name in ("identification", "reasoning", "resolution")}
    return Inspection(
        id=ranked.id,
        kind="finding",
        name=finding.title,
        rank=listed.scope.rank,
        device=listed.scope.device,
        category=finding.category,
        finding=listed.rows[0],
        detail={name: text for name, text in detail.items() if text},
        data=[dict(zip(finding.data.headings, map(_plain, row), strict=False)) for row in finding.data.rows[:limit]],
        kernels=gpu_parts(view.trace, rows, limit),
        kernel_count=len(rows),
        capture_command=finding.command,
        warnings=listed.warnings,
        next=f'what_if with changes=[{{"finding": "{ranked.id}"}}] replays its fix; inspect opens any id above.',
    )


def _plain(cell: object) -> object:
    if isinstance(cell, tuple):
        cell = "; ".join(map(str, cell))
    return cell if cell is None or isinstance(cell, int | float) else shorten(str(cell), NAME_WIDTH)
