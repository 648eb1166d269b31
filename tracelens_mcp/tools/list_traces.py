"""The `list_traces` tool."""

from tracelens_mcp.engine.loading.workspace import Workspace
from tracelens_mcp.engine.results.list_traces import TraceList
from tracelens_mcp.engine.text import escape, plural, size, table
from tracelens_mcp.tools.framework.arguments import PagedArguments
from tracelens_mcp.tools.framework.definition import Tool


class ListTracesArguments(PagedArguments):
    path: str
    """Folder to search, with its subfolders."""


def run(arguments: ListTracesArguments, workspace: Workspace) -> TraceList:
    from tracelens_mcp.engine.analyses.list_traces import list_traces

    return list_traces(arguments.path, workspace.access, arguments.page)


def render(result: TraceList) -> str:
    rows = table(["path", "format", "size"], ((row.path, row.format, size(row.size_bytes)) for row in result.rows))
    return f"{plural(result.total_rows, 'trace')} in {escape(result.folder)}.\n\n{rows if result.rows else ''}"


TOOL = Tool(
    name="list_traces",
    title="List traces",
    description="Find GPU profiler traces in a folder by their content, without loading them: torch.profiler, "
    "rocprofv3, JAX XPlane and Nsight Systems. Use it when you know the folder but not the file.",
    toolset="core",
    arguments=ListTracesArguments,
    result=TraceList,
    run=run,
    render=render,
    positional=("path",),
)
