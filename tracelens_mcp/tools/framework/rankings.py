"""The arguments that decide which findings there are, and so what a finding's id means."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tracelens_mcp.engine.loading.workspace import Workspace
from tracelens_mcp.engine.results.base import Call
from tracelens_mcp.tools.framework.evidence import evidence_calls
from tracelens_mcp.tools.framework.references import ReferenceArguments
from tracelens_mcp.tools.framework.scoping import CostedArguments

if TYPE_CHECKING:
    from tracelens_mcp.engine.findings.finding import Evidence
    from tracelens_mcp.engine.findings.ranking import Ranking


class RankingArguments(ReferenceArguments, CostedArguments):
    def ranking(self, workspace: Workspace) -> "tuple[Ranking, Callable[[Evidence], Call]]":
        """The findings, and the function that completes their evidence calls."""
        from tracelens_mcp.engine.findings.comparative import rank_against
        from tracelens_mcp.engine.findings.ranking import rank_findings

        arch = self.given_arch(workspace)
        if self.reference is None:
            ranking = rank_findings(self.job(workspace), self.scope, arch)
            return ranking, evidence_calls(ranking.case, arch=self.arch)
        pair, _ = self.pair(workspace, arch, median_ranks=True)
        ranking = rank_against(pair)
        return ranking, evidence_calls(ranking.case, arch=self.arch, **self.reference_arguments(pair))
