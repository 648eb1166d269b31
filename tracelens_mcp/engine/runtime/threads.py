"""Puts a second core to work on an analysis. That pays because most of one is numpy, which lets other threads run."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tracelens_mcp.engine.runtime.host import usable_cores

FirstT = TypeVar("FirstT")
SecondT = TypeVar("SecondT")


def side_by_side(first: Callable[[], FirstT], second: Callable[[], SecondT]) -> tuple[FirstT, SecondT]:
    """Run two independent pieces of work at once, and give both results."""
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(contextvars.copy_context().run, second)  # the context lets a cancel reach it
        return first(), other.result()


def map_in_halves(function: Callable[[FirstT], SecondT], items: Sequence[FirstT]) -> list[SecondT]:
    """Apply a function to each item, with the later half of them on another thread."""
    if len(items) < 2:
        return list(map(function, items))
    earlier, later = items[: len(items) // 2], items[len(items) // 2 :]
    first, second = side_by_side(lambda: list(map(function, earlier)), lambda: list(map(function, later)))
    return first + second


@contextlib.contextmanager
def working_ahead(*steps: Callable[[], object]) -> Iterator[None]:
    """Run memoised steps on another thread during the block, whose end waits for one step at most.

    Nothing is handed over, not even an error. The caller finds a result done, or else works it out itself.
    """
    left = threading.Event()

    def run() -> None:
        for step in steps:
            if not left.is_set():
                step()

    with ThreadPoolExecutor(1) as thread:
        if usable_cores() > 1:
            thread.submit(contextvars.copy_context().run, run)
        try:
            yield
        finally:
            left.set()
