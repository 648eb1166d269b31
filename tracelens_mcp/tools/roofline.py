"""The `roofline` tool."""

from tracelens_mcp.engine.loading.workspace import Workspace
from tracelens_mcp.engine.results.roofline import Roofline
from tracelens_mcp.engine.text import cell, escape, percent, table
from tracelens_mcp.tools.framework.arguments import PagedArguments
from tracelens_mcp.tools.framework.definition import Tool
from tracelens_mcp.tools.framework.scoping import CostedArguments

_COLUMNS = (
    "name",
    "shapes",
    "count",
    "time_us",
    "flops",
    "bytes",
    "bound",
    "tflops",
    "tb_per_s",
    "efficiency_pct",
    "ceiling",
)


class RooflineArguments(PagedArguments, CostedArguments):
    category: str | None = None
    """Only this category (gemm, sdpa_fwd, conv_fwd...)."""
    name: str | None = None
    """Only ops with this name, or part of it."""


def run(arguments: RooflineArguments, workspace: Workspace) -> Roofline:
    from tracelens_mcp.engine.analyses.roofline import roofline

    arch = arguments.given_arch(workspace)
    return roofline(arguments.view(workspace), arch, arguments.page, category=arguments.category, name=arguments.name)


def render(result: Roofline) -> str:
    heading = (
        f"Roofline of {result.scope.describe()} against {escape(result.arch or 'an unknown GPU')}. Cost models cover "
        f"{percent(result.coverage_pct)} of compute-kernel time ({percent(result.specific_coverage_pct)} without the "
        f"bytes-only fallback). FLOPs of all rows: {cell(result.total_flops)}. flops and bytes are per call."
    )
    rows = table(_COLUMNS, ([getattr(row, name) for name in _COLUMNS] for row in result.rows))
    assumed = "".join(f"\n- {escape(assumption)}" for assumption in result.assumptions)
    return f"{heading}\n\n{rows}" + (f"\n\nAssumptions:{assumed}" if assumed else "")


TOOL = Tool(
    name="roofline",
    title="Roofline",
    description="FLOPs, bytes, achieved rates and efficiency against the GPU's ceilings for each op and shape. Use "
    "it to tell whether an op is compute- or memory-bound and how much room it has. Needs recorded shapes.",
    toolset="core",
    arguments=RooflineArguments,
    result=Roofline,
    run=run,
    render=render,
)
