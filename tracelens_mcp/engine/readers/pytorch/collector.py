"""Batches of events into columns. This is the hot path: loops over events run inside `map` and numpy.

Rows are provisional until `assembly` has seen the whole file: `thread` is a lane, `stream` a queue,
names are as written, and times count from the file's base and may be NO_TIME.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from tracelens_mcp.engine.limits import JSON_DEPTH
from tracelens_mcp.engine.readers.jsonstream import Batch, check_nesting
from tracelens_mcp.engine.readers.pytorch import events as fields
from tracelens_mcp.engine.readers.pytorch.events import Arguments, Event, whole_column
from tracelens_mcp.engine.readers.pytorch.lanes import GPU_ROLES, Lane, Queue, Role
from tracelens_mcp.engine.readers.pytorch.pairs import FIRST_MARK, Marks
from tracelens_mcp.engine.readers.pytorch.times import starts_and_ends
from tracelens_mcp.engine.trace.columns import NONE, Ints
from tracelens_mcp.engine.trace.tables import (
    AutogradFlows,
    GpuEvents,
    GpuKind,
    HostKind,
    HostSpans,
    Interner,
    MemoryEvents,
    SyncKind,
    SyncRecords,
)

_HOST_KINDS = {Role.ANNOTATION: HostKind.ANNOTATION, Role.OP: HostKind.OP, Role.API: HostKind.API}
_GPU_KINDS = {Role.KERNEL: GpuKind.KERNEL, Role.MEMCPY: GpuKind.MEMCPY, Role.MEMSET: GpuKind.MEMSET}
_SYNC_KINDS: dict[object, SyncKind] = {
    "Stream Sync": SyncKind.STREAM,
    "Context Sync": SyncKind.CONTEXT,
    "Event Sync": SyncKind.EVENT,
    "Stream Wait Event": SyncKind.STREAM_WAIT_EVENT,
}
_GPU_DEVICE_TYPES = (1, 6)  # c10::DeviceType's CUDA and HIP
_DEPTH_OF_EVENTS = 2
_LANE = attrgetter("ph", "cat", "pid", "tid")
_NAME = attrgetter("name")
_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class _Rows:
    """A batch's events of one role."""

    role: Role
    events: list[Event]
    lane: Ints
    start: Ints
    end: Ints


class Collector:
    def __init__(self) -> None:
        self.event_count = 0
        self.lanes: list[Lane] = []
        self.queues = Interner[Queue]()
        self.names = Interner[Any]()
        self.blobs = Interner[bytes]()
        self.thread_names: dict[int, str] = {}
        self.host: list[HostSpans] = []
        self.gpu: list[GpuEvents] = []
        self.memory: list[MemoryEvents] = []
        self.syncs: list[SyncRecords] = []
        self.flows: list[AutogradFlows] = []
        self.launch_flows: list[AutogradFlows] = []
        self.marks: list[Marks] = []
        self._lane_ids = Interner[tuple[Any, ...]]()
        self._roles = np.empty(0, np.int8)
        self._is_mark = np.empty(0, np.bool_)
        self._mark_count = 0
        self._has_ranks = False
        self._handlers: dict[Role, Callable[[_Rows], None]] = {
            Role.FRAME: self._add_frames,
            **dict.fromkeys(_HOST_KINDS, self._add_host_spans),
            **dict.fromkeys(GPU_ROLES, self._add_gpu_events),
            Role.SYNC: self._add_syncs,
            Role.INSTANT: self._add_memory_events,
            Role.AUTOGRAD_FLOW: self._add_flows,
            Role.LAUNCH_FLOW: self._add_flows,
            Role.METADATA: self._add_thread_names,
        }

    def add(self, batch: Batch[Event]) -> None:
        events = batch.items
        self.event_count += len(events)
        _check_depth(events)
        lane = self._lanes_of(events)
        start, end = starts_and_ends(batch)
        self._add_marks(events, lane, start, end)
        roles = self._roles[lane]
        for role in map(Role, np.flatnonzero(np.bincount(roles)).tolist()):
            if handle := self._handlers.get(role):
                rows = np.flatnonzero(roles == role)
                chosen = events if len(rows) == len(events) else [events[row] for row in rows.tolist()]
                handle(_Rows(role, chosen, lane[rows], start[rows], end[rows]))

    def _lanes_of(self, events: list[Event]) -> Ints:
        lane = _interned(self._lane_ids, map(_LANE, events), len(events))
        if not self._has_ranks and len(self._lane_ids) > len(self.lanes):
            # A merger stamps every event with its rank, so the first of each lane gives it away.
            firsts = [events[row] for row in np.unique(lane, return_index=True)[1].tolist()]
            self._has_ranks = any(args.rank is not None for args in Arguments(firsts).decoded(fields.RankArgs))
        if self._has_ranks:
            ranks = Arguments(events).decoded(fields.RankArgs)
            keys = ((*_LANE(event), args.rank) for event, args in zip(events, ranks, strict=True))
            lane = _interned(self._lane_ids, keys, len(events))
        if count := len(self._lane_ids) - len(self.lanes):
            newest = reversed(self._lane_ids)
            added = [Lane(*next(newest)) for _ in range(count)][::-1]
            self.lanes += added
            self._roles = np.append(self._roles, [new.role for new in added])
            self._is_mark = np.append(self._is_mark, [new.phase in ("B", "E") for new in added])
        return lane

    def _names_of(self, events: list[Event]) -> Ints:
        return _interned(self.names, map(_NAME, events), len(events))

    def _blobs_of(self, arguments: Arguments, kind: type[msgspec.Struct]) -> Ints:
        kept = arguments.decoded(kind)
        return _interned(self.blobs, map(_encode, kept), len(kept))

    def _queues_of(self, lane: Ints, ids: list[Any], stream: str = "stream") -> Ints:
        keys = zip(lane.tolist(), map(attrgetter("device"), ids), map(attrgetter(stream), ids), strict=True)
        return _interned(self.queues, keys, len(ids))

    def _add_marks(self, events: list[Event], lane: Ints, start: Ints, end: Ints) -> None:
        rows = np.flatnonzero(self._is_mark[lane])
        if len(rows):
            names = self._names_of([events[row] for row in rows.tolist()])
            self.marks.append(Marks.of(lane=lane[rows], name=names, time=start[rows]))
            end[rows] = FIRST_MARK + self._mark_count + np.arange(len(rows))
            self._mark_count += len(rows)

    def _add_frames(self, rows: _Rows) -> None:
        names = self._names_of(rows.events)
        self.host.append(
            HostSpans.of(start=rows.start, end=rows.end, thread=rows.lane, kind=HostKind.FRAME, name=names)
        )

    def _add_host_spans(self, rows: _Rows) -> None:
        arguments = Arguments(rows.events)
        ids = arguments.decoded(fields.HostIds)
        is_api = rows.role == Role.API
        self.host.append(
            HostSpans.of(
                start=rows.start,
                end=rows.end,
                thread=rows.lane,
                kind=_HOST_KINDS[rows.role],
                name=self._names_of(rows.events),
                args=self._blobs_of(arguments, fields.ApiBlob if is_api else fields.OpBlob),
                correlation=whole_column(ids, "correlation") if is_api else NONE,
                external_id=_external_ids(ids),
                sequence=NONE if is_api else whole_column(ids, "sequence"),
            )
        )

    def _add_gpu_events(self, rows: _Rows) -> None:
        arguments = Arguments(rows.events)
        ids = arguments.decoded(fields.GpuIds)
        self.gpu.append(
            GpuEvents.of(
                start=rows.start,
                end=rows.end,
                stream=self._queues_of(rows.lane, ids),
                kind=_GPU_KINDS[rows.role],
                name=self._names_of(rows.events),
                args=self._blobs_of(arguments, fields.GpuBlob),
                correlation=whole_column(ids, "correlation"),
                external_id=_external_ids(ids),
                bytes=np.maximum(whole_column(ids, "bytes"), NONE),
            )
        )

    def _add_syncs(self, rows: _Rows) -> None:
        ids = Arguments(rows.events).decoded(fields.SyncArgs)
        names = [args.cuda_sync_kind or event.name for event, args in zip(rows.events, ids, strict=True)]
        awaited = whole_column(ids, "wait_on_cuda_event_record_corr_id")
        syncs = SyncRecords.of(
            start=rows.start,
            end=rows.end,
            kind=[_SYNC_KINDS.get(name, NONE) for name in names],
            correlation=whole_column(ids, "correlation"),
            stream=self._queues_of(rows.lane, ids),
            awaited_stream=self._queues_of(rows.lane, ids, "wait_on_stream"),
            awaited_correlation=np.where(awaited == 2**32 - 1, NONE, awaited),
        )
        self.syncs.append(syncs.take(syncs.kind != NONE))

    def _add_memory_events(self, rows: _Rows) -> None:
        chosen = [row for row, event in enumerate(rows.events) if event.name == "[memory]"]
        args = Arguments([rows.events[row] for row in chosen]).decoded(fields.MemoryArgs)
        self.memory.append(
            MemoryEvents.of(
                time=rows.start[chosen],
                thread=rows.lane[chosen],
                on_gpu=np.isin(whole_column(args, "device_type"), _GPU_DEVICE_TYPES),
                bytes=whole_column(args, "bytes", absent=0),
                **{name: whole_column(args, name) for name in ("device", "address", "allocated", "reserved")},
            )
        )

    def _add_flows(self, rows: _Rows) -> None:
        flows = AutogradFlows.of(id=whole_column(rows.events, "id"), time=rows.start, thread=rows.lane)
        (self.flows if rows.role == Role.AUTOGRAD_FLOW else self.launch_flows).append(flows)

    def _add_thread_names(self, rows: _Rows) -> None:
        names = Arguments(rows.events).decoded(fields.NameArgs)
        for event, lane, args in zip(rows.events, rows.lane.tolist(), names, strict=True):
            if event.name == "thread_name" and args.name:
                self.thread_names[lane] = max(args.name, self.thread_names.get(lane, ""), key=_telling)


def _telling(thread_name: str) -> tuple[int, str]:
    """Of a thread's names the longer says more: "thread 7 (pt_autograd_0)" beats "thread 7 (python3)"."""
    return len(thread_name), thread_name


def _interned(pool: Interner[Any], values: Iterable[Any], count: int) -> Ints:
    return np.fromiter(map(pool.__getitem__, values), np.int32, count)


def _external_ids(ids: list[Any]) -> Ints:
    found = whole_column(ids, "external_id")
    return found if found.min() > NONE else np.where(found == NONE, whole_column(ids, "old_external_id"), found)


def _check_depth(events: list[Event]) -> None:
    """Only `args` nests, and only a long one can nest deeply."""
    shortest = 2 * (JSON_DEPTH.value - _DEPTH_OF_EVENTS - 1)
    if long := [event.args for event in events if len(event.args) > shortest]:
        check_nesting(b",".join(long), _DEPTH_OF_EVENTS + 1)
