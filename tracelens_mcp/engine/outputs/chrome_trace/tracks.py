"""Where a viewer draws each event: a process per host process and GPU, a thread per host thread and stream."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracelens_mcp.engine.outputs.chrome_trace.selection import Selection
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints

_PLAIN_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")
_SPARE_NUMBERS = 10**9  # above every plain number, and within the 31 bits that viewers take
_WAITS = -1  # the level of a stream on which its sync records are drawn


def plain(label: str) -> int | str:
    return int(label) if _PLAIN_NUMBER.fullmatch(label) else label


@dataclass
class Numbers:
    """Gives each key the number that it had in its recording, if that is still free."""

    taken: set[int] = field(default_factory=set)
    given: dict[Hashable, int] = field(default_factory=dict)

    def of(self, key: Hashable, label: str) -> int:
        if key not in self.given:
            own = plain(label)
            free = isinstance(own, int) and own not in self.taken
            self.given[key] = int(own) if free else _SPARE_NUMBERS + len(self.given)
            self.taken.add(self.given[key])
        return self.given[key]


class Tracks:
    """One rank's tracks. `places[track]` is the JSON of its pid and tid; `labels` are the events that name them."""

    def __init__(self, selection: Selection, pids: Numbers) -> None:
        self.places: list[str] = []
        self.labels: list[dict[str, Any]] = []
        self._trace = selection.trace
        self._pids = pids
        self._tids: dict[int, Numbers] = {}
        self.of_thread = np.full(len(self._trace.metadata.threads), NONE)
        for thread in np.union1d(selection.host.thread, selection.memory.thread).tolist():
            self.of_thread[thread] = self._thread(thread)
        gpu, syncs = selection.gpu, selection.syncs
        self.of_event = self._streams(gpu.device, gpu.stream, _levels(gpu.device, gpu.stream, gpu.start, gpu.end))
        self.of_sync = self._streams(np.maximum(syncs.device, 0), syncs.stream, np.full(len(syncs), _WAITS))

    def _thread(self, index: int) -> int:
        thread = self._trace.metadata.threads[index]
        pid = self._process("host", thread.pid, f"host process {thread.pid}")
        return self._track(pid, index, thread.tid, thread.name)

    def _streams(self, device: Ints, stream: Ints, level: Ints) -> Ints:
        groups = Groups.by(device, level == _WAITS, level, stream)
        tracks = [self._stream(int(device[row]), int(stream[row]), int(level[row])) for row in groups.first]
        return np.array(tracks, np.int64)[groups.of_row]

    def _stream(self, device: int, stream: int, level: int) -> int:
        model = self._trace.device(device).name
        pid = self._process("gpu", str(device), f"GPU {device}" + (f" ({model})" if model else ""))
        label = self._trace.metadata.streams[stream] if stream >= 0 else "all"
        suffix = {0: "", _WAITS: " waits"}.get(level, f" overlap {level}")
        return self._track(pid, (stream, level), label + suffix, f"stream {label}{suffix}")

    def _process(self, kind: str, label: str, name: str) -> int:
        rank = self._trace.metadata.rank
        pid = self._pids.of((rank, kind, label), label)
        if pid not in self._tids:
            self._tids[pid] = Numbers(taken={0})  # viewers take thread 0 for the kernel's idle task
            self._label("process_name", pid, 0, name=name if rank is None else f"rank {rank} {name}")
            self._label("process_sort_index", pid, 0, sort_index=len(self._pids.given))
        return pid

    def _track(self, pid: int, key: Hashable, label: str, name: str | None) -> int:
        tid = self._tids[pid].of(key, label)
        if name:
            self._label("thread_name", pid, tid, name=name)
        self.places.append(f'"pid":{pid},"tid":{tid}')
        return len(self.places) - 1

    def _label(self, what: str, pid: int, tid: int, **args: object) -> None:
        self.labels.append({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": args})


def _levels(device: Ints, stream: Ints, start: Ints, end: Ints) -> Ints:
    """Perfetto drops an event that partly overlaps another on its track, so such events go on a further level."""
    levels = np.zeros(len(start), np.int64)
    for rows in Groups.by(device, stream).members():
        if not (start[rows[1:]] < end[rows[:-1]]).any():
            continue
        busy_until: list[int] = []
        for row, begins, ends in zip(rows.tolist(), start[rows].tolist(), end[rows].tolist(), strict=True):
            levels[row] = level = next((at for at, until in enumerate(busy_until) if until <= begins), len(busy_until))
            busy_until[level : level + 1] = [ends]
    return levels
