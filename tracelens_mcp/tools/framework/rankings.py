"""The arguments that decide which findings there are, and so what a finding's id means."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tracelens_mcp.engine.loading.workspace import Workspace
from tracelens_mcp.engine.results.base import Call
from tracelens_mcp.tools.framework.references import ReferenceArguments
from tracelens_mcp.tools.framework.scoping import CostedArguments

if TYPE_CHECKING:
    from tracelens_mcp.engine.analyses.compare.pair import RunPair
    from tracelens_mcp.engine.findings.finding import Evidence
    from tracelens_mcp.engine.findings.ranking import Ranking
    from tracelens_mcp.engine.findings.rule import RuleContext


def evidence_calls(context: "RuleContext", **given: Any) -> Callable[["Evidence"], Call]:
    """Return a function that turns a finding's evidence into a call that can be made as it stands.

    It adds the trace, its scope and `given` to each call, as far as the call's tool takes them.
    """
    from tracelens_mcp.tools import all_tools

    known = {"trace": context.job.id, **dataclasses.asdict(context.view.scope), **given}

    def to_call(evidence: "Evidence") -> Call:
        tool = all_tools().get(evidence.tool)
        taken = tool.arguments.model_fields if tool else ("trace",)
        about_all_ranks = context.whole_job and evidence.tool == "collective_report"
        shared = {
            name: value
            for name, value in known.items()
            if name in taken and value is not None and not (name == "rank" and about_all_ranks)
        }
        return Call(tool=evidence.tool, arguments={**shared, **evidence.arguments})

    return to_call


class RankingArguments(ReferenceArguments, CostedArguments):
    """The arguments of every tool that ranks findings or takes a finding's id."""

    def ranking(self, workspace: Workspace) -> "tuple[Ranking, Callable[[Evidence], Call]]":
        """Rank the findings, and return them with the function that completes their evidence calls."""
        ranking, pair = self.ranked_runs(workspace)
        return ranking, evidence_calls(
            ranking.context, arch=self.arch, **self.reference_arguments(pair) if pair else {}
        )

    def ranked_runs(self, workspace: Workspace) -> "tuple[Ranking, RunPair | None]":
        """Rank the findings, and return them with the two runs that they compare, if there is a reference."""
        from tracelens_mcp.engine.findings.ranking import rank_findings

        arch = self.given_arch(workspace)
        if self.reference is None:
            return rank_findings(self.job(workspace), self.scope, arch), None

        from tracelens_mcp.engine.findings.comparative import rank_against

        pair, _ = self.pair(workspace, arch, median_ranks=True)
        return rank_against(pair), pair
