"""Turns the collected columns into one recording per rank.

It pairs begins with ends, numbers the threads and streams, applies the `corrections`, and gives names their final form.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tracelens_mcp.engine.catalogue import spans
from tracelens_mcp.engine.readers.kernel_names import kernel_name
from tracelens_mcp.engine.readers.pytorch.collector import Collector
from tracelens_mcp.engine.readers.pytorch.corrections import (
    correlate_by_flows,
    describe_copies,
    earliest_usable,
    usable_gpu_events,
    usable_host_spans,
)
from tracelens_mcp.engine.readers.pytorch.header import read_metadata
from tracelens_mcp.engine.readers.pytorch.lanes import (
    StreamKey,
    number_streams,
    number_threads,
    ranks_of_lanes,
)
from tracelens_mcp.engine.readers.pytorch.pairs import BeginsAndEnds, paired_ends, with_paired_ends
from tracelens_mcp.engine.runtime.errors import Notice, TraceLensError
from tracelens_mcp.engine.runtime.host import release_freed_memory
from tracelens_mcp.engine.runtime.text import plural
from tracelens_mcp.engine.trace.arrays import at_ids, distinct, named
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, Table, lookup
from tracelens_mcp.engine.trace.tables import (
    AutogradFlows,
    GpuEvents,
    HostKind,
    HostSpans,
    Interner,
    MemoryEvents,
    Recording,
    SyncRecords,
    interned,
)

T = TypeVar("T", bound=Table)

_LARGE_TABLE_BYTES = 2**27  # its columns are too large for the allocator to put them where its batches were
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_WINDOWS_PATH = re.compile(r"[^\n\t\r\b\f()]*+[\n\t\r\b\f][^()]*\.py(?=\(\d+\): )")
_SIZES = re.compile(rb'"(?:\w+ (?:Dims|Strides|msg nelems)|Group size|grid|block)":[\[\]\d\s,.-]*')
_ZERO_FRACTION = re.compile(rb"\.0+(?!\d)")
_UNDO_ESCAPES = str.maketrans({"\n": r"\n", "\t": r"\t", "\r": r"\r", "\b": r"\b", "\f": r"\f"})


def assemble(path: Path, collected: Collector, header: dict[str, Any], notices: list[Notice]) -> list[Recording]:
    """Build the recordings of a file, or raise an error that says why it has none."""
    assembly = _Assembly(collected, header)
    release_freed_memory()  # the buffers of reading, and the pools' dictionaries
    recordings = assembly.recordings(notices)
    if not recordings:
        raise _nothing_to_read(path, collected, notices)
    return recordings


@dataclass
class _Tables:
    """The tables of one rank or of all.

    They are replaced in place, so that each stage frees the columns of the last.
    """

    host: HostSpans
    gpu: GpuEvents
    memory: MemoryEvents
    syncs: SyncRecords
    flows: AutogradFlows
    launch_flows: AutogradFlows

    def on_lanes(self, chosen: Mask, lane_of_stream_key: Ints) -> "_Tables":
        """Select the rows that lie on the chosen lanes."""
        return _Tables(
            self.host.take(chosen[self.host.thread]),
            self.gpu.take(chosen[lane_of_stream_key[self.gpu.stream]]),
            self.memory.take(chosen[self.memory.thread]),
            self.syncs.take(chosen[lane_of_stream_key[self.syncs.stream]]),
            self.flows.take(chosen[self.flows.thread]),
            self.launch_flows.take(chosen[self.launch_flows.thread]),
        )


class _Assembly:
    """Holds the pools and lanes that all the ranks of one file share."""

    def __init__(self, collected: Collector, header: dict[str, Any]) -> None:
        self._collected = collected
        self._header = header
        self._names, self._blobs = _drained_pool(collected.names), _drained_pool(collected.blobs)
        self._lanes = collected.lanes.all
        self._stream_keys = [StreamKey(*stream_key) for stream_key in collected.stream_keys]
        self._lane_of_stream_key = np.array([stream_key.lane for stream_key in self._stream_keys], np.int32)
        self._is_head = np.array([lane.phase == "f" for lane in self._lanes], np.bool_)

    def recordings(self, notices: list[Notice]) -> list[Recording]:
        """Build one recording, or one for each rank of a merged file."""
        tables = self._joined()
        used = _distinct(tables.host.thread, self._lane_of_stream_key[tables.gpu.stream])
        lane_ranks = ranks_of_lanes(self._lanes, used)
        ranks = sorted({rank for lane in used if (rank := lane_ranks[lane]) is not None})
        if len(ranks) < 2:
            rank = read_metadata(self._header, ()).rank
            found = [self._recording(tables, ranks[0] if ranks and rank is None else rank, notices)]
        else:
            strays = self._of_rank(tables, lane_ranks, None)
            if count := len(strays.host) + len(strays.gpu):
                message = f"Left out {plural(count, 'event')} of this merged file whose rank is not given."
                notices = [*notices, Notice("events_without_rank", message)]
            found = [self._recording(self._of_rank(tables, lane_ranks, rank), rank, notices) for rank in ranks]
        return [recording for recording in found if recording]

    def _of_rank(self, tables: _Tables, lane_ranks: list[int | None], rank: int | None) -> _Tables:
        return tables.on_lanes(np.array([found == rank for found in lane_ranks], np.bool_), self._lane_of_stream_key)

    def _joined(self) -> _Tables:
        """Join the collector's batches into whole tables, with begins and ends paired."""
        collected = self._collected
        ends = paired_ends(_drained(BeginsAndEnds, collected.begins_and_ends), self._lanes)
        host, gpu = _drained(HostSpans, collected.host), _drained(GpuEvents, collected.gpu)
        syncs = _drained(SyncRecords, collected.syncs)
        return _Tables(
            host.replace(end=with_paired_ends(host.end, ends)),
            gpu.replace(end=with_paired_ends(gpu.end, ends)),
            _drained(MemoryEvents, collected.memory),
            syncs.replace(end=with_paired_ends(syncs.end, ends)),
            _drained(AutogradFlows, collected.flows),
            _drained(AutogradFlows, collected.launch_flows),
        )

    def _recording(self, tables: _Tables, rank: int | None, shared_notices: list[Notice]) -> Recording | None:
        """Finish one rank's tables. None if no event has a usable time."""
        notices = list(shared_notices)
        thread, threads = number_threads(
            self._lanes,
            _distinct(tables.host.thread, tables.memory.thread, tables.flows.thread),
            self._collected.thread_names,
        )
        self._set_threads(tables, thread)
        _keep_usable_times(tables, notices)
        if not len(tables.host) and not len(tables.gpu):
            return None
        if len(tables.launch_flows) and (tables.gpu.correlation == NONE).any():
            gpu_thread = thread[self._lane_of_stream_key[tables.gpu.stream]]
            tables.host, tables.gpu = correlate_by_flows(tables.host, tables.gpu, gpu_thread, tables.launch_flows)
        streams = self._set_streams(tables)
        tables.host, tables.gpu, names = _tidy_names(tables.host, tables.gpu, self._names)
        tables.host, tables.gpu, blobs = _tidy_blobs(tables.host, tables.gpu, self._blobs)
        known = read_metadata(self._header, np.unique(tables.gpu.device).tolist(), rank)
        tables.gpu = describe_copies(tables.host, tables.gpu, names, blobs, refile=known.format == "pytorch")
        origin = _count_from_first_event(tables)
        metadata = replace(
            known,
            base_ns=known.base_ns + origin,
            rank=rank,
            threads=threads,
            streams=streams,
            notices=tuple(notices),
        )
        return Recording(metadata, names, blobs, tables.host, tables.gpu, tables.memory, tables.syncs, tables.flows)

    def _set_threads(self, tables: _Tables, thread: Ints) -> None:
        tables.host = tables.host.replace(thread=thread[tables.host.thread])
        tables.memory = tables.memory.replace(thread=thread[tables.memory.thread])
        tables.flows, tables.launch_flows = (
            flows.replace(thread=thread[flows.thread], is_backward=self._is_head[flows.thread])
            for flows in (tables.flows, tables.launch_flows)
        )

    def _set_streams(self, tables: _Tables) -> tuple[str, ...]:
        """Replace stream keys with devices and streams, and give the streams' labels."""
        gpu, syncs = tables.gpu, tables.syncs
        used = _distinct(gpu.stream, syncs.stream, syncs.awaited_stream)
        device, stream, labels = number_streams(self._lanes, self._stream_keys, used)
        tables.gpu = gpu.replace(device=device[gpu.stream], stream=stream[gpu.stream])
        tables.syncs = syncs.replace(
            device=device[syncs.stream], stream=stream[syncs.stream], awaited_stream=stream[syncs.awaited_stream]
        )
        return labels


def _drained_pool(interner: Interner[Any]) -> list[Any]:
    """List an interner's values and empty it.

    Where few values repeat, its dictionary takes as much memory as they do.
    """
    pool = list(interner)
    interner.clear()
    return pool


def _drained(table: type[T], parts: list[T]) -> T:
    """Join batches into one table, and empty the list to free their memory."""
    joined = table.concat(parts)
    parts.clear()
    if joined.nbytes > _LARGE_TABLE_BYTES:
        release_freed_memory()
    return joined


def _distinct(*columns: Ints) -> list[int]:
    """List the distinct values of columns that number something, and so are small."""
    return sorted({value for values in columns for value in distinct(values).tolist()})


def _keep_usable_times(tables: _Tables, notices: list[Notice]) -> None:
    earliest = earliest_usable(tables.host, tables.gpu)
    tables.gpu = usable_gpu_events(tables.gpu, tables.host, earliest, notices)
    tables.host = usable_host_spans(tables.host, tables.gpu, earliest, notices)
    tables.memory = tables.memory.take(tables.memory.time >= earliest)
    tables.syncs = tables.syncs.take((tables.syncs.start >= earliest) & (tables.syncs.end >= tables.syncs.start))
    tables.flows = tables.flows.take((tables.flows.time >= earliest) & (tables.flows.id != NONE))


def _count_from_first_event(tables: _Tables) -> int:
    """Shift all times so that the first event starts at 0, where doubles hold them exactly. Gives the shift."""
    origin = min(int(table.start.min()) for table in (tables.host, tables.gpu) if len(table))
    tables.host = tables.host.replace(start=tables.host.start - origin, end=tables.host.end - origin)
    tables.gpu = tables.gpu.replace(start=tables.gpu.start - origin, end=tables.gpu.end - origin)
    tables.syncs = tables.syncs.replace(start=tables.syncs.start - origin, end=tables.syncs.end - origin)
    tables.memory = tables.memory.replace(time=tables.memory.time - origin)
    tables.flows = tables.flows.replace(time=tables.flows.time - origin)
    return origin


def _nothing_to_read(path: Path, collected: Collector, notices: list[Notice]) -> TraceLensError:
    """Build the error that says why a file gave no recording."""
    if notices:
        causes = " ".join(notice.message for notice in notices)
        return TraceLensError("corrupt_trace", f"No usable event could be read from {path.name}. {causes}")
    if any(lane.is_foreign for lane in collected.lanes.all):
        return TraceLensError(
            "unsupported_format",
            f"{path.name} is a Chrome trace, but not one of torch.profiler: no event has one of its categories. "
            "Pass the profiler's own output instead (for JAX, the .xplane.pb beside it).",
        )
    if event_count := collected.event_count:
        return TraceLensError(
            "empty_trace",
            f"{path.name} has {plural(event_count, 'event')}, but no op, API call or GPU event of torch.profiler "
            "with a valid time. Check that it was recorded by torch.profiler, during an active step of its schedule.",
        )
    return TraceLensError(
        "empty_trace", f"{path.name} has no events. Record again, and check that the schedule reaches an active step."
    )


def _tidy_names(host: HostSpans, gpu: GpuEvents, pool: Iterable[object]) -> tuple[HostSpans, GpuEvents, list[str]]:
    """Give names their final form, and the kinds that they imply, with a pool of only those in use."""
    written = ["" if name is None else str(name) for name in pool]
    is_frame, is_op = host.kind == HostKind.FRAME, host.kind == HostKind.OP
    kind = host.kind.copy()
    for among, prefix, implied in (
        (is_frame, spans.MODULE_PREFIX, HostKind.MODULE),
        (is_op, spans.BUILT_IN_RANGE_PREFIXES, HostKind.ANNOTATION),
    ):
        has_prefix = named(written, host.name[among], methodcaller("startswith", prefix))
        kind[among] = np.where(has_prefix, np.int8(implied), kind[among])

    tidied: list[str] = []

    def positions(old: Ints, tidy: Callable[[str], str]) -> Ints:
        used, position = distinct(old), np.zeros(len(written), np.int32)
        position[used] = len(tidied) + np.arange(len(used))
        tidied.extend(map(tidy, at_ids(written, used)))
        return position[old]

    of_host = np.empty_like(host.name)
    of_host[is_frame] = positions(host.name[is_frame], _frame_name)
    of_host[~is_frame] = positions(host.name[~is_frame], spans.without_run_number)
    of_gpu = positions(gpu.name, kernel_name)
    new, names = interned(tidied)
    return host.replace(kind=kind, name=new.astype(np.int32)[of_host]), gpu.replace(name=new[of_gpu]), names


def _tidy_blobs(host: HostSpans, gpu: GpuEvents, written: Sequence[bytes]) -> tuple[HostSpans, GpuEvents, list[bytes]]:
    """Renumber the blobs into a pool of only those in use. An empty one becomes NONE."""
    used = distinct(np.concatenate([host.args, gpu.args]))
    used = used[named(written, used, b"{}".__ne__)]
    renumbered = np.full(len(written), NONE, np.int32)
    renumbered[used] = np.arange(len(used))
    blobs = list(map(_tidy_blob, at_ids(written, used)))
    return host.replace(args=lookup(renumbered, host.args)), gpu.replace(args=renumbered[gpu.args]), blobs


def _tidy_blob(blob: bytes) -> bytes:
    """Respell the `Input dims` of 2021, and sizes such as 512.0, which a script that rewrote the trace may leave."""
    blob = blob.replace(b'"Input dims":', b'"Input Dims":')
    return _SIZES.sub(lambda sizes: _ZERO_FRACTION.sub(b"", sizes[0]), blob) if _ZERO_FRACTION.search(blob) else blob


def _frame_name(name: str) -> str:
    """Remove from a frame's name what differs between runs, and the prefix that marks a module."""
    if " at 0x" in name:
        name = _ADDRESS.sub("", name)
    if not name.isprintable() and (path := _WINDOWS_PATH.match(name)):
        # "pkg\net\train.py" is valid JSON, but its writer meant no newline and no tab.
        name = path[0].translate(_UNDO_ESCAPES) + name[path.end() :]
    return name.removeprefix(spans.MODULE_PREFIX)
