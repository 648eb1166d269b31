"""The `compare` tool."""

from tracelens_mcp.engine.loading.workspace import Workspace
from tracelens_mcp.engine.results.compare import ChangeRow, ComparedBy, Comparison
from tracelens_mcp.engine.text import duration, number, signed_duration, table
from tracelens_mcp.tools.framework.arguments import PagedArguments
from tracelens_mcp.tools.framework.definition import Tool
from tracelens_mcp.tools.framework.references import ReferenceArguments

_COLUMNS = (
    *("name", "category", "change", "delta_us", "noise_us", "time_us", "reference_time_us"),
    *("calls", "from_count_us", "from_speed_us", "work", "reference_work"),
)


class CompareArguments(PagedArguments, ReferenceArguments):
    reference: str
    """Trace, id or baseline file to compare with."""
    by: ComparedBy | None = None
    """Default: op, or category without ops. tree pairs the same work under other names."""
    category: str | None = None
    """Only rows of this category."""
    name: str | None = None
    """Only rows with this in their name."""


def run(arguments: CompareArguments, workspace: Workspace) -> Comparison:
    from tracelens_mcp.engine.analyses.compare.summary import compare

    pair, _ = arguments.pair(workspace)
    return compare(pair, arguments.by, arguments.page, category=arguments.category, name=arguments.name)


def render(result: Comparison) -> str:
    cells = [{**dict(row), "calls": _calls(row)} for row in result.rows]
    columns = [name for name in _COLUMNS if any(row[name] is not None for row in cells)]
    if result.by == "category":
        columns = [name for name in columns if name != "category"]
    noise = "unknown" if result.noise_us is None else f"±{duration(result.noise_us)}"
    parts = [
        f"**Verdict: {result.verdict}.** The trace takes {duration(result.total_us)} against "
        f"{duration(result.reference_total_us)}{' per step' if result.per_step else ''}: "
        f"{signed_duration(result.total_delta_us)} ({result.total_delta_pct:+.1f}%). Noise: {noise}.",
        f"- Trace: {result.scope.describe()}\n- Reference: {result.reference_scope.describe()}",
    ]
    if cells:
        parts += [f"Change by {result.by}:", table(columns, ([row[name] for name in columns] for row in cells))]
    return "\n\n".join(parts)


def _calls(row: ChangeRow) -> str | None:
    if row.count is None or row.reference_count is None:
        return None
    return f"{number(row.count)} vs {number(row.reference_count)}"


TOOL = Tool(
    name="compare",
    title="Compare two runs",
    description="Say whether a run is slower than a reference, and where. Rows add up to the change, and tell more "
    "calls from slower calls and from noise. For regressions, checking a fix, two GPUs, or two steps or ranks.",
    toolset="compare",
    arguments=CompareArguments,
    result=Comparison,
    run=run,
    render=render,
    positional=("trace", "reference"),
)
