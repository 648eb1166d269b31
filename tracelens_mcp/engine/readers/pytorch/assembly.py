"""The collected columns into one recording per rank."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tracelens_mcp.engine.errors import Notice, TraceLensError
from tracelens_mcp.engine.readers.pytorch import bad_times, places
from tracelens_mcp.engine.readers.pytorch.collector import Collector
from tracelens_mcp.engine.readers.pytorch.copies import describe_copies
from tracelens_mcp.engine.readers.pytorch.header import describe
from tracelens_mcp.engine.readers.pytorch.lanes import Queue
from tracelens_mcp.engine.readers.pytorch.launch_flows import correlate_by_flows
from tracelens_mcp.engine.readers.pytorch.names import tidy_blobs, tidy_names
from tracelens_mcp.engine.readers.pytorch.pairs import Marks, paired_ends, with_paired_ends
from tracelens_mcp.engine.text import plural
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, Table
from tracelens_mcp.engine.trace.tables import (
    AutogradFlows,
    GpuEvents,
    HostSpans,
    Interner,
    MemoryEvents,
    Recording,
    SyncRecords,
)

T = TypeVar("T", bound=Table)


@dataclass
class _Tables:
    """Changed in place, so that the columns of each stage are freed as the next replaces them."""

    host: HostSpans
    gpu: GpuEvents
    memory: MemoryEvents
    syncs: SyncRecords
    flows: AutogradFlows
    launch_flows: AutogradFlows

    def on_lanes(self, chosen: Mask, lane_of_queue: Ints) -> "_Tables":
        return _Tables(
            self.host.take(chosen[self.host.thread]),
            self.gpu.take(chosen[lane_of_queue[self.gpu.stream]]),
            self.memory.take(chosen[self.memory.thread]),
            self.syncs.take(chosen[lane_of_queue[self.syncs.stream]]),
            self.flows.take(chosen[self.flows.thread]),
            self.launch_flows.take(chosen[self.launch_flows.thread]),
        )


def assemble(path: Path, collected: Collector, header: dict[str, Any], notices: list[Notice]) -> list[Recording]:
    assembly = _Assembly(collected, header)
    recordings = assembly.recordings(notices)
    if not recordings:
        raise _nothing_to_read(path, collected, notices)
    return recordings


class _Assembly:
    def __init__(self, collected: Collector, header: dict[str, Any]) -> None:
        self._collected = collected
        self._header = header
        self._names, self._blobs = _drained_pool(collected.names), _drained_pool(collected.blobs)
        self._lanes = collected.lanes.all
        self._queues = [Queue(*queue) for queue in collected.queues]
        self._lane_of_queue = np.array([queue.lane for queue in self._queues], np.int32)
        self._is_head = np.array([lane.phase == "f" for lane in self._lanes], np.bool_)

    def recordings(self, notices: list[Notice]) -> list[Recording]:
        tables = self._joined()
        used = _distinct(tables.host.thread, self._lane_of_queue[tables.gpu.stream])
        lane_ranks = places.ranks_of_lanes(self._lanes, used)
        ranks = sorted({rank for lane in used if (rank := lane_ranks[lane]) is not None})
        if len(ranks) < 2:
            rank = describe(self._header, ()).rank
            found = [self._recording(tables, ranks[0] if ranks and rank is None else rank, notices)]
        else:
            strays = self._of_rank(tables, lane_ranks, None)
            if count := len(strays.host) + len(strays.gpu):
                message = f"Left out {plural(count, 'event')} of this merged file whose rank is not given."
                notices = [*notices, Notice("events_without_rank", message)]
            found = [self._recording(self._of_rank(tables, lane_ranks, rank), rank, notices) for rank in ranks]
        return [recording for recording in found if recording]

    def _of_rank(self, tables: _Tables, lane_ranks: list[int | None], rank: int | None) -> _Tables:
        return tables.on_lanes(np.array([found == rank for found in lane_ranks], np.bool_), self._lane_of_queue)

    def _joined(self) -> _Tables:
        collected = self._collected
        ends = paired_ends(_drained(Marks, collected.marks), self._lanes)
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
        notices = list(shared_notices)
        thread, threads = places.number_threads(
            self._lanes,
            _distinct(tables.host.thread, tables.memory.thread, tables.flows.thread),
            self._collected.thread_names,
        )
        self._set_threads(tables, thread)
        _keep_usable_times(tables, notices)
        if not len(tables.host) and not len(tables.gpu):
            return None
        if len(tables.launch_flows) and (tables.gpu.correlation == NONE).any():
            gpu_thread = thread[self._lane_of_queue[tables.gpu.stream]]
            tables.host, tables.gpu = correlate_by_flows(tables.host, tables.gpu, gpu_thread, tables.launch_flows)
        streams = self._set_streams(tables)
        tables.host, tables.gpu, names = tidy_names(tables.host, tables.gpu, self._names)
        tables.host, tables.gpu, blobs = tidy_blobs(tables.host, tables.gpu, self._blobs)
        known = describe(self._header, np.unique(tables.gpu.device).tolist(), rank)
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
        gpu, syncs = tables.gpu, tables.syncs
        used = _distinct(gpu.stream, syncs.stream, syncs.awaited_stream)
        device, stream, labels = places.number_streams(self._lanes, self._queues, used)
        tables.gpu = gpu.replace(device=device[gpu.stream], stream=stream[gpu.stream])
        tables.syncs = syncs.replace(
            device=device[syncs.stream], stream=stream[syncs.stream], awaited_stream=stream[syncs.awaited_stream]
        )
        return labels


def _drained_pool(interner: Interner[Any]) -> list[Any]:
    """Where few values repeat, the dictionary takes as much memory as they do."""
    pool = list(interner)
    interner.clear()
    return pool


def _drained(table: type[T], parts: list[T]) -> T:
    joined = table.concat(parts)
    parts.clear()
    return joined


def _distinct(*columns: Ints) -> list[int]:
    """Of values that number something, and so are small."""
    return sorted({value for values in columns for value in np.flatnonzero(np.bincount(values)).tolist()})


def _keep_usable_times(tables: _Tables, notices: list[Notice]) -> None:
    earliest = bad_times.earliest_usable(tables.host, tables.gpu)
    tables.gpu = bad_times.usable_gpu_events(tables.gpu, tables.host, earliest, notices)
    tables.host = bad_times.usable_host_spans(tables.host, tables.gpu, earliest, notices)
    tables.memory = tables.memory.take(tables.memory.time >= earliest)
    tables.syncs = tables.syncs.take((tables.syncs.start >= earliest) & (tables.syncs.end >= tables.syncs.start))
    tables.flows = tables.flows.take((tables.flows.time >= earliest) & (tables.flows.id != NONE))


def _count_from_first_event(tables: _Tables) -> int:
    """Small times stay exact as doubles. Gives the time that became 0."""
    origin = min(int(table.start.min()) for table in (tables.host, tables.gpu) if len(table))
    tables.host = tables.host.replace(start=tables.host.start - origin, end=tables.host.end - origin)
    tables.gpu = tables.gpu.replace(start=tables.gpu.start - origin, end=tables.gpu.end - origin)
    tables.syncs = tables.syncs.replace(start=tables.syncs.start - origin, end=tables.syncs.end - origin)
    tables.memory = tables.memory.replace(time=tables.memory.time - origin)
    tables.flows = tables.flows.replace(time=tables.flows.time - origin)
    return origin


def _nothing_to_read(path: Path, collected: Collector, notices: list[Notice]) -> TraceLensError:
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
