"""The `timeline_breakdown` tool."""

from tracelens_mcp.engine.loading.workspace import Workspace
from tracelens_mcp.engine.results.timeline import PARTS, Breakdown, Spread, TimelineBreakdown
from tracelens_mcp.engine.text import percent, table
from tracelens_mcp.tools.framework.arguments import PagedArguments
from tracelens_mcp.tools.framework.definition import Tool
from tracelens_mcp.tools.framework.scoping import ScopedArguments


class TimelineArguments(PagedArguments, ScopedArguments):
    all_ranks: bool = False
    """Add a row per rank, and the spread."""


def run(arguments: TimelineArguments, workspace: Workspace) -> TimelineBreakdown:
    from tracelens_mcp.engine.analyses.timeline_breakdown import timeline_breakdown

    return timeline_breakdown(arguments.job(workspace), arguments.scope, arguments.page, arguments.all_ranks)


def render(result: TimelineBreakdown) -> str:
    figures = ((name, getattr(result, name)) for name in Breakdown.model_fields)
    parts = [
        f"GPU timeline of {result.scope.describe()}.",
        table(["part", "µs", "of total"], ((name[:-3], us, percent(result.share_pct(us))) for name, us in figures)),
    ]
    if result.spread:
        parts.append(table(list(Spread.model_fields), (list(dict(each).values()) for each in result.spread)))
    if result.rows:
        rows = ((row.rank, row.device, *(getattr(row, name) for name in PARTS)) for row in result.rows)
        parts.append(table(["rank", "device", *PARTS], rows))
    return "\n\n".join(parts)


TOOL = Tool(
    name="timeline_breakdown",
    title="Timeline breakdown",
    description="Split a GPU's time into computation, exposed communication, exposed copies and idle. Use it to "
    "see whether the GPU is busy at all, and so whether to look at kernels, collectives or the host.",
    toolset="core",
    arguments=TimelineArguments,
    result=TimelineBreakdown,
    run=run,
    render=render,
)
