"""Reads an array's elements in runs: as long as a chunk where the text is sound, short around damage."""

import re
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import msgspec

from tracelens_mcp.engine.readers.jsonstream.batch import Batch, decode_each, decode_list, guess_cut
from tracelens_mcp.engine.readers.jsonstream.damage import Damage, Fault
from tracelens_mcp.engine.readers.jsonstream.lookahead import Borrower, Lookahead
from tracelens_mcp.engine.readers.jsonstream.repair import Incomplete, Unreadable
from tracelens_mcp.engine.readers.jsonstream.strings import KEY, LOOKAHEAD, is_utf8
from tracelens_mcp.engine.readers.jsonstream.window import Window

T = TypeVar("T")

_SHORTEST_RUN = 2048
# After unreadable text: an object that is no member's value, or the end of an array of objects.
_RESUME = re.compile(rb"(?<![:\s])\s{0,256}+\{\s*+" + KEY + rb"|(?<=\})\s*+\](?=\s*+(?:,\s*+" + KEY + rb"|\}|\Z))")
_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode


class Runs(Generic[T]):
    """A run's length doubles with each success and falls back at a failure, so no byte is scanned often."""

    def __init__(
        self, window: Window, element: type[T], depth: int, chunk_bytes: int, damage: Damage, borrower: Borrower | None
    ) -> None:
        self.comma_faults: set[Fault] = set()
        """Where the caller notes what was wrong between elements."""
        self._window = window
        self._element = element
        self._depth = depth
        self._chunk_bytes = chunk_bytes
        self._damage = damage
        self._lookahead = Lookahead(window, borrower, chunk_bytes) if borrower else None
        self._shortest = self._length = min(_SHORTEST_RUN, chunk_bytes)
        self._singly_until = 0
        self._holds_objects: bool | None = None
        self._resumed = False
        self._waiting = bytearray()  # valid elements, each followed by a comma

    def batches(self, entries: Iterable[None]) -> Iterator[Batch[T]]:
        """`entries` moves the window to the start of the next element each time."""
        for _ in entries:
            if self._holds_objects is None:
                self._holds_objects = self._window.peek() == b"{"
            if self._waiting and max(len(self._waiting), self._length) >= self._chunk_bytes:
                yield self._flush()
            self._count_comma_faults()
            if batch := self._step():
                yield batch
        self._count_comma_faults()
        if self._waiting:
            yield self._flush()

    def _count_comma_faults(self) -> None:
        if self.comma_faults and not self._resumed:
            self._damage.in_events.update(self.comma_faults)
        self.comma_faults.clear()
        self._resumed = False

    def _flush(self) -> Batch[T]:
        text = b"".join((b"[", memoryview(self._waiting)[:-1], b"]"))
        self._waiting = bytearray()
        return decode_each(text, self._element, self._damage)

    def _step(self) -> Batch[T] | None:
        window = self._window
        while window.offset >= self._singly_until:
            try:
                return self._run()
            except (Unreadable, msgspec.DecodeError, RecursionError):
                if self._length == self._shortest:
                    self._singly_until = window.offset + self._length
                self._length = self._shortest
        self._single()
        return None

    def _run(self) -> Batch[T] | None:
        """A whole chunk is decoded at once. A shorter run is only checked, and waits to be decoded with others."""
        window = self._window
        is_whole = self._length == self._chunk_bytes and not self._waiting
        if is_whole and self._lookahead and self._lookahead.skips_chunk():
            return None
        window.fill(self._length + LOOKAHEAD)
        start = window.position
        cut = guess_cut(window.text, start, start + self._length)
        if cut is None:
            raise Unreadable(start)
        text = b"".join((b"[", memoryview(window.text)[start:cut], b"]"))
        if not is_utf8(text):
            raise Unreadable(start)
        batch = None
        if is_whole:
            batch = Batch(decode_list(text, self._element), text)
        else:
            _check_syntax(text)
            self._waiting += text[1:-1] + b","
        window.position = cut
        self._length = min(2 * self._length, self._chunk_bytes)
        return batch

    def _single(self) -> None:
        window = self._window
        start = window.offset
        faults: set[Fault] = set()
        # Among objects, anything else that needs repair is the wreck of one; repairing it could end the array.
        may_repair = not self._holds_objects or window.peek() == b"{"
        try:
            self._waiting += window.take_value(self._depth, False, faults, may_repair)
            self._waiting += b","
            self._damage.in_events.update(faults)
        except Incomplete:
            self._damage.truncated = True
        except Unreadable:
            window.position += window.offset == start
            self._resumed = window.seek(_RESUME)
            self._damage.unreadable_stretches += self._resumed
