"""Microseconds as written, to exact nanoseconds."""

from decimal import Decimal
from operator import attrgetter

import msgspec
import numpy as np

from tracelens_mcp.engine.readers.jsonstream import Batch
from tracelens_mcp.engine.readers.jsonstream.batch import list_decoder
from tracelens_mcp.engine.readers.pytorch.events import Event
from tracelens_mcp.engine.trace.columns import Floats, Ints

NO_TIME = -(2**63)
"""A start or an end that is missing or unusable."""
LIMIT_NS = 4 * 10**18  # the year 2096; a start plus a duration still fits 64 bits

_EXACT_IN_A_DOUBLE_US = 2.0**43  # below this, a double is within half a nanosecond of the text


class _WholeStart(msgspec.Struct, gc=False):
    ts: int = 0


class _ExactStart(msgspec.Struct, gc=False):
    ts: Decimal | None = None


_whole_starts = msgspec.json.Decoder(list[_WholeStart])


def starts_and_ends(batch: Batch[Event]) -> tuple[Ints, Ints]:
    count = len(batch.items)
    start_us = np.fromiter(map(attrgetter("ts"), batch.items), np.float64, count)
    duration_us = np.fromiter(map(attrgetter("dur"), batch.items), np.float64, count)
    start, duration = _nanoseconds(start_us), _nanoseconds(duration_us)
    coarse = np.flatnonzero((np.abs(start_us) >= _EXACT_IN_A_DOUBLE_US) & (start != NO_TIME))
    if len(coarse) and not _all_whole(batch.text):
        exact = list_decoder(_ExactStart).decode(batch.text)
        start[coarse] = [round(exact[row].ts * 1000) for row in coarse.tolist()]
    return start, np.where((start != NO_TIME) & (duration_us >= 0) & (duration >= 0), start + duration, NO_TIME)


def _nanoseconds(microseconds: Floats) -> Ints:
    usable = np.abs(microseconds) < LIMIT_NS / 1000
    fraction, whole = np.modf(np.where(usable, microseconds, 0))
    return np.where(usable, whole.astype(np.int64) * 1000 + np.rint(fraction * 1000).astype(np.int64), NO_TIME)


def _all_whole(text: bytes) -> bool:
    try:
        _whole_starts.decode(text)
    except msgspec.DecodeError:
        return False
    return True
