"""The tables that every reader fills. Format quirks end at the reader.

Times are int64 nanoseconds after `Metadata.base_ns`. Rows may come in any order. Columns under
"set by linking" are left out by readers.

`args` indexes `Recording.blobs`: JSON objects in torch.profiler's vocabulary, whatever the format.
Ops have "Input Dims", "Input type", "Input Strides" and "Concrete Inputs"; kernels have "grid" (in
blocks) and "block"; collectives have "Collective name", "In msg nelems" and so on. A blob holds only
keys that its reader knows, and no per-event id, so that equal calls share one.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Generic, TypeVar, get_args

import numpy as np
import orjson

from tracelens_mcp.engine.catalogue.formats import Capabilities, capabilities_of
from tracelens_mcp.engine.results.terms import StepSource
from tracelens_mcp.engine.runtime.errors import Notice
from tracelens_mcp.engine.trace.arrays import named
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, Table, column, lookup

T = TypeVar("T")

PEER_COPY_KEYS = ("fromDevice", "toDevice")  # in the blob of a copy between GPUs
STEP_SOURCES: tuple[StepSource, ...] = get_args(StepSource)


class HostKind(IntEnum):
    """What a host span is. Of spans with equal times, the lower kind is the outer one."""

    ANNOTATION = 0  # record_function, NVTX and ROCTx ranges
    FRAME = 1  # a Python frame, named "file.py(line): function"
    MODULE = 2  # a module or name scope, named without a prefix: "BertLayer_3"
    OP = 3
    API = 4  # a CUDA, HIP or HSA call


class GpuKind(IntEnum):
    """What a GPU event is."""

    KERNEL = 0
    MEMCPY = 1
    MEMSET = 2


class CopyDirection(IntEnum):
    """Where a copy goes from and to."""

    UNKNOWN = 0
    HOST_TO_DEVICE = 1
    DEVICE_TO_HOST = 2
    DEVICE_TO_DEVICE = 3
    PEER_TO_PEER = 4
    HOST_TO_HOST = 5


class SyncKind(IntEnum):
    """What a synchronising call waits for."""

    STREAM = 0
    CONTEXT = 1
    EVENT = 2
    STREAM_WAIT_EVENT = 3


@dataclass(frozen=True, eq=False)
class HostSpans(Table):
    """What host threads did. Linking sorts them by thread, then start, outer spans first."""

    start: Ints = column(np.int64)
    end: Ints = column(np.int64)
    thread: Ints = column(np.int32)  # index into Metadata.threads
    kind: Ints = column(np.int8)
    name: Ints = column(np.int32)  # index into Recording.names
    args: Ints = column(np.int32)
    correlation: Ints = column(np.int64, narrow=np.int32)  # of an API call; unique within a recording
    external_id: Ints = column(np.int64, narrow=np.int32)
    sequence: Ints = column(np.int64, narrow=np.int32)  # autograd's sequence number
    process_wide: Mask = column(np.bool_, absent=False)  # an annotation that covers every thread, as nvtxRangeStart's
    # Set by linking:
    parent: Ints = column(np.int32)  # the innermost span that encloses this one
    forward: Ints = column(np.int32)  # of an op in a backward pass: the forward op that it differentiates
    captured: Mask = column(np.bool_, absent=False)  # from a graph capture or a stack step: it ends before time 0
    stack: Ints = column(np.int32)  # the innermost frame or module around the same call in a stack step


@dataclass(frozen=True, eq=False)
class GpuEvents(Table):
    """Work on GPUs, with usable times. Linking sorts it by start."""

    start: Ints = column(np.int64)
    end: Ints = column(np.int64)
    device: Ints = column(np.int32)  # a Device.id
    stream: Ints = column(np.int32)  # index into Metadata.streams
    kind: Ints = column(np.int8)
    name: Ints = column(np.int32)
    args: Ints = column(np.int32)
    correlation: Ints = column(np.int64)  # of its launch; 0 where the tracer lost it, NONE where it has none
    external_id: Ints = column(np.int64)  # without a correlation: shared with its launch, else with its op
    bytes: Ints = column(np.int64)  # of a copy or memset
    direction: Ints = column(np.int8, absent=CopyDirection.UNKNOWN)
    # Set by linking. The first five are rows of HostSpans.
    launch: Ints = column(np.int32)
    op: Ints = column(np.int32)  # the innermost op around the launch
    module: Ints = column(np.int32)  # the innermost module; for backward work, that of its forward op
    source: Ints = column(np.int32)  # the innermost frame outside the framework; likewise
    annotation: Ints = column(np.int32)  # the innermost annotation
    call: Ints = column(np.int32)  # shared by the events of one execution of an op; with no op, of a launch
    step: Ints = column(np.int32)  # row of Steps
    early: Mask = column(np.bool_, absent=False)  # queued before recording began; analyses leave it out
    in_graph: Mask = column(np.bool_, absent=False)
    joined: Mask = column(np.bool_, absent=False)  # paired with a launch in a graph capture, whose op and places it has
    backward: Mask = column(np.bool_, absent=False)
    communication: Mask = column(np.bool_, absent=False)


@dataclass(frozen=True, eq=False)
class MemoryEvents(Table):
    """Allocations and frees. Linking sorts them by time."""

    time: Ints = column(np.int64)
    thread: Ints = column(np.int32)
    on_gpu: Mask = column(np.bool_, absent=False)
    device: Ints = column(np.int32)  # the allocator's ordinal, which on ROCm is not the kernels' device id
    address: Ints = column(np.int64)
    bytes: Ints = column(np.int64, absent=0)  # negative for a free
    allocated: Ints = column(np.int64)
    reserved: Ints = column(np.int64)
    failed_bytes: Ints = column(np.int64, absent=0)  # of a request that ran out of memory; its `bytes` is 0


@dataclass(frozen=True, eq=False)
class SyncRecords(Table):
    """What a synchronising API call waited for, where the profiler recorded it."""

    start: Ints = column(np.int64)
    end: Ints = column(np.int64)
    kind: Ints = column(np.int8)
    correlation: Ints = column(np.int64)
    device: Ints = column(np.int32)
    stream: Ints = column(np.int32)
    awaited_stream: Ints = column(np.int32)
    awaited_correlation: Ints = column(np.int64)  # of the call that recorded the event


@dataclass(frozen=True, eq=False)
class AutogradFlows(Table):
    """The two ends of each arrow from a forward op's start to its backward node's start."""

    id: Ints = column(np.int64)
    time: Ints = column(np.int64)
    thread: Ints = column(np.int32)
    is_backward: Mask = column(np.bool_, absent=False)


@dataclass(frozen=True, eq=False)
class Steps(Table):
    """Training or serving steps in time order, found by linking."""

    number: Ints = column(np.int64)  # as users name it: ProfilerStep's N, else counted from 0
    start: Ints = column(np.int64)  # on the host: a step owns the GPU events that are launched between these times
    end: Ints = column(np.int64)
    span: Ints = column(np.int32)  # its annotation's row of HostSpans; NONE for a step that was inferred
    found_by: Ints = column(np.int8)  # index into STEP_SOURCES, the same for all steps
    graph_tokens: Ints = column(np.int64)  # that its graphs were captured for, where a capture says

    @property
    def source(self) -> StepSource:
        """How the steps were found. Where none was, the table is empty and the whole trace stands for one step."""
        return STEP_SOURCES[self.found_by.item(0)] if len(self) else "whole_trace"

    @property
    def marks(self) -> Ints:
        """The host rows that mark steps. Inferred steps have none."""
        return np.compress(self.span >= 0, self.span)

    def at(self, time: Ints) -> Ints:
        """Find the step that the host was in at each time, on whichever thread, or NONE."""
        latest = np.searchsorted(self.start, time, side="right") - 1
        return np.where(time <= lookup(self.end, latest), latest, NONE)


@dataclass(frozen=True)
class Device:
    """A GPU, under the id that its events carry. What the trace does not say is None."""

    id: int
    name: str | None = None
    compute_units: int | None = None
    memory_bytes: int | None = None
    compute_capability: str | None = None  # "9.4"
    warp_size: int | None = None
    clock_mhz: int | None = None
    gfx: str | None = None  # "gfx942"


@dataclass(frozen=True)
class Thread:
    """A host thread, with the ids that the trace gives it."""

    pid: str
    tid: str
    name: str | None = None


@dataclass(frozen=True)
class ProcessGroup:
    """A torch.distributed process group that this rank belongs to."""

    name: str
    description: str | None = None
    size: int | None = None
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Metadata:
    """The known facts about a recording. Nothing else from a file's header is kept: it may hold secrets."""

    format: str
    base_ns: int = 0  # add to a time to get the profiler's own clock, the epoch's where it is known
    rank: int | None = None
    world_size: int | None = None
    backend: str | None = None
    process_groups: tuple[ProcessGroup, ...] = ()
    visible_gpus: int | None = None
    devices: tuple[Device, ...] = ()
    threads: tuple[Thread, ...] = ()
    streams: tuple[str, ...] = ()  # labels, as written
    stopwatch_step_us: tuple[float, ...] = ()  # times of steps that ran without the profiler, where the user gave them
    notices: tuple[Notice, ...] = ()
    is_tensorflow: bool = False  # its profiles have the format of JAX's

    @property
    def capabilities(self) -> Capabilities:
        """What the recording's format can record."""
        return capabilities_of(self.format, self.is_tensorflow)


@dataclass(frozen=True, eq=False)
class Recording:
    """One rank's events."""

    metadata: Metadata
    names: list[str]
    blobs: Sequence[bytes]
    host: HostSpans = field(default_factory=HostSpans.of)
    gpu: GpuEvents = field(default_factory=GpuEvents.of)
    memory: MemoryEvents = field(default_factory=MemoryEvents.of)
    syncs: SyncRecords = field(default_factory=SyncRecords.of)
    flows: AutogradFlows = field(default_factory=AutogradFlows.of)
    steps: Steps = field(default_factory=Steps.of)

    def has_key(self, args: Ints, key: str) -> Mask:
        """Mark the `args` whose blob has this key. It searches the text, as parsing would take ten times as long."""
        quoted = re.compile(re.escape(orjson.dumps(key) + b":"))
        found: Mask = args != NONE
        found[found] = named(self.blobs, args[found], quoted.search)
        return found


class Interner(defaultdict[T, int], Generic[T]):
    """Numbers values in the order first seen; `list(interner)` is the pool. Neither a hit nor a miss runs Python."""

    def __init__(self, numbered: Iterable[tuple[T, int]] = ()) -> None:
        super().__init__(None, numbered)
        self.default_factory = itertools.count(len(self)).__next__


class PackedBlobs(Sequence[bytes]):
    """A pool of blobs laid end to end, which takes about half the memory of a list."""

    def __init__(self, text: bytes, lengths: Ints) -> None:
        self._text, self._bounds = text, np.append(0, np.cumsum(lengths))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> bytes:  # type: ignore[override]  # nothing slices a pool
        return self._text[self._bounds.item(index) : self._bounds.item(index + 1)]

    @property
    def nbytes(self) -> int:
        """The memory that the pool takes."""
        return len(self._text) + self._bounds.nbytes


def interned(values: list[T]) -> tuple[Ints, list[T]]:
    """Number values in the order first seen, and give their pool. Where none repeats, that takes no dictionary."""
    hashes = np.sort(np.fromiter(map(hash, values), np.int64, len(values)))
    if (hashes[1:] != hashes[:-1]).all():
        return np.arange(len(values)), values
    pool = Interner[T]()
    return np.fromiter(map(pool.__getitem__, values), np.int64, len(values)), list(pool)
