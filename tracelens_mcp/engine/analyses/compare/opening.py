"""Opening a side of a comparison, whichever kind of file it is."""

from tracelens_mcp.engine.analyses.compare.baseline import Baseline, is_baseline, read_baseline
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.loading.ids import is_id
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.loading.workspace import Workspace


def open_side(workspace: Workspace, source: str, capture: str | None, arch: Arch | None = None) -> Job | Baseline:
    """`source` is a trace, an id or a baseline file."""
    if not is_id(source) and is_baseline(path := workspace.access.readable(source)):
        return read_baseline(path, arch)
    return workspace.open(source, capture)
