"""Nsight Systems' SQLite export."""

import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from benchmarks.writers.run import SECRET, Run
from tracelens_mcp.engine.trace.tables import Interner

_MACHINE = 1 << 48


def global_id(pid: int, tid: int = 0) -> int:
    return _MACHINE | pid << 24 | tid


def insert(path: Path, table: str, columns: str, rows: Iterable[Sequence[object]]) -> None:
    """Creates the table if it is missing."""
    names = columns.split()
    declared = ", ".join("id INTEGER PRIMARY KEY" if name == "id" else f'"{name}"' for name in names)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        database.execute(f"CREATE TABLE IF NOT EXISTS {table} ({declared})")
        database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(names))})", rows)


def write_sqlite(folder: Path, *runs: Run) -> Path:
    path, strings = folder / "report.sqlite", Interner()
    insert(path, "StringIds", "id value", [(10**6, f"captured output: {SECRET}")])
    insert(path, "TARGET_INFO_SYSTEM_ENV", "name value", [("DeviceEnvironment", f"TOKEN={SECRET}")])
    gpus = [(0, 1, "NVIDIA A100-SXM4-40GB", 108, 8, 0), (1, 0, "NVIDIA H100 80GB HBM3", 132, 9, 0)]
    insert(path, "TARGET_INFO_GPU", "id cuDevice name smCount computeMajor computeMinor", gpus)
    common = "start end deviceId streamId correlationId globalPid"
    for run in runs:
        process = global_id(run.pid)
        insert(
            path,
            "CUPTI_ACTIVITY_KIND_KERNEL",
            f"{common} demangledName gridX gridY gridZ blockX blockY blockZ "
            "registersPerThread staticSharedMemory dynamicSharedMemory",
            (
                (k.start, k.end, 0, k.stream, k.correlation, process, strings[k.name], *k.grid, *k.block, 32, 16, 1024)
                for k in run.kernels
            ),
        )
        copies = [
            (c.start, c.end, 0, 3, c.correlation, process, c.bytes, *((1, 0, 2) if c.to_device else (2, 2, 1)))
            for c in run.copies
        ]
        insert(path, "CUPTI_ACTIVITY_KIND_MEMCPY", f"{common} bytes copyKind srcKind dstKind", copies)
        calls = ((c.start, c.end, process | c.tid, c.correlation, strings[f"{c.name}_v7000"], 0) for c in run.calls)
        insert(path, "CUPTI_ACTIVITY_KIND_RUNTIME", "start end globalTid correlationId nameId eventClass", calls)
        ranges = [(m.start, m.end, process | m.tid, 59, m.name, None) for m in run.markers]
        insert(path, "NVTX_EVENTS", "start end globalTid eventType text textId", ranges)
    insert(path, "StringIds", "id value", enumerate(strings))
    return path
