"""Source locations, and the source text that a bundle holds. A path in a capture is never opened as it stands."""

import posixpath
import re
from functools import cached_property
from pathlib import Path
from typing import Literal

from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.kernel.bundle import Bundle
from tracelens_mcp.engine.kernel.readers.documents import read_optional
from tracelens_mcp.engine.kernel.readers.sheets import reading
from tracelens_mcp.engine.kernel.records import Instruction, Profile
from tracelens_mcp.engine.results.capture import Producer
from tracelens_mcp.engine.results.map import Snippet, SnippetLine
from tracelens_mcp.engine.text import printable, shorten

Match = Literal["exact", "heuristic", "none"]

_LOCATION = re.compile(r"(.*?):(?:(\d{1,9})|\?)(?::\d+)?")
_CONTEXT_LINES = 2
_MAX_SOURCE_BYTES = 2**24
_MAX_SHOWN = 240


def location(source: str) -> tuple[str, int | None]:
    """File and line. Of a chain of inlined calls, the first."""
    first = source.partition(" -> ")[0].strip()
    found = _LOCATION.fullmatch(first)
    return (found[1], int(found[2]) if found[2] else None) if found else (first, None)


def brief(source: str) -> str:
    """`file:line` without the folders."""
    return " -> ".join(_parts(frame)[-1] for frame in source.split(" -> "))


def shown(text: str) -> str:
    """An instruction or a path for a result. Of an overlong one the end stays, where a path has its line."""
    plain = printable(text)
    return plain if len(plain) <= _MAX_SHOWN else plain[:40] + "…" + plain[41 - _MAX_SHOWN :]


def producers_of(profile: Profile, wait: Instruction) -> list[Producer]:
    lines = set(profile.producers.get(wait.code_line, ()))
    return [
        Producer(code_line=each.code_line, inst=shown(each.text), source=shown(each.source))
        for each in (profile.instructions if lines else ())
        if each.code_line in lines
    ]


def names_file(given: str, path: str) -> bool:
    """Whether `given` is the path, or its last parts."""
    parts = _parts(given)
    return _parts(path)[-len(parts) :] == parts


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
        wanted = _parts(file)
        if (copy := self._snapshots.get(wanted)) and (text := self._read(copy, self._profile.origin)):
            return text, "exact"
        folder = self._bundle.home / "source"
        copies = [(parts, path, self._profile.origin) for parts, path in self._snapshots.items()]
        copies += [(path.parts, path, self._bundle.home) for path in self._loose_files(folder)]
        scored = [(_shared_suffix(parts, wanted), path, inside) for parts, path, inside in copies]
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
                copies[_parts(path)] = origin / node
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


def _parts(path: str) -> tuple[str, ...]:
    return tuple(posixpath.normpath(path.replace("\\", "/")).lstrip("/").split("/"))


def _shared_suffix(one: tuple[str, ...], other: tuple[str, ...]) -> int:
    differing = (depth for depth, (a, b) in enumerate(zip(one[::-1], other[::-1], strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
