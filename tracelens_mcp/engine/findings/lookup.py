"""A finding by its id."""

import re

from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.findings.ranking import Ranked, Ranking
from tracelens_mcp.engine.results.what_if import Change
from tracelens_mcp.engine.text import shorten

_ID = re.compile(r"[a-z]+-p\d+", re.IGNORECASE)


def is_finding_id(text: str) -> bool:
    return _ID.fullmatch(text.strip()) is not None


def find_finding(ranking: Ranking, wanted: str) -> Ranked:
    for ranked in ranking.findings:
        if ranked.id == wanted.strip().lower():
            return ranked
    present = shorten(", ".join(ranked.id for ranked in ranking.findings), 400) or "none"
    raise TraceLensError(
        "not_found",
        f"There is no finding {shorten(wanted, 40)!r}. Pass the scope, arch and reference that findings was given. "
        f"With these: {present}.",
    )


def fixes_for(ranking: Ranking, changes: list[Change]) -> dict[str, Remedy]:
    """The remedy of each finding that a change names. One with no estimate gives its work, for a stated speed-up."""
    fixes = {}
    for change in changes:
        if change.finding:
            finding = find_finding(ranking, change.finding).finding
            if finding.remedy is None and (change.factor is None or not len(finding.events)):
                advice = "Give it a speedup." if len(finding.events) else "Change its work by op or category instead."
                raise TraceLensError("bad_argument", f"{change.finding} has no estimated fix to replay. {advice}")
            fixes[change.finding] = finding.remedy or Remedy(finding.events)
    return fixes
