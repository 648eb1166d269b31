"""Opening a side of a comparison, whichever kind of file it is."""

from tracelens_mcp.engine.analyses.compare.baseline import Baseline, is_baseline, read_baseline
from tracelens_mcp.engine.analyses.compare.ranks import Ranks, waiting_of
from tracelens_mcp.engine.analyses.compare.recorded import RecordedRun
from tracelens_mcp.engine.analyses.compare.run import Run
from tracelens_mcp.engine.analyses.compare.stored import StoredRun, records_of
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.loading.ids import is_id
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.loading.workspace import Workspace


def open_side(workspace: Workspace, source: str, capture: str | None, arch: Arch | None = None) -> Job | Baseline:
    """`source` is a trace, an id or a baseline file."""
    if not is_id(source) and is_baseline(path := workspace.access.readable(source)):
        return read_baseline(path, arch)
    return workspace.open(source, capture)


def every_rank(side: Job | Baseline, run: Run) -> Ranks:
    """In the scope of `run`, which is one of them."""
    if isinstance(side, Baseline):
        return Ranks(side.runs, side.waiting)
    if len(side.parts) == 1 or not isinstance(run, RecordedRun):
        return Ranks({run.facts.scope.rank or 0: run}, None)
    records = records_of(side, run.view.scope, brief=True)
    runs = {rank: StoredRun(record, run.given_arch) for rank, record in records.items()}
    return Ranks(runs, waiting_of(side, run.view.scope))
