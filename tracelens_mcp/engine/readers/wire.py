"""The protobuf wire format, decoded with numpy for many small messages at once.

Reading a million events attribute by attribute through the protobuf library is several times slower.
Messages that are few, or deeply structured, are still left to the library.
"""

from array import array
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask
from tracelens_mcp.engine.trace.tables import Interner

_WIRE_TYPES = _VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_PADDING = 32  # lets a tag and a value be loaded at the last byte without a bounds check
_MAX_FIELDS = 2000  # of one event; each costs a pass over the batch
_CONTINUATION_BITS = np.uint64(0x8080808080808080)


class Malformed(Exception):
    """The bytes are not a protobuf message."""


def as_text(raw: bytes) -> str:
    return raw.decode("utf-8", "replace")


class Buffer:
    def __init__(self, data: bytes) -> None:
        self.size = len(data)
        self.data = data + bytes(_PADDING)
        self._bytes = np.frombuffer(self.data, np.uint8)
        self._words = np.ndarray((len(self.data) - 7,), "<u8", self.data, strides=(1,))

    def repeated(self, number: int, position: int, end: int) -> tuple["Messages", int]:
        """The whole occurrences of a message field, and where the last whole field ends.

        Each field's place depends on the one before, so this is the one loop that runs in Python per event.
        """
        data, wanted, bounds = self.data, number << 3 | _BYTES, array("q")
        while position < end:
            tag, length = data[position], data[position + 1]
            if tag == wanted and length < 0x80:
                start = position + 2
            elif tag == wanted and data[position + 2] < 0x80:
                start, length = position + 3, length & 0x7F | data[position + 2] << 7
            else:
                tag, start, length = self._field(position)
            if start + length > end:
                break
            position = start + length
            if tag == wanted:
                bounds.append(start)
                bounds.append(position)
        starts, ends = np.array(bounds, np.int64).reshape(-1, 2).T
        return Messages(self, starts, ends), position

    def _field(self, position: int) -> tuple[int, int, int]:
        """The tag, then the start and length of the payload."""
        tag, position = self._varint(position)
        wire_type = tag & 7
        if tag < 8 or wire_type not in _WIRE_TYPES:
            raise Malformed
        if wire_type in (_FIXED64, _FIXED32):
            return tag, position, 8 if wire_type == _FIXED64 else 4
        value, after = self._varint(position)
        return (tag, after, value) if wire_type == _BYTES else (tag, position, after - position)

    def _varint(self, position: int) -> tuple[int, int]:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.data[position]
            position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value, position
        raise Malformed

    def varints(self, positions: Ints) -> tuple[Ints, Ints]:
        """The value at each position, and the position after it."""
        values, after = self._bytes[positions].astype(np.int64), positions + 1
        longer = np.flatnonzero(values > 0x7F)
        if len(longer):
            values[longer], after[longer] = self._long_varints(positions[longer])
        return values, after

    def _long_varints(self, positions: Ints) -> tuple[Ints, Ints]:
        word = self._words[positions]
        stops = ~word & _CONTINUATION_BITS
        own_bits = stops ^ (stops - np.uint64(1))
        word &= own_bits & ~_CONTINUATION_BITS
        # Close the gaps between groups of 7 bits, then of 14, then of 28.
        for low, gap in ((0x007F007F007F007F, 1), (0x00003FFF00003FFF, 2), (0x000000000FFFFFFF, 4)):
            kept = word & np.uint64(low)
            word = kept | ((word ^ kept) >> np.uint64(gap))
        values, after = word.view(np.int64), positions + (np.bitwise_count(own_bits) >> 3)
        if len(over := np.flatnonzero(stops == 0)):
            ninth = self._bytes[after[over]].astype(np.int64)
            tenth = self._bytes[after[over] + 1] * (ninth >> 7)
            values[over] |= ((ninth & 0x7F) << 56) | (tenth << 63)
            after[over] += 1 + (ninth >> 7)
        return values, after


@dataclass(frozen=True)
class Messages:
    """Messages of one type, each a range of the buffer."""

    buffer: Buffer
    start: Ints
    end: Ints

    def __len__(self) -> int:
        return len(self.start)

    def take(self, rows: Ints | Mask | slice) -> "Messages":
        return Messages(self.buffer, self.start[rows], self.end[rows])

    def raw(self) -> list[bytes]:
        data = self.buffer.data
        return [data[start:end] for start, end in zip(self.start.tolist(), self.end.tolist(), strict=True)]

    def decode(self) -> "Fields":
        """Steps through all messages together, one field of each per pass."""
        rows = np.flatnonzero(self.start < self.end)
        position, end = self.start[rows], self.end[rows]
        passes = []
        while len(rows):
            tag, payload = self.buffer.varints(position)
            value, position = self.buffer.varints(payload)
            wire_type = tag & 7
            length = value * (wire_type == _BYTES)
            passes.append((rows, tag, value, position))
            position = position + length
            if (wire_type & 5).any():
                position = _past_fixed(wire_type, payload, position)
            if len(passes) > _MAX_FIELDS or ((length.view(np.uint64) > self.buffer.size) | (position > end)).any():
                raise Malformed
            if not (unfinished := position < end).all():
                rows, position, end = rows[unfinished], position[unfinished], end[unfinished]
        columns = [np.concatenate(parts) for parts in zip(*passes, strict=True)] or [np.empty(0, np.int64)] * 4
        return Fields(self.buffer, len(self), *columns)


def _past_fixed(wire_type: Ints, payload: Ints, position: Ints) -> Ints:
    if not np.isin(wire_type, _WIRE_TYPES).all():
        raise Malformed
    return np.where(wire_type == _FIXED64, payload + 8, np.where(wire_type == _FIXED32, payload + 4, position))


@dataclass(frozen=True)
class Fields:
    """Every field of `count` messages."""

    buffer: Buffer
    count: int
    row: Ints
    tag: Ints
    value: Ints
    payload: Ints

    def integers(self, *numbers: int, absent: int = NONE) -> Ints:
        """Per message, the value of whichever of these varint fields it has."""
        values = np.full(self.count, absent)
        for number in numbers:
            found = np.flatnonzero(self.tag == number << 3)
            values[self.row[found]] = self.value[found]
        return values

    def children(self, number: int) -> tuple[Ints, Messages]:
        """Each occurrence of a string or message field, with the row of the message that holds it."""
        found = np.flatnonzero(self.tag == number << 3 | _BYTES)
        start = self.payload[found]
        return self.row[found], Messages(self.buffer, start, start + self.value[found])


class TextPool:
    """Numbers strings as written, and decodes each once."""

    def __init__(self) -> None:
        self._indexes: Interner[bytes] = Interner()
        self._texts: list[str] = []

    def index(self, raw: bytes) -> int:
        index = self._indexes[raw]
        if index == len(self._texts):
            self._texts.append(as_text(raw))
        return index

    def indexes(self, strings: Messages) -> Ints:
        return np.fromiter(map(self.index, strings.raw()), np.int64, len(strings))

    def __getitem__(self, index: int) -> str:
        return self._texts[index]


def spread(keys: int, events: int, key: Ints, event: Ints, value: Ints) -> Ints:
    """Key-value pairs as one row per key and one column per event. Pairs whose key is NONE are dropped."""
    table: Ints = np.full((keys + 1, events), NONE)
    table[key, event] = value
    return table[:-1]
