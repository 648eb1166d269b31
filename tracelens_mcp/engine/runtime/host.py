"""What the machine and the interpreter give this process: cores, memory, and the garbage collector's setting."""

import contextlib
import gc
import os
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # as in glibc's malloc.h
_LARGE_ARRAY_BYTES = 2**21  # on a 4 GB trace, twice this holds 40 MB more, and half of it saves nothing


def usable_cores() -> int:
    """Count the cores that this process may run on, which a container or a job scheduler may have narrowed."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def release_freed_memory() -> None:
    """Have glibc give back the freed memory between blocks that are still in use, which it otherwise keeps."""
    _call_glibc("malloc_trim", 0)


def hold_little_freed_memory() -> None:
    """Have all threads share one of glibc's heaps, so that each reuses what the others free, and keep large arrays out.

    Call it only in a process that is ours alone.
    """
    _call_glibc("mallopt", _M_ARENA_MAX, 1)
    _call_glibc("mallopt", _M_MMAP_THRESHOLD, _LARGE_ARRAY_BYTES)
    _call_glibc("mallopt", _M_TRIM_THRESHOLD, 4 * _LARGE_ARRAY_BYTES)  # or small ones are faulted in again and again


def _call_glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux":
        import ctypes

        with contextlib.suppress(AttributeError):  # another C library need not have it
            getattr(ctypes.CDLL(None), function)(*arguments)


def collect_rarely() -> None:
    """Make the garbage collector run seldom. Call it only in a process that is ours alone.

    At its default, the collector takes a fifth of the time of importing, and finds next to nothing.
    """
    gc.set_threshold(50_000, 5, 5)


def collect_hardly_ever() -> None:
    """Make the garbage collector run only once a million objects have piled up, for a command that will soon end."""
    gc.set_threshold(1_000_000, 5, 5)
