"""A selection's rows as the JSON text of events, with times exact to the nanosecond."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracelens_mcp.engine.outputs.chrome_trace.selection import Selection
from tracelens_mcp.engine.outputs.chrome_trace.tracks import Tracks, plain
from tracelens_mcp.engine.readers.pytorch.collector import SYNC_KINDS
from tracelens_mcp.engine.trace.columns import NONE, Ints
from tracelens_mcp.engine.trace.tables import GpuKind, HostKind

_BATCH_ROWS = 50_000
_HOST_CATEGORIES: dict[int, str] = {
    HostKind.ANNOTATION: "user_annotation",
    HostKind.FRAME: "python_function",
    HostKind.MODULE: "python_function",
    HostKind.OP: "cpu_op",
    HostKind.API: "cuda_runtime",
}
_GPU_CATEGORIES: dict[int, str] = {GpuKind.KERNEL: "kernel", GpuKind.MEMCPY: "gpu_memcpy", GpuKind.MEMSET: "gpu_memset"}
_SYNC_NAMES: dict[int, object] = {kind: name for name, kind in SYNC_KINDS.items()}


class Events:
    """`shift_ns` moves the rank's times to the file's clock; `id_base` keeps its ids apart from other ranks'."""

    def __init__(self, selection: Selection, tracks: Tracks, shift_ns: int, id_base: int, stamp_rank: bool) -> None:
        trace = selection.trace
        self._selection, self._tracks, self._shift_ns, self._id_base = selection, tracks, shift_ns, id_base
        self._rank = f',"rank":{trace.metadata.rank}' if stamp_rank else ""
        self._name = functools.cache(lambda index: json.dumps(trace.names[index]))
        self._blob = functools.cache(lambda index: _members(trace.recording.blobs[index]) if index >= 0 else "")
        self._streams = [json.dumps(plain(label)) for label in trace.metadata.streams] + [str(NONE)]
        self._first_arrow = _largest_correlation(selection) + 1
        self.id_count = self._first_arrow + len(selection.backward_nodes)

    def __iter__(self) -> Iterator[str]:
        yield from map(json.dumps, self._tracks.labels)
        for part in (self._host, self._gpu, self._syncs, self._memory, self._launch_arrows, self._autograd_arrows):
            yield from part()

    def _host(self) -> Iterator[str]:
        host = self._selection.host
        columns = (host.kind, host.name, host.args, host.external_id, host.correlation, host.sequence)
        track = self._tracks.of_thread[host.thread]
        for *where, kind, name, blob, external_id, correlation, sequence in _rows(
            track, host.start, host.end, *columns
        ):
            title = f'"nn.Module: {self._name(name)[1:]}' if kind == HostKind.MODULE else self._name(name)
            args = self._ids(external_id, correlation) + _known("Sequence number", sequence) + self._blob(blob)
            yield self._span(_HOST_CATEGORIES[kind], title, args, *where)

    def _gpu(self) -> Iterator[str]:
        gpu = self._selection.gpu
        columns = (gpu.kind, gpu.name, gpu.args, gpu.external_id, gpu.correlation, gpu.device, gpu.stream, gpu.bytes)
        for *where, kind, name, blob, external_id, correlation, device, stream, size in _rows(
            self._tracks.of_event, gpu.start, gpu.end, *columns
        ):
            queue = f',"device":{device},"stream":{self._streams[stream]}'
            args = self._ids(external_id, correlation) + queue + _known("bytes", size) + self._blob(blob)
            yield self._span(_GPU_CATEGORIES[kind], self._name(name), args, *where)

    def _syncs(self) -> Iterator[str]:
        syncs = self._selection.syncs
        columns = (syncs.kind, syncs.correlation, np.maximum(syncs.device, 0), syncs.stream, syncs.awaited_stream)
        for *where, kind, correlation, device, stream, awaited, recorded_by in _rows(
            self._tracks.of_sync, syncs.start, syncs.end, *columns, syncs.awaited_correlation
        ):
            name = json.dumps(_SYNC_NAMES[kind])
            args = (
                f'{self._ids(NONE, correlation)},"cuda_sync_kind":{name},"device":{device},'
                f'"stream":{self._streams[stream]},"wait_on_stream":{self._streams[awaited]},'
                f'"wait_on_cuda_event_record_corr_id":{self._unique(recorded_by)}'
            )
            yield self._span("cuda_sync", name, args, *where)

    def _memory(self) -> Iterator[str]:
        memory = self._selection.memory
        columns = (memory.on_gpu, memory.device, memory.address, memory.bytes, memory.allocated, memory.reserved)
        for track, time, on_gpu, device, address, size, allocated, reserved in _rows(
            self._tracks.of_thread[memory.thread], memory.time, *columns
        ):
            totals = _known("Total Allocated", allocated) + _known("Total Reserved", reserved)
            yield (
                f'{{"ph":"i","cat":"cpu_instant_event","s":"t","name":"[memory]",{self._at(track, time)},"args":'
                f'{{"Device Type":{int(on_gpu)},"Device Id":{device},"Addr":{address},"Bytes":{size}{totals}'
                f"{self._rank}}}}}"
            )

    def _launch_arrows(self) -> Iterator[str]:
        """A viewer takes one head for each tail, so a graph launch points at its first kernel."""
        gpu = self._selection.gpu
        launched = np.flatnonzero((gpu.launch >= 0) & (gpu.correlation > 0))
        events = launched[np.unique(gpu.launch[launched], return_index=True)[1]]
        heads = self._tracks.of_event[events], gpu.start[events]
        return self._arrows("ac2g", gpu.correlation[events], self._starts(gpu.launch[events]), heads)

    def _autograd_arrows(self) -> Iterator[str]:
        nodes = self._selection.backward_nodes
        forward = self._selection.trace.host.forward[nodes]
        ids = self._first_arrow + np.arange(len(nodes))
        return self._arrows("fwdbwd", ids, self._starts(forward), self._starts(nodes))

    def _arrows(self, category: str, ids: Ints, tails: tuple[Ints, Ints], heads: tuple[Ints, Ints]) -> Iterator[str]:
        for number, tail_track, tail_time, head_track, head_time in _rows(ids, *tails, *heads):
            shared = f'"id":{self._unique(number)},"cat":"{category}","name":"{category}"'
            yield f'{{"ph":"s",{shared},{self._at(tail_track, tail_time)}}}'
            yield f'{{"ph":"f",{shared},{self._at(head_track, head_time)},"bp":"e"}}'

    def _starts(self, rows: Ints) -> tuple[Ints, Ints]:
        host = self._selection.trace.host
        return self._tracks.of_thread[host.thread[rows]], host.start[rows]

    def _span(self, category: str, name: str, args: str, track: int, start: int, end: int) -> str:
        return (
            f'{{"ph":"X","cat":"{category}","name":{name},{self._at(track, start)},'
            f'"dur":{_microseconds(end - start)},"args":{{{(args + self._rank)[1:]}}}}}'
        )

    def _at(self, track: int, time: int) -> str:
        return f'{self._tracks.places[track]},"ts":{_microseconds(time + self._shift_ns)}'

    def _ids(self, external_id: int, correlation: int) -> str:
        return _known("External id", external_id) + _known("correlation", self._unique(correlation))

    def _unique(self, number: int) -> int:
        return number + self._id_base if number > 0 else number


def _rows(*columns: NDArray[Any]) -> Iterator[tuple[int, ...]]:
    for first in range(0, len(columns[0]), _BATCH_ROWS):
        yield from zip(*(column[first : first + _BATCH_ROWS].tolist() for column in columns), strict=True)


def _microseconds(nanoseconds: int) -> str:
    digits = str(nanoseconds).zfill(4)
    return f"{digits[:-3]}.{digits[-3:]}"


def _known(key: str, value: int) -> str:
    return "" if value == NONE else f',"{key}":{value}'


def _members(blob: bytes) -> str:
    return "," + blob[1:-1].decode(errors="replace")


def _largest_correlation(selection: Selection) -> int:
    return max(int(table.correlation.max(initial=0)) for table in (selection.host, selection.gpu))
