"""Microseconds as written, to exact nanoseconds."""

from decimal import Decimal

import msgspec
import numpy as np

from tracelens_mcp.engine.readers.jsonstream import Batch, decode_list
from tracelens_mcp.engine.readers.pytorch.events import Event, float_column
from tracelens_mcp.engine.trace.columns import Floats, Ints

NO_TIME = -(2**63)
"""A start or an end that is missing or unusable."""
LIMIT_NS = 4 * 10**18  # the year 2096; sums and differences of times still fit 64 bits

_EXACT_IN_A_DOUBLE_US = 2.0**43  # below this, a double is within half a nanosecond of the text


class _WholeStart(msgspec.Struct, gc=False):
    ts: int = 0


class _ExactStart(msgspec.Struct, gc=False):
    ts: Decimal | None = None


_whole_starts = msgspec.json.Decoder(list[_WholeStart])


def starts_and_ends(batch: Batch[Event]) -> tuple[Ints, Ints]:
    start_us = float_column([event.ts for event in batch.items])
    duration_us = float_column([event.dur for event in batch.items])
    start, duration = _nanoseconds(start_us), _nanoseconds(duration_us)
    coarse = np.flatnonzero((np.abs(start_us) >= _EXACT_IN_A_DOUBLE_US) & (start != NO_TIME))
    if len(coarse) and not _all_whole(batch.text):
        exact = decode_list(batch.text, _ExactStart)
        start[coarse] = [round((exact[row].ts or 0) * 1000) for row in coarse.tolist()]
    return start, np.where((start != NO_TIME) & (duration_us >= 0) & (duration >= 0), start + duration, NO_TIME)


def _nanoseconds(microseconds: Floats) -> Ints:
    usable = (microseconds > -LIMIT_NS / 4000) & (microseconds < LIMIT_NS / 1000)
    microseconds = np.where(usable, microseconds, 0)
    whole = microseconds.astype(np.int64)
    return np.where(usable, whole * 1000 + np.rint((microseconds - whole) * 1000).astype(np.int64), NO_TIME)


def _all_whole(text: bytes) -> bool:
    try:
        _whole_starts.decode(text)
    except msgspec.DecodeError:
        return False
    return True
