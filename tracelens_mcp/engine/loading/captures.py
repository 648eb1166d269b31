"""The traces of a graph capture, which hold the ops and shapes that a graph's replay lacks."""

from dataclasses import dataclass
from pathlib import Path

from tracelens_mcp.engine.access import Access
from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.loading.store import Store
from tracelens_mcp.engine.trace.tables import Recording


@dataclass(frozen=True)
class Capture:
    path: Path
    files: tuple[Path, ...]


def find_capture(path: Path, access: Access) -> Capture:
    raise TraceLensError("not_available", "Graph captures cannot be joined yet. Leave `capture` out.")


def with_capture(replay: Recording, capture: Capture, store: Store) -> Recording:
    raise TraceLensError("not_available", "Graph captures cannot be joined yet. Leave `capture` out.")
