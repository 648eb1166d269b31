"""The `timeline_breakdown` tool."""

from tracelens_mcp.engine.loading.workspace import Workspace
from tracelens_mcp.engine.results.timeline import Breakdown, TimelineBreakdown
from tracelens_mcp.engine.text import percent, table
from tracelens_mcp.tools.framework.arguments import PagedArguments
from tracelens_mcp.tools.framework.definition import Tool
from tracelens_mcp.tools.framework.scoping import ScopedArguments

_PARTS = ("total_us", "computation_us", "exposed_comm_us", "exposed_memcpy_us", "idle_us")


class TimelineArguments(PagedArguments, ScopedArguments):
    pass


def run(arguments: TimelineArguments, workspace: Workspace) -> TimelineBreakdown:
    from tracelens_mcp.engine.analyses.timeline_breakdown import timeline_breakdown

    return timeline_breakdown(arguments.job(workspace), arguments.scope, arguments.page)


def render(result: TimelineBreakdown) -> str:
    figures = ((name, getattr(result, name)) for name in Breakdown.model_fields)
    parts = [
        f"GPU timeline of {result.scope.describe()}.",
        table(["part", "µs", "of total"], ((name[:-3], us, percent(result.share_pct(us))) for name, us in figures)),
    ]
    if result.rows:
        rows = ((row.rank, row.device, *(getattr(row, name) for name in _PARTS)) for row in result.rows)
        parts.append(table(["rank", "device", *_PARTS], rows))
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
