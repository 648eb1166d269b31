"""Lanes and queues, to the ranks, threads, devices and streams that they stand for."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from tracelens_mcp.engine.readers.pytorch.lanes import GPU_ROLES, Lane, Queue, Role, label
from tracelens_mcp.engine.trace.columns import NONE, Ints
from tracelens_mcp.engine.trace.tables import Interner, Thread

_NO_STREAM = ("", "-1", str(2**32 - 1), str(2**64 - 1))
_DEVICE_NUMBER = re.compile(r"(?<!\d)\d{1,9}\Z", re.ASCII)


def ranks_of_lanes(lanes: Sequence[Lane], used: Iterable[int]) -> list[int | None]:
    """Each lane's rank in a merged file; all None in any other, where "rank" may be some op's own argument."""
    active = [lanes[index] for index in used]
    deciding = [lane for lane in active if lane.role in GPU_ROLES]
    if deciding:
        merged = any(lane.rank is not None for lane in deciding)
    else:
        merged = all(lane.rank is not None for lane in active if lane.role != Role.FRAME)
    if not merged:
        return [None] * len(lanes)
    # Events with no arguments, such as flows, go with their process.
    by_process: dict[str, int | None] = {}
    for lane in lanes:
        if lane.rank is not None and by_process.setdefault(label(lane.pid), lane.rank) != lane.rank:
            by_process[label(lane.pid)] = None  # several ranks had this process id
    return [by_process.get(label(lane.pid)) if lane.rank is None else lane.rank for lane in lanes]


def number_threads(
    lanes: Sequence[Lane], used: Iterable[int], names: dict[int, str]
) -> tuple[Ints, tuple[Thread, ...]]:
    """Each lane's thread. Threads of the used lanes come first, in an order that the file's does not affect."""
    places = sorted({lanes[index].place for index in used}, key=lambda place: tuple(map(_natural, place)))
    numbers = Interner[tuple[str, str]]((place, index) for index, place in enumerate(places))
    named = {lanes[index].place: name for index, name in names.items()}
    threads = tuple(Thread(*place, named.get(place)) for place in places)
    return np.array([numbers[lane.place] for lane in lanes], np.int32), threads


def number_streams(
    lanes: Sequence[Lane], queues: Sequence[Queue], used: Iterable[int]
) -> tuple[Ints, Ints, tuple[str, ...]]:
    """Each used queue's device and stream, and the streams' labels. Two devices never share a stream."""
    found = {index: _device_and_stream(lanes[queues[index].lane], queues[index]) for index in used}
    streams = sorted(
        {(device, text) for device, text in found.values() if text is not None},
        key=lambda stream: (stream[0], _natural(stream[1])),
    )
    numbers: dict[tuple[int, str | None], int] = {stream: index for index, stream in enumerate(streams)}
    device, stream = np.full((2, len(queues)), NONE, np.int32)
    for index, place in found.items():
        device[index], stream[index] = place[0], numbers.get(place, NONE)
    return device, stream, tuple(text for _, text in streams)


def _device_and_stream(lane: Lane, queue: Queue) -> tuple[int, str | None]:
    """From the arguments, else from where the event is drawn."""
    number = _DEVICE_NUMBER.search(label(lane.pid if queue.device is None else queue.device))
    device = int(number[0]) if number else 0
    stream = label(queue.stream)
    if lane.role == Role.SYNC:
        return device, None if stream in _NO_STREAM else stream
    return device, stream or label(lane.tid).removeprefix("stream ")


def _natural(text: str) -> tuple[int, str]:
    return len(text), text
