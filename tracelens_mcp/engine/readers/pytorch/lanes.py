"""What an event is, and where it ran. That is decided once per lane, not once per event."""

from enum import IntEnum, auto
from typing import NamedTuple

from tracelens_mcp.engine.readers.pytorch.events import Label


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
    def place(self) -> tuple[str, str]:
        return label(self.pid), label(self.tid)


class Queue(NamedTuple):
    """A lane of GPU events, with the device and stream that their arguments name."""

    lane: int
    device: Label
    stream: Label


def label(value: Label) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)
