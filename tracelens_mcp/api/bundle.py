"""A kernel capture opened from a script."""

import os
from dataclasses import dataclass
from pathlib import Path

from tracelens_mcp.api.running import PathLike, run, shared_workspace
from tracelens_mcp.engine.kernel.bubbles import bubbles
from tracelens_mcp.engine.kernel.capture import Capture, read_capture
from tracelens_mcp.engine.kernel.counters import counters
from tracelens_mcp.engine.kernel.pick import Pick
from tracelens_mcp.engine.kernel.source_map import source_map
from tracelens_mcp.engine.results.bubbles import Bubbles
from tracelens_mcp.engine.results.counters import Counters
from tracelens_mcp.engine.results.map import SourceMap
from tracelens_mcp.tools import write_analysis


def open_bundle(
    path: PathLike,
    *,
    tag: str | None = None,
    kernel: str | None = None,
    dispatch: int | None = None,
    skip: int = 0,
    arch: PathLike | None = None,
) -> "OpenBundle":
    """A flyprof bundle, a rocprofv3 or rocprof-compute folder, or one counter or Nsight Compute CSV."""
    picked = Pick(tag, kernel, dispatch, skip)
    return OpenBundle(shared_workspace().access.readable(path), picked, None if arch is None else os.fspath(arch))


@dataclass(frozen=True)
class OpenBundle:
    """Each method is the tool of the same name. `limit` bounds a result's lists."""

    path: Path
    _pick: Pick
    _arch: str | None

    def bubbles(self, *, detail: int | None = None, reference: "OpenBundle | None" = None, limit: int = 100) -> Bubbles:
        capture = self._capture()
        other = capture.counterpart(reference.path, reference._pick, arch=reference._arch) if reference else None
        return bubbles(capture, detail=detail, reference=other, limit=limit)

    def map(self, *, code_line: int | None = None, source_line: str | None = None, limit: int = 100) -> SourceMap:
        return source_map(self._capture(), code_line=code_line, source_line=source_line, limit=limit)

    def counters(self, *, limit: int = 100) -> Counters:
        return counters(self._capture(by_counters=True), limit=limit)

    def write_analysis(
        self, output_dir: PathLike, reference: PathLike | None = None, *, overwrite: bool = False
    ) -> Path:
        picked = {"tag": self._pick.tag, "kernel": self._pick.kernel, "dispatch": self._pick.dispatch}
        given = {"output_dir": output_dir, "reference": reference, "overwrite": overwrite, "arch": self._arch}
        return Path(run(write_analysis.TOOL, trace=self.path, **picked, **given).path)

    def _capture(self, by_counters: bool = False) -> Capture:
        return read_capture(self.path, shared_workspace().access, self._pick, arch=self._arch, by_counters=by_counters)
