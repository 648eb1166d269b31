"""The `findings` tool."""

import json

from pydantic import Field

from tracelens_mcp.engine.loading.workspace import Workspace
from tracelens_mcp.engine.results.findings import FindingRow, Findings
from tracelens_mcp.engine.text import duration, escape
from tracelens_mcp.tools.framework.arguments import MAX_ROWS, PagedArguments
from tracelens_mcp.tools.framework.definition import Tool
from tracelens_mcp.tools.framework.evidence import evidence_calls
from tracelens_mcp.tools.framework.references import ReferenceArguments
from tracelens_mcp.tools.framework.scoping import CostedArguments


class FindingsArguments(PagedArguments, ReferenceArguments, CostedArguments):
    limit: int = Field(default=6, ge=1, le=MAX_ROWS)
    """Rows to return."""


def run(arguments: FindingsArguments, workspace: Workspace) -> Findings:
    from tracelens_mcp.engine.findings.listing import list_findings
    from tracelens_mcp.engine.findings.ranking import rank_findings

    if arguments.reference is not None:
        return _against_reference(arguments, workspace)
    arch = arguments.given_arch(workspace)
    ranking = rank_findings(arguments.job(workspace), arguments.scope, arch)
    return list_findings(ranking, evidence_calls(ranking.case, arch=arguments.arch), arguments.page)


def _against_reference(arguments: FindingsArguments, workspace: Workspace) -> Findings:
    from tracelens_mcp.engine.findings.comparative import rank_against
    from tracelens_mcp.engine.findings.listing import list_findings

    pair, _ = arguments.pair(workspace, arguments.given_arch(workspace), median_ranks=True)
    ranking = rank_against(pair)
    to_call = evidence_calls(ranking.case, arch=arguments.arch, **arguments.reference_arguments(pair))
    result = list_findings(ranking, to_call, arguments.page)
    result.warnings = ranking.case.notices
    result.next = "Make a finding's evidence calls to see its numbers; write_analysis with reference gives the report."
    return result


def render(result: Findings) -> str:
    heading = f"Findings for {result.scope.describe()}; GPU timeline {duration(result.total_us)}."
    if result.top_three_us is not None:
        heading += f" Predicted with the top three fixes together: {duration(result.top_three_us)}."
    if not result.total_rows:
        heading += " Nothing was found that is worth changing."
    return "\n\n".join([heading, *map(escape, result.remarks), *map(_finding, result.rows)])


def _finding(row: FindingRow) -> str:
    worth = "no estimate of the saving"
    if row.saving_us is not None:
        worth = (
            f"saves {duration(row.saving_us)} (score {row.impact_score:g}), {duration(row.wall_saving_us)} end to end"
        )
    calls = "; ".join(f"{call.tool} {json.dumps(call.arguments, ensure_ascii=False)}" for call in row.evidence)
    lines = {"Insight": row.insight, "Action": row.action, "Caveat": row.caveat, "Evidence": calls}
    return "\n".join(
        [
            f"**{row.id}: {escape(row.title)}** ({row.kind}). Takes {duration(row.time_us)}; {worth}.",
            *(f"- {label}: {escape(text)}" for label, text in lines.items() if text),
        ]
    )


TOOL = Tool(
    name="findings",
    title="Ranked findings",
    description="Start here for 'why is it slow, and what do I change first?'. Ranks slow kernels, missed fusions and "
    "system problems (host, input, communication, stragglers) by saving, each with its cause, action and evidence. "
    "With `reference`, only what is slower than there.",
    toolset="core",
    arguments=FindingsArguments,
    result=Findings,
    run=run,
    render=render,
)
