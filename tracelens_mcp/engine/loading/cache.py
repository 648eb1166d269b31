"""Linked tables on disk: one folder of Parquet files per input, complete or absent."""

import contextlib
import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tracelens_mcp.engine.loading.fingerprint import schema_version
from tracelens_mcp.engine.runtime import limits
from tracelens_mcp.engine.runtime.cache_files import IDS, PICTURES
from tracelens_mcp.engine.runtime.folders import cache_folder
from tracelens_mcp.engine.runtime.scratch import sweep_scratch
from tracelens_mcp.engine.runtime.threads import side_by_side
from tracelens_mcp.engine.trace.columns import Table
from tracelens_mcp.engine.trace.summary import TraceSummary
from tracelens_mcp.engine.trace.tables import GpuEvents, HostSpans, MemoryEvents, Recording, Steps, SyncRecords

ABANDONED_AFTER_S = 3600  # a partial entry this old was left by a killed process

_TABLES: dict[str, type[Table]] = {
    "host": HostSpans,
    "gpu": GpuEvents,
    "memory": MemoryEvents,
    "syncs": SyncRecords,
    "steps": Steps,
}
_INDEX = "index"
_SIZE = "size"  # in a kept folder: the bytes of its other files
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{8}|partial-[0-9a-f]{32}")


@dataclass(frozen=True)
class _Index:
    """An entry's small file: the summary of each recording, and the checksum of each Parquet file."""

    summaries: list[TraceSummary]
    checksums: dict[str, int]


@dataclass(frozen=True)
class Entry:
    """One input's folder in the cache."""

    folder: Path
    size_bytes: int
    last_used: float


class Cache:
    """Reads, writes and prunes entries. Several processes may share one folder."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or cache_folder()
        self._entries = self.folder / "traces"
        self._damaged: set[str] = set()  # entries that could not be removed either, as in a read-only cache

    def summaries(self, key: str) -> list[TraceSummary] | None:
        """Read the summary of each recording of an input. None if the entry is absent or damaged."""
        index = None if key in self._damaged else self._index(key)
        return index.summaries if index else None

    def read(self, key: str, position: int) -> Recording | None:
        """Read one recording's tables. None if the entry is absent, or is damaged, in which case it is removed."""
        from tracelens_mcp.engine.loading import parquet

        if not (index := self._index(key)):
            return None

        def content(table: str) -> bytes:
            name = _file_name(position, table)
            data = (self._path(key) / name).read_bytes()
            if zlib.crc32(data) != index.checksums[name]:
                raise OSError(f"{name} is damaged")
            return data

        try:
            tables: dict[str, Any] = {name: parquet.read_table(kind, content(name)) for name, kind in _TABLES.items()}
            names, blobs = parquet.read_names(content("names")), parquet.read_blobs(content("blobs"))
            parquet.release_buffers()
            return Recording(index.summaries[position].metadata, names, blobs, **tables)
        except OSError:
            self.forget(key)
            if self._path(key).exists():
                self._damaged.add(key)
            return None

    def write(self, key: str, recordings: Sequence[Recording], summaries: list[TraceSummary]) -> None:
        """Write an input's entry, whole or not at all. Raises OSError if the cache cannot be written."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = self._entries / f"partial-{uuid.uuid4().hex}"
        partial.mkdir(parents=True)
        try:
            for position, recording in enumerate(recordings):
                _write_recording(recording, partial, position)
            checksums = {file.name: zlib.crc32(file.read_bytes()) for file in partial.iterdir()}
            index = msgspec.json.encode(_Index(summaries, checksums))
            (partial / _INDEX).write_bytes(b"%08x" % zlib.crc32(index) + index)
            self._publish(partial, key, self._index)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def kept_folder(self, key: str) -> Path | None:
        """Find a folder that `keep_folder` stored, and mark it as used. None if it is absent or has lost files."""
        folder = self._path(key)
        try:
            if (folder / _SIZE).read_text(encoding="ascii") != str(_size_bytes(folder)):
                return None
        except (OSError, ValueError):
            return None
        with contextlib.suppress(OSError):
            os.utime(folder)
        return folder

    def keep_folder(self, key: str, folder: Path) -> Path:
        """Move a finished folder, such as an unpacked archive, into the cache, where it is pruned like any entry."""
        (folder / _SIZE).write_text(str(_size_bytes(folder)), encoding="ascii")
        self._entries.mkdir(parents=True, exist_ok=True)
        self._publish(folder, key, self.kept_folder)
        return self._path(key)

    def forget(self, key: str) -> None:
        """Remove an input's entry."""
        shutil.rmtree(self._path(key), ignore_errors=True)

    def entries(self) -> list[Entry]:
        """List the entries, least recently used first."""
        found = []
        for folder in self._entries.glob("*"):
            with contextlib.suppress(OSError):  # another process may be removing it
                if _ENTRY_NAME.fullmatch(folder.name):
                    found.append(Entry(folder, _size_bytes(folder), folder.stat().st_mtime))
        return sorted(found, key=lambda entry: entry.last_used)

    def prune(self, max_bytes: int | None = None, keep: Sequence[str] = ()) -> list[Entry]:
        """Remove abandoned writes, then the least recently used entries until the rest fit. Gives those removed."""
        sweep_scratch()
        entries, kept = self.entries(), {self._path(key) for key in keep}
        budget = limits.CACHE_BYTES.value if max_bytes is None else max_bytes
        excess = sum(entry.size_bytes for entry in entries) - budget
        removed = []
        for entry in entries:
            if entry.folder.name.startswith("partial"):
                unwanted = time.time() - entry.last_used > ABANDONED_AFTER_S
            else:
                unwanted = excess > 0 and entry.folder not in kept
            if unwanted:
                shutil.rmtree(entry.folder, ignore_errors=True)
                excess -= entry.size_bytes
                removed.append(entry)
        return removed

    def clear(self) -> list[Entry]:
        """Remove every entry, picture and id. Gives the entries."""
        for files in (IDS, PICTURES):
            files.trim(self.folder, 0)
        return self.prune(max_bytes=0)

    def _path(self, key: str) -> Path:
        return self._entries / f"{key}-{schema_version()}"

    def _index(self, key: str) -> _Index | None:
        """Read an entry's index, and mark the entry as used. None if it is absent or fails its checksum."""
        try:
            content = (self._path(key) / _INDEX).read_bytes()
        except OSError:
            return None
        if content[:8] != b"%08x" % zlib.crc32(content[8:]) or not content[8:]:
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path(key))
        return msgspec.json.decode(content[8:], type=_Index)

    def _publish(self, partial: Path, key: str, is_sound: Callable[[str], object]) -> None:
        """Give a finished entry its name, unless another process has already written a sound one."""
        if is_sound(key):
            return  # another process got there first
        self.forget(key)
        try:
            partial.rename(self._path(key))
        except OSError:
            if not is_sound(key):
                raise


def _write_recording(recording: Recording, folder: Path, position: int) -> None:
    """Write a recording's files. The host's table is mostly as large as all the rest, so it has a thread to itself."""
    from tracelens_mcp.engine.loading import parquet

    def write_tables(*names: str) -> None:
        for name in names:
            parquet.write_table(getattr(recording, name), folder / _file_name(position, name))

    def write_the_rest() -> None:
        write_tables(*(name for name in _TABLES if name != "host"))
        names = (name.encode(errors="replace") for name in recording.names)
        parquet.write_pool(names, folder / _file_name(position, "names"))
        parquet.write_pool(recording.blobs, folder / _file_name(position, "blobs"))

    side_by_side(write_the_rest, lambda: write_tables("host"))


def _size_bytes(entry: Path) -> int:
    return sum(file.stat().st_size for file in entry.rglob("*") if file != entry / _SIZE and file.is_file())


def _file_name(position: int, table: str) -> str:
    return f"{position}.{table}.parquet"
