"""What an event is, and where it ran. That is decided once per lane, not once per event."""

from enum import IntEnum, auto
from typing import Any, NamedTuple, cast

import numpy as np

from tracelens_mcp.engine.readers.pytorch.events import Event, Label, RankArgs, decode_args, whole_column
from tracelens_mcp.engine.trace.columns import Ints
from tracelens_mcp.engine.trace.tables import Interner


class Role(IntEnum):
    IGNORED = auto()
    FRAME = auto()
    ANNOTATION = auto()
    OP = auto()
    API = auto()
    KERNEL = auto()
    MEMCPY = auto()
    MEMSET = auto()
    SYNC = auto()
    INSTANT = auto()
    AUTOGRAD_FLOW = auto()
    LAUNCH_FLOW = auto()
    METADATA = auto()


GPU_ROLES = (Role.KERNEL, Role.MEMCPY, Role.MEMSET)

_SPANS = {
    "python_function": Role.FRAME,
    "user_annotation": Role.ANNOTATION,
    "cpu_op": Role.OP,
    "operator": Role.OP,
    "cuda_runtime": Role.API,
    "cuda_driver": Role.API,
    "runtime": Role.API,
    "kernel": Role.KERNEL,
    "gpu_memcpy": Role.MEMCPY,
    "memcpy": Role.MEMCPY,
    "gpu_memset": Role.MEMSET,
    "memset": Role.MEMSET,
    "cuda_sync": Role.SYNC,
}
_FLOWS = {
    "fwdbwd": Role.AUTOGRAD_FLOW,
    "forward_backward": Role.AUTOGRAD_FLOW,
    "ac2g": Role.LAUNCH_FLOW,
    "async_cpu_to_gpu": Role.LAUNCH_FLOW,
    "async": Role.LAUNCH_FLOW,
}
_NOT_WORK = ("Trace", "overhead", "gpu_user_annotation")
_OTHER_PHASES = {"i": Role.INSTANT, "I": Role.INSTANT, "M": Role.METADATA}


class Lane(NamedTuple):
    """Events of one phase and category on one thread or stream. Only a merged file gives a rank."""

    phase: str
    category: str | None
    pid: Label
    tid: Label
    rank: int | None = None

    @property
    def role(self) -> Role:
        category = (self.category or "").lower()
        if self.phase in ("X", "B"):
            # torch.autograd.profiler's exporter wrote no categories.
            return Role.OP if self.pid == "CPU functions" else _SPANS.get(category, Role.IGNORED)
        if self.phase in ("s", "f"):
            return _FLOWS.get(category, Role.IGNORED)
        return _OTHER_PHASES.get(self.phase, Role.IGNORED)

    @property
    def is_foreign(self) -> bool:
        """Whether it holds spans of a kind that torch.profiler does not write."""
        return self.phase in ("X", "B") and self.role == Role.IGNORED and self.category not in _NOT_WORK

    @property
    def place(self) -> tuple[str, str]:
        return label(self.pid), label(self.tid)


class Lanes:
    """Numbers the lanes as they turn up. `all`, `roles` and `marks` are indexed by those numbers."""

    def __init__(self) -> None:
        self.all: list[Lane] = []
        self.roles = np.empty(0, np.int8)
        self.marks = np.empty(0, np.bool_)
        """Whether a lane holds the begins or ends of spans."""
        self._numbers = Interner[tuple[Any, ...]]()
        self.has_ranks = False

    def of(self, events: list[Event]) -> Ints:
        numbers = self._numbers
        lane = None if self.has_ranks else self._without_ranks(events)
        if lane is None:
            ranked = zip(events, decode_args(events, RankArgs), strict=True)
            lane = whole_column([numbers[one.ph, one.cat, one.pid, one.tid, args.rank] for one, args in ranked])
        self._describe_new()
        return lane

    def numbered(self, lanes: list[Lane]) -> Ints:
        """The numbers here of lanes without ranks that were found elsewhere."""
        numbers = whole_column([self._numbers[lane[:-1]] for lane in lanes])
        self._describe_new()
        return numbers

    def _describe_new(self) -> None:
        if count := len(self._numbers) - len(self.all):
            newest = reversed(self._numbers)
            added = [Lane(*next(newest)) for _ in range(count)][::-1]
            self.all += added
            self.roles = np.append(self.roles, [new.role for new in added])
            self.marks = np.append(self.marks, [new.phase in ("B", "E") for new in added])

    def _without_ranks(self, events: list[Event]) -> Ints | None:
        """None if the events turn out to carry ranks."""
        numbers = self._numbers
        found: list[int] = []
        phase = category = pid = tid = number = cast(Any, None)
        for event in events:
            # Neighbours mostly share a lane, and comparing costs a third of hashing.
            if event.ph != phase or event.tid != tid or event.cat != category or event.pid != pid:
                phase, category, pid, tid = event.ph, event.cat, event.pid, event.tid
                number = numbers[phase, category, pid, tid]
            found.append(number)
        lane = whole_column(found)
        if len(numbers) > len(self.all):
            # A merger stamps every event with its rank, so the first of each lane gives it away.
            firsts = [events[row] for row in np.unique(lane, return_index=True)[1].tolist()]
            self.has_ranks = any(args.rank is not None for args in decode_args(firsts, RankArgs))
        return None if self.has_ranks else lane


class Queue(NamedTuple):
    """A lane of GPU events, with the device and stream that their arguments name."""

    lane: int
    device: Label
    stream: Label


def label(value: Label) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)
