"""The source text that a bundle holds. A path in a capture is never opened as it stands."""

from functools import cached_property
from pathlib import Path
from typing import Literal

from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.kernel.bundle import Bundle
from tracelens_mcp.engine.kernel.locations import location, path_parts, shown
from tracelens_mcp.engine.kernel.readers.documents import read_optional
from tracelens_mcp.engine.kernel.readers.sheets import reading, shared_start
from tracelens_mcp.engine.kernel.records import Profile
from tracelens_mcp.engine.results.map import Snippet, SnippetLine
from tracelens_mcp.engine.text import printable, shorten

Match = Literal["exact", "heuristic", "none"]

_CONTEXT_LINES = 2
_MAX_SOURCE_BYTES = 2**24


class SourceFiles:
    def __init__(self, bundle: Bundle, profile: Profile) -> None:
        self._bundle, self._profile = bundle, profile
        self._texts: dict[str, tuple[dict[int, str], Match]] = {}

    def snippet(self, source: str) -> tuple[Snippet | None, Match]:
        if not source:
            return None, "none"
        file, line = location(source)
        if file not in self._texts:
            self._texts[file] = self._find(file)
        text, match = self._texts[file]
        if line is None or line not in text:
            return None, "heuristic"
        around = (n for n in range(line - _CONTEXT_LINES, line + _CONTEXT_LINES + 1) if n in text)
        lines = [SnippetLine(n=n, text=shorten(printable(text[n].expandtabs(4)), 120), hot=n == line) for n in around]
        return Snippet(file=shown(file), line=line, lines=lines), match

    def _find(self, file: str) -> tuple[dict[int, str], Match]:
        if file in self._profile.source_text:
            return self._profile.source_text[file], "exact"
        wanted = path_parts(file)
        if (copy := self._snapshots.get(wanted)) and (text := self._read(copy, self._profile.origin)):
            return text, "exact"
        folder = self._bundle.home / "source"
        copies = [(parts, path, self._profile.origin) for parts, path in self._snapshots.items()]
        copies += [(path.parts, path, self._bundle.home) for path in self._loose_files(folder)]
        scored = [(shared_start(parts[::-1], wanted[::-1]), path, inside) for parts, path, inside in copies]
        for shared, path, inside in sorted(scored, key=lambda entry: -entry[0]):
            if shared and (text := self._read(path, inside)):
                return text, "heuristic"
        return {}, "heuristic"

    @cached_property
    def _snapshots(self) -> dict[tuple[str, ...], Path]:
        """rocprofv3's copies, by the path that each file had."""
        origin = self._profile.origin
        tree = read_optional(origin / "snapshots.json", dict[str, object], self._bundle.access)
        copies, pending = {}, list[tuple[str, object]]([("", tree)])
        while pending:
            path, node = pending.pop()
            if isinstance(node, dict):
                pending += [(f"{path}/{name}", child) for name, child in node.items()]
            elif isinstance(node, str):
                copies[path_parts(path)] = origin / node
        return copies

    def _loose_files(self, folder: Path) -> list[Path]:
        return sorted(folder.rglob("*")) if self._bundle.access.allows(folder) and not folder.is_symlink() else []

    def _read(self, path: Path, inside: Path) -> dict[int, str]:
        """Nothing for a file that a name or a link places outside its part of the bundle, roots or no roots."""
        try:
            real = self._bundle.access.readable(path)
            with reading(real):
                if not real.is_relative_to(inside.resolve()) or real.stat().st_size > _MAX_SOURCE_BYTES:
                    return {}
                return dict(enumerate(real.read_text(encoding="utf-8-sig", errors="replace").split("\n"), 1))
        except TraceLensError:
            return {}
