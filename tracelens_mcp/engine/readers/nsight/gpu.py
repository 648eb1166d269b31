"""Kernels, graphs, copies and synchronisation records."""

from bisect import bisect
from collections import defaultdict
from functools import cache

import numpy as np

from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.readers.assembly import COPY_NAMES, Assembly
from tracelens_mcp.engine.readers.database import Database
from tracelens_mcp.engine.readers.distinct import map_distinct
from tracelens_mcp.engine.readers.kernel_names import kernel_name
from tracelens_mcp.engine.readers.nsight.host import ID_BITS
from tracelens_mcp.engine.text import plural
from tracelens_mcp.engine.trace.columns import NONE, Ints
from tracelens_mcp.engine.trace.tables import Direction, GpuEvents, GpuKind, SyncKind, SyncRecords

_COMMON = "start end deviceId streamId correlationId globalPid"
_LAUNCH = "gridX gridY gridZ blockX blockY blockZ registersPerThread staticSharedMemory dynamicSharedMemory"
_NO_STREAM = 2**32 - 1
# CUDA arrays (3 to 7) and unified memory (11 to 13) count as device memory.
_DIRECTIONS = {
    **dict.fromkeys((1, 3, 11), Direction.HOST_TO_DEVICE),
    **dict.fromkeys((2, 4, 12), Direction.DEVICE_TO_HOST),
    **dict.fromkeys((5, 6, 7, 8, 13), Direction.DEVICE_TO_DEVICE),
    9: Direction.HOST_TO_HOST,
    10: Direction.PEER_TO_PEER,
}
_MEMORY_KINDS = dict(enumerate(("Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static")))
_SYNC_KINDS = {1: SyncKind.EVENT, 2: SyncKind.STREAM_WAIT_EVENT, 3: SyncKind.STREAM, 4: SyncKind.CONTEXT}


def read_kernels(database: Database, assembly: Assembly) -> None:
    @cache
    def name(mangled_id: int, demangled_id: int) -> int:
        """nsys spells `f<4>(float*)` as `f<(int)4>(T1 *)`, which would match no other profiler's name."""
        own = kernel_name(database.text("StringIds", "value", mangled_id) or "_Z")
        return assembly.kernel(database.text("StringIds", "value", demangled_id) if own.startswith("_Z") else own)

    def launch(*values: int) -> int:
        registers, static, dynamic = values[6:]
        return assembly.blob(
            {
                "grid": None if NONE in values[:3] else values[:3],
                "block": None if NONE in values[3:6] else values[3:6],
                "registers per thread": registers,
                "shared memory": static + dynamic if min(static, dynamic) >= 0 else None,
            }
        )

    for batch in database.batches("CUPTI_ACTIVITY_KIND_KERNEL", f"{_COMMON} mangledName demangledName {_LAUNCH}"):
        args = map_distinct(launch, *(batch[column] for column in _LAUNCH.split()))
        names = map_distinct(name, batch["mangledName"], batch["demangledName"])
        _add(assembly, batch, GpuKind.KERNEL, name=names, args=args)


def read_graphs(database: Database, assembly: Assembly) -> None:
    """By default nsys records a CUDA graph's run as one interval. Leaving it out would show a busy GPU as idle."""
    runs = 0
    for batch in database.batches("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", f"{_COMMON} graphId"):
        names = map_distinct(lambda graph: assembly.names[f"CUDA graph {graph}"], batch["graphId"])
        _add(assembly, batch, GpuKind.KERNEL, name=names)
        runs += len(names)
    if runs:
        message = (
            f"{plural(runs, 'CUDA graph run')} were recorded whole, and each counts as one kernel. "
            "To see their kernels, record with nsys profile --cuda-graph-trace=node."
        )
        assembly.notices.append(Notice("whole_graphs", message))


def read_copies(database: Database, assembly: Assembly) -> None:
    def copy_name(direction: int, source: int, destination: int) -> int:
        ends = " -> ".join(_MEMORY_KINDS.get(kind, "Unknown") for kind in (source, destination))
        return assembly.names[f"{COPY_NAMES[Direction(direction)]} ({ends})"]

    def memset_name(kind: int) -> int:
        return assembly.names[f"Memset ({_MEMORY_KINDS.get(kind, 'Unknown')})"]

    for batch in database.batches("CUPTI_ACTIVITY_KIND_MEMCPY", f"{_COMMON} bytes copyKind srcKind dstKind"):
        direction = map_distinct(lambda kind: _DIRECTIONS.get(kind, Direction.UNKNOWN), batch["copyKind"])
        names = map_distinct(copy_name, direction, batch["srcKind"], batch["dstKind"])
        _add(assembly, batch, GpuKind.MEMCPY, name=names, bytes=batch["bytes"], direction=direction)
    for batch in database.batches("CUPTI_ACTIVITY_KIND_MEMSET", f"{_COMMON} bytes memKind"):
        _add(assembly, batch, GpuKind.MEMSET, name=map_distinct(memset_name, batch["memKind"]), bytes=batch["bytes"])


def read_syncs(database: Database, assembly: Assembly) -> None:
    records = _event_records(database)

    def latest_record(process: int, event: int, correlation: int) -> tuple[int, int]:
        candidates = records.get((process, event), [])
        position = bisect(candidates, (correlation, NONE))
        return candidates[position - 1] if position else (NONE, NONE)

    for batch in database.batches("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION", f"{_COMMON} syncType eventId"):
        waits = (batch[column].tolist() for column in ("globalPid", "eventId", "correlationId"))
        awaited_correlation, awaited_stream = np.array(list(map(latest_record, *waits)), np.int64).T
        kind = map_distinct(lambda number: _SYNC_KINDS.get(number, NONE), batch["syncType"])
        syncs = SyncRecords.of(
            start=batch["start"],
            end=batch["end"],
            kind=kind,
            correlation=batch["correlationId"],
            device=batch["deviceId"],
            stream=_sync_streams(assembly, batch["streamId"]),
            awaited_stream=_sync_streams(assembly, awaited_stream),
            awaited_correlation=awaited_correlation,
        )
        assembly.add(batch["globalPid"][kind != NONE] >> ID_BITS, syncs.take(kind != NONE))


def _event_records(database: Database) -> dict[tuple[int, int], list[tuple[int, int]]]:
    """By process and CUDA event: the correlation id and stream of each time that it was recorded, in order."""
    records = defaultdict(list)
    columns = database.whole("CUPTI_ACTIVITY_KIND_CUDA_EVENT", "globalPid eventId correlationId streamId")
    for process, event, correlation, stream in zip(*(values.tolist() for values in columns.values()), strict=True):
        records[process, event].append((correlation, stream))
    return {key: sorted(found) for key, found in records.items()}


def _sync_streams(assembly: Assembly, ids: Ints) -> Ints:
    return map_distinct(lambda stream: NONE if stream in (NONE, _NO_STREAM) else assembly.streams[str(stream)], ids)


def _add(assembly: Assembly, batch: dict[str, Ints], kind: GpuKind, **columns: Ints) -> None:
    events = GpuEvents.of(
        start=batch["start"],
        end=batch["end"],
        device=np.maximum(batch["deviceId"], 0),
        stream=map_distinct(lambda stream: assembly.streams[str(stream)], batch["streamId"]),
        kind=kind,
        correlation=batch["correlationId"],
        **columns,
    )
    assembly.add(batch["globalPid"] >> ID_BITS, events)
