"""A run on one GPU, in no particular format. Times are nanoseconds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

SECRET = "synthetic-secret"
"""Written wherever a profiler stores the environment or the command line."""
T0 = 5_000_000_000


class Kernel(NamedTuple):
    name: str
    start: int
    end: int
    correlation: int
    grid: tuple[int, int, int] = (8, 1, 1)  # in blocks
    block: tuple[int, int, int] = (64, 1, 1)
    stream: int = 3


class Copy(NamedTuple):
    to_device: bool
    start: int
    end: int
    correlation: int
    bytes: int


class Call(NamedTuple):
    """An API call, or a marker's range."""

    name: str
    start: int
    end: int
    correlation: int
    tid: int = 7


@dataclass
class Run:
    kernels: Sequence[Kernel] = ()
    copies: Sequence[Copy] = ()
    calls: Sequence[Call] = ()
    markers: Sequence[Call] = ()
    pid: int = 7


def long_run(kernels: int, *, launches: bool = False) -> Run:
    """Kernels of 5 µs, 10 µs apart, with 200 names of a length usual for templates and 50 grid sizes each."""
    names = [f"void library::kernel_{index}<{', '.join(['float'] * 30)}>(float*)" for index in range(200)]
    grids = [(blocks, 1, 1) for blocks in range(1, 51)]
    starts = range(T0, T0 + kernels * 10_000, 10_000)
    return Run(
        [Kernel(names[i % 200], t + 3000, t + 8000, i + 1, grids[i // 200 % 50]) for i, t in enumerate(starts)],
        calls=[Call("hipLaunchKernel", t, t + 2000, i + 1) for i, t in enumerate(starts)] if launches else (),
    )
