"""What one server or script has open."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tracelens_mcp.engine.runtime.access import Access
from tracelens_mcp.engine.runtime.executor import Executor

if TYPE_CHECKING:
    from tracelens_mcp.engine.loading.job import Job
    from tracelens_mcp.engine.loading.loader import Loader
    from tracelens_mcp.engine.loading.snapshots import SnapshotLoader
    from tracelens_mcp.engine.trace.allocations import Snapshot
    from tracelens_mcp.engine.trace.scope import Scope

SCHEDULER_VARIABLE = "TRACELENS_SCHEDULER"
HEAVY_INPUT_BYTES = 2 * 2**20  # compressed, this is tens of MB of JSON: its parser takes noticeable time and memory


def start_parser_for(path: Path, executor: Executor) -> None:
    """Start a parser process now if the file is large, so that its imports run beside this process's own."""
    if path.stat().st_size > HEAVY_INPUT_BYTES:
        executor.start_early("tracelens_mcp.engine.loading.parsing", "tracelens_mcp.engine.loading.parquet")


class Workspace:
    """Opens traces, and owns the child processes and the memory that they take.

    It is safe to share between threads, and cheap to make: nothing heavy is imported until a trace is opened.
    """

    def __init__(
        self,
        access: Access | None = None,
        scheduler: str | None = None,
        executor: Executor | None = None,
        while_parsing: Callable[[], None] | None = None,
    ) -> None:
        """`scheduler` is the address of a Dask cluster to spread ranks over. It defaults to the environment's.

        `while_parsing` is the default for `open`.
        """
        self.access = access or Access()
        self.scheduler = scheduler or os.environ.get(SCHEDULER_VARIABLE, "").strip() or None
        self._executor = executor or Executor()
        self._while_parsing = while_parsing
        self._loader: Loader | None = None
        self._snapshots: SnapshotLoader | None = None
        self._lock = threading.Lock()

    def expect(self, path: Path) -> None:
        """Get a parser process ready if `path` will be the first file opened."""
        if self._loader is None:
            start_parser_for(path, self._executor)

    def open(
        self,
        trace: str | os.PathLike[str],
        capture: str | os.PathLike[str] | None = None,
        while_parsing: Callable[[], None] | None = None,
    ) -> "Job":
        """Open a file, a folder or an id. Files are checked on every call, so a change is never missed.

        `capture` is the graph capture to join to it. `while_parsing` is work that the caller will need afterwards; it
        runs on this thread if there is a parser process to wait for.
        """
        with self._lock:
            if self._loader is None:
                from tracelens_mcp.engine.loading.loader import Loader

                self._loader = Loader(self.access, self._executor, self.scheduler)
        capture_path = None if capture is None else os.fspath(capture)
        return self._loader.open(os.fspath(trace), capture_path, while_parsing or self._while_parsing)

    def open_snapshot(self, path: Path, scope: "Scope") -> "Snapshot":
        """Read one GPU of a memory snapshot that `find_snapshot` found."""
        with self._lock:
            if self._snapshots is None:
                from tracelens_mcp.engine.loading.snapshots import SnapshotLoader

                self._snapshots = SnapshotLoader(self._executor)
        return self._snapshots.open(path, scope)

    def close(self) -> None:
        """Stop the parser processes, and leave the cluster."""
        self._executor.close()
        if self._loader:
            self._loader.store.close()
