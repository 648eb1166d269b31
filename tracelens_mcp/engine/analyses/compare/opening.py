"""Opening the two sides. An error says which side it is about."""

from collections.abc import Iterator
from contextlib import contextmanager

from tracelens_mcp.engine.analyses.compare.baseline import Baseline, is_baseline, read_baseline
from tracelens_mcp.engine.analyses.compare.pair import Role
from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.loading.ids import is_id
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.loading.workspace import Workspace


@contextmanager
def about(role: Role) -> Iterator[None]:
    try:
        yield
    except TraceLensError as error:
        raise TraceLensError(error.code, f"In `{role}`: {error.message}") from error


def open_side(workspace: Workspace, source: str, capture: str | None) -> Job | Baseline:
    """`source` is a trace, an id or a baseline file."""
    if not is_id(source) and is_baseline(path := workspace.access.readable(source)):
        return read_baseline(path)
    return workspace.open(source, capture)
