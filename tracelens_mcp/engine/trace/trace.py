"""One rank's linked tables, with the look-ups that analyses share."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from tracelens_mcp.engine.catalogue.api import WORK_ITEM_LAUNCHES
from tracelens_mcp.engine.catalogue.spans import is_compiled_call
from tracelens_mcp.engine.catalogue.steps import ServingStep
from tracelens_mcp.engine.runtime.errors import Notice
from tracelens_mcp.engine.trace.arrays import distinct
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.nesting import SpanLayer
from tracelens_mcp.engine.trace.step_finding.batches import serving_batches
from tracelens_mcp.engine.trace.tables import Device, GpuKind, HostKind, PackedBlobs, Recording

_BYTES_PER_OBJECT = 60  # roughly a str's or bytes' header and its slot in a list
# Checked against vLLM 0.36, config/profiler.py, and SGLang 1.0.1, srt/observability/profile_utils.py.
_RECORD_SERVER = (
    "SGLang: --enable-profile-cuda-graph with SGLANG_GRAPH_BATCH_CAPTURE=1; vLLM: --profiler-config."
    "capture_torch_profiler True on model runner V1, which 0.36 lacks, so there record once with --enforce-eager"
)
_RECORD_SCRIPT = "torch.profiler around torch.cuda.graph, with record_shapes=True and with_stack=True"
_RECORD_COMPILED = (
    "record once with torch.compile's graphs off: drop mode='reduce-overhead', or use 'max-autotune-no-cudagraphs'"
)


@dataclass(frozen=True)
class LaunchShape:
    """The grid and block of a kernel launch, each None where it was not recorded."""

    grid: list[int] | None
    """In blocks."""
    block: list[int] | None


class Trace:
    """A linked recording, with look-ups by row and a memo for what analyses compute from it."""

    def __init__(self, recording: Recording, id_prefix: str = "") -> None:
        """Wrap a linked recording. `id_prefix` ("r3") tells its event ids from those of its job's other ranks."""
        self.recording = recording
        self.metadata = recording.metadata
        self.names = recording.names
        self.host = recording.host
        self.gpu = recording.gpu
        self.steps = recording.steps
        self.id_prefix = id_prefix
        self.memo: dict[Hashable, Any] = {}

    def host_id(self, row: int) -> str:
        """Give the id by which users name a host span."""
        return f"{self.id_prefix}h{row}"

    def gpu_id(self, row: int) -> str:
        """Give the id by which users name a GPU event."""
        return f"{self.id_prefix}g{row}"

    def host_name(self, row: int) -> str:
        """Give a host span's name."""
        return self.names[self.host.name.item(row)]

    def gpu_name(self, row: int) -> str:
        """Give a GPU event's name."""
        return self.names[int(self.gpu.name[row])]

    def names_of(self, kind: HostKind) -> list[str]:
        """List the distinct names of the spans of one kind."""
        return [self.names[name] for name in distinct(self.host.name[self.host.kind == kind]).tolist()]

    @memoised
    def _is_span_name(self, *, with_modules: bool) -> Mask:
        is_used = np.zeros(len(self.names), np.bool_)
        is_used[self.host.name if with_modules else self.host.name[self.host.kind != HostKind.MODULE]] = True
        return is_used

    def span_names(self) -> Iterator[str]:
        """Yield the distinct names of all spans."""
        return itertools.compress(self.names, self._is_span_name(with_modules=True).tobytes())

    @memoised
    def rows_named(self, test: Callable[[str], object]) -> Ints:
        """Find the host rows whose name passes the test. The names of modules, which users choose, are not tried.

        The answer is kept under the test, so pass a module's function or a pattern's method, and never a lambda.
        """
        tested, passes = self._is_span_name(with_modules=False), np.zeros(len(self.names), np.bool_)
        passes[tested] = np.fromiter(map(bool, map(test, itertools.compress(self.names, tested.tobytes()))), np.bool_)
        return np.flatnonzero(passes[self.host.name]) if passes.any() else np.zeros(0, np.int64)

    def spans_named(self, test: Callable[[str], object]) -> Mask:
        """Mark the rows that `rows_named` finds."""
        marked = np.zeros(len(self.host), np.bool_)
        marked[self.rows_named(test)] = True
        return marked

    def thread_label(self, thread: int) -> str:
        """Give a thread's name, or else its id."""
        found = self.metadata.threads[thread]
        return (found.name or found.tid).removeprefix("thread ")

    def host_args(self, row: int) -> Mapping[str, Any]:
        """Parse a host span's arguments."""
        return self.blob(self.host.args.item(row))

    def gpu_args(self, row: int) -> Mapping[str, Any]:
        """Parse a GPU event's arguments."""
        return self.blob(int(self.gpu.args[row]))

    def blob(self, index: int) -> Mapping[str, Any]:
        """Parse one blob of arguments. Values come from the trace unchecked, so any may have any JSON type."""
        try:
            parsed: Mapping[str, Any] = orjson.loads(self.recording.blobs[index]) if index >= 0 else {}
        except orjson.JSONDecodeError:  # valid JSON that orjson refuses: a lone surrogate, a number past 1e308
            return {}
        return parsed

    def has_argument(self, rows: Ints, key: str) -> Mask:
        """Mark the host rows whose blob has this key."""
        return self.recording.has_key(lookup(self.host.args, rows), key)

    @memoised
    def layer(self, *kinds: HostKind) -> SpanLayer:
        """Index the spans of these kinds, for finding the innermost around a row or an interval."""
        return SpanLayer(self.host, np.any([self.host.kind == kind for kind in kinds], axis=0))

    @memoised
    def has(self, kind: HostKind) -> bool:
        """Tell whether any span of this kind was recorded."""
        return bool((self.host.kind == kind).any())

    @memoised
    def ran_with_stacks(self) -> bool:
        """Tell whether Python frames were recorded in this run itself, rather than lent by another trace."""
        return bool(((self.host.kind == HostKind.FRAME) & ~self.host.captured).any())

    def in_stack(self, rows: Ints) -> Ints:
        """Find the rows around which to look for the frames and modules of these host rows."""
        lent = lookup(self.host.stack, rows)
        return np.where(lent >= 0, lent, rows)

    def ancestors(self, row: int) -> list[int]:
        """List the spans around a host row, outermost first."""
        rows = []
        while (row := int(self.host.parent[row])) != NONE:
            rows.append(row)
        return rows[::-1]

    def descendants(self, row: int) -> Ints:
        """Find the spans inside a host row, at any depth."""
        host = self.host
        thread_end = int(np.searchsorted(host.thread, host.thread[row], side="right"))
        stop = row + int(np.searchsorted(host.start[row:thread_end], host.end[row], side="right"))
        inside = np.arange(row + 1, stop)
        enclosed: Ints = inside[host.end[inside] <= host.end[row]]
        return enclosed

    @memoised
    def busy_by_device(self) -> dict[int, int]:
        """Measure the busy nanoseconds of each device that has work, leaving out early events."""
        counted = ~self.gpu.early
        on_device = {
            int(device): counted & (self.gpu.device == device) for device in np.unique(self.gpu.device[counted])
        }
        return {
            device: Intervals.union(self.gpu.start[rows], self.gpu.end[rows]).total
            for device, rows in on_device.items()
        }

    def busiest_device(self) -> int | None:
        """Give the id of the device that is busy longest, or None without GPU work."""
        busy = self.busy_by_device()
        return max(busy, key=busy.__getitem__, default=None)

    def device(self, device_id: int) -> Device:
        """Describe a device. One that the trace does not list has only its id."""
        return next((device for device in self.metadata.devices if device.id == device_id), Device(device_id))

    @memoised
    def serving_steps(self) -> list[ServingStep | None]:
        """Describe the batch that a server ran in each step. A step of any other job gives None."""
        return serving_batches(self.recording, self.host_args)

    def launch_shape(self, row: int) -> LaunchShape:
        """Find a kernel's grid and block, in its own record or else in its launch's."""
        launch, args = int(self.gpu.launch[row]), self.gpu_args(row)
        if "grid" not in args and launch >= 0 and not self.gpu.in_graph[row]:
            args = self.host_args(launch)
        return self._shape(args, launch)

    def shape_in_launch(self, launch: int) -> LaunchShape:
        """Read the grid and block that a launch call recorded."""
        return self._shape(self.host_args(launch), launch)

    def _shape(self, args: Mapping[str, Any], launch: int) -> LaunchShape:
        grid, block = _dimensions(args.get("grid")), _dimensions(args.get("block"))
        in_work_items = (
            self.metadata.capabilities.has_raw_launch_grids
            and launch >= 0
            and self.host_name(launch) in WORK_ITEM_LAUNCHES
        )
        if grid and in_work_items:
            grid = [math.ceil(items / size) for items, size in zip(grid, block, strict=False)] if block else None
        return LaunchShape(grid, block)

    @memoised
    def notices(self) -> list[Notice]:
        """List what weakens any answer about this trace."""
        unattributed = self.gpu.in_graph & (self.gpu.kind == GpuKind.KERNEL) & ~self.gpu.joined
        tried = any(notice.code.startswith("capture_") for notice in self.metadata.notices)
        if not unattributed.any() or tried or not self.metadata.capabilities.records_graph_captures:
            return list(self.metadata.notices)
        durations = np.where(self.gpu.early, 0, self.gpu.end - self.gpu.start)
        time_pct = 100 * durations[unattributed].sum() / max(durations.sum(), 1)
        message = (
            f"{int(unattributed.sum()):,} kernels ({time_pct:.1f}% of GPU time) "
            "were replayed from a graph, so they have no ops, shapes, source lines or rooflines. To get those, "
            f"{self.how_to_see_into_graph(int(unattributed.argmax()))}."
        )
        return [*self.metadata.notices, Notice("graph_without_capture", message)]

    def how_to_see_into_graph(self, row: int) -> str:
        """Say what to record to learn the op of this replayed GPU event."""
        is_server, launch = any(self.serving_steps()), int(self.gpu.launch[row])
        around = [] if is_server or launch == NONE else self.ancestors(launch)
        if any(is_compiled_call(self.host_name(span)) for span in around):
            return _RECORD_COMPILED
        return f"record the graph capture ({_RECORD_SERVER if is_server else _RECORD_SCRIPT}) and pass it as `capture`"

    @property
    def nbytes(self) -> int:
        """Roughly the memory that the tables, names and blobs take."""
        recording = self.recording
        tables = (recording.host, recording.gpu, recording.memory, recording.syncs)
        return sum(table.nbytes for table in tables) + _pool_bytes(recording.names) + _pool_bytes(recording.blobs)


def _pool_bytes(pool: Sequence[Sized]) -> int:
    return pool.nbytes if isinstance(pool, PackedBlobs) else sum(map(len, pool)) + _BYTES_PER_OBJECT * len(pool)


def _dimensions(value: object) -> list[int] | None:
    """Read a grid or a block from a blob. Anything but a list of positive integers gives None."""
    if isinstance(value, list) and value and all(type(size) is int and size > 0 for size in value):
        return list(value)
    return None
