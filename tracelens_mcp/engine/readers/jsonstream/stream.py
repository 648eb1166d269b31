"""A cursor that moves once through a JSON document."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tracelens_mcp.engine.errors import Notice, TraceLensError
from tracelens_mcp.engine.limits import EVENT_BYTES, JSON_DEPTH
from tracelens_mcp.engine.readers.jsonstream.batch import Batch, decode_each, guess_cut, list_decoder
from tracelens_mcp.engine.readers.jsonstream.damage import Damage, Fault
from tracelens_mcp.engine.readers.jsonstream.nesting import check_nesting
from tracelens_mcp.engine.readers.jsonstream.repair import Incomplete, Unreadable
from tracelens_mcp.engine.readers.jsonstream.strings import KEY, LOOKAHEAD, as_utf8
from tracelens_mcp.engine.readers.jsonstream.window import Window
from tracelens_mcp.engine.readers.source import Source, open_source

T = TypeVar("T")

CHUNK_BYTES = 2**20

_KEY = re.compile(rb'"((?:[^"\\]|\\.){0,2048}+)"\s*+:')
_ANY_KEY = re.compile(KEY)
_NOT_PADDING = re.compile(rb"[^\s\x00]")
_DOCUMENT = re.compile(rb"(?:\[\s*+)?\{\s*+" + KEY)
# After unreadable text: an object that is no member's value, or the end of an array of objects.
_RESUME = re.compile(rb"(?<![:\s])\s{0,256}+\{\s*+" + KEY + rb"|(?<=\})\s*+\](?=\s*+(?:,\s*+" + KEY + rb"|\}|\Z))")


class JsonStream:
    """Each method reads the value at the cursor. A value of another kind than expected is skipped.

    Loops must run to their end. Where the document is cut short they just stop, and `notices` says so.
    """

    def __init__(self, source: Source, chunk_bytes: int) -> None:
        self.damage = Damage()
        self.kept: dict[str, Any] = {}
        """The top-level members that `array_under` was asked to keep."""
        self._source = source
        self._window = Window(source)
        self._chunk_bytes = min(chunk_bytes, EVENT_BYTES.value)
        self._closers: list[bytes] = []

    def notices(self) -> list[Notice]:
        return self.damage.notices(self._source.cut_short)

    def peek(self) -> bytes:
        """The first byte of the value at the cursor."""
        return self._window.peek()

    def array_under(
        self, key: str, element: type[T], keep: Collection[str] = (), *, check_depth: bool = True
    ) -> Iterator[Batch[T]]:
        """Read a whole document: the array under a top-level key, or the document itself if it is an array."""
        if self.peek() == b"[":
            yield from self.batches(element, check_depth=check_depth)
        else:
            for name in self.members():
                if name == key:
                    yield from self.batches(element, check_depth=check_depth)
                elif name in keep:
                    self.kept[name] = self.value()
        self.finish()

    def finish(self) -> None:
        """Check what follows the document. Reading to the end also verifies the container's checksum."""
        window = self._window
        if not window.seek(_NOT_PADDING):
            return
        if _DOCUMENT.match(window.text, window.position):
            raise TraceLensError(
                "corrupt_trace",
                f"{self._source.path.name} holds more than one trace, back to back. "
                "Give each rank its own output path and record again, or split the file.",
            )
        self.damage.outside_events.add(Fault.UNREADABLE)
        while self._source.read_block():
            pass

    def members(self) -> Iterator[str]:
        """The keys of an object. At each the cursor is on its value, which is skipped unless the caller reads it."""
        window = self._window
        for _ in self._entries(b"{", b"}", self.damage.outside_events):
            key = _KEY.match(window.text, window.position)
            if key is None and window.seek(_ANY_KEY):
                self.damage.outside_events.add(Fault.UNREADABLE)
                key = _KEY.match(window.text, window.position)
            if key is None:
                window.position = min(window.position + 1, len(window.text))
                continue
            name, window.position = key[1].decode(errors="replace"), key.end()
            with self._skipped_unless_read():
                yield name

    def elements(self) -> Iterator[int]:
        """The indices of an array, as `members` gives keys: for a few large elements that are to be walked."""
        for index, _ in enumerate(self._entries(b"[", b"]", self.damage.outside_events)):
            with self._skipped_unless_read():
                yield index

    def value(self) -> Any:
        """One value, whole, as plain Python objects; None if it is lost."""
        try:
            return msgspec.json.decode(self._take(self.damage.outside_events) or b"null")
        except msgspec.DecodeError:  # a number out of range
            self.damage.outside_events.add(Fault.NON_FINITE)
            return None

    def batches(self, element: type[T], *, check_depth: bool = True) -> Iterator[Batch[T]]:
        """The elements of an array, about a chunk's worth at a time.

        Measuring their depth costs a pass over the text. A caller in a hurry may do that itself, on the
        parts that can nest; the decoder's own guard against a stack overflow stays on.
        """
        depth = len(self._closers)
        for batch in self._batches(element, self.damage):
            if check_depth:
                check_nesting(batch.text, depth)
            yield batch

    def skip(self) -> None:
        """Move past a value of any size."""
        first = self.peek()
        if first == b"[":
            damage, depth = Damage(), len(self._closers)
            for batch in self._batches(msgspec.Raw, damage):
                check_nesting(batch.text, depth)
            self.damage.outside_events.update(damage.in_events, [Fault.UNREADABLE] * bool(damage.unreadable_stretches))
        elif first == b"{" and not self._in_window():
            for _ in self.members():
                pass
        else:
            self._take(self.damage.outside_events)

    @property
    def _in_object(self) -> bool:
        return self._closers[-1:] == [b"}"]

    def _in_window(self) -> bool:
        try:
            self._window.valid_end(self._in_object)
        except Incomplete:
            return False
        return True

    @contextmanager
    def _skipped_unless_read(self) -> Iterator[None]:
        self.peek()
        offset = self._window.offset
        yield
        if self._window.offset == offset:
            self.skip()

    def _take(self, faults: set[Fault]) -> bytes | None:
        self.peek()
        try:
            text = self._window.take_value(len(self._closers), self._in_object, faults)
        except Incomplete:
            self.damage.truncated = True
            return None
        except Unreadable:
            faults.add(Fault.UNREADABLE)
            self._window.position += 1
            return None
        check_nesting(text, len(self._closers))
        return text

    def _entries(self, opener: bytes, closer: bytes, faults: set[Fault]) -> Iterator[None]:
        """Enter a container, and stop at the start of each entry in it until it closes."""
        window = self._window
        if self.peek() != opener:
            self.skip()
            return
        if len(self._closers) >= JSON_DEPTH.value:
            raise JSON_DEPTH.exceeded("A value in the file")
        self._closers.append(closer)
        window.position += 1
        needed = 0
        while True:
            commas = 0
            while (first := self.peek()) == b",":
                window.position += 1
                commas += 1
            if not first:
                self.damage.truncated = True
                break
            closes = first == closer
            if commas != (0 if closes else needed):
                faults.add(Fault.EXTRA_COMMA if commas else Fault.MISSING_COMMA)
            if closes:
                window.position += 1
                break
            yield
            needed = 1
        self._closers.pop()

    def _batches(self, element: type[T], damage: Damage) -> Iterator[Batch[T]]:
        """Try each chunk whole. One that fails is read an element at a time, repairing those that need it."""
        window = self._window
        faults: set[Fault] = set()
        singles: list[bytes] = []
        singly_until = 0
        for _ in self._entries(b"[", b"]", faults):
            if window.offset >= singly_until:
                if singles:
                    yield decode_each(singles, element, damage)
                    singles = []
                window.fill(self._chunk_bytes + LOOKAHEAD)
                if not faults and (batch := self._whole_chunk(element)):
                    yield batch
                    continue
                singly_until = window.offset + self._chunk_bytes
            if text := self._single(faults, damage):
                singles.append(text)
            damage.in_events.update(faults)
            faults.clear()
        damage.in_events.update(faults)
        if singles:
            yield decode_each(singles, element, damage)

    def _whole_chunk(self, element: type[T]) -> Batch[T] | None:
        window = self._window
        start = window.position
        cut = guess_cut(window.text, start, start + self._chunk_bytes)
        if cut is None:
            return None
        text = b"".join((b"[", memoryview(window.text)[start:cut], b"]"))
        if as_utf8(text, set()) is not text:
            return None
        try:
            batch = Batch(list_decoder(element).decode(text), text)
        except (msgspec.DecodeError, RecursionError):
            return None
        window.position = cut
        return batch

    def _single(self, faults: set[Fault], damage: Damage) -> bytes | None:
        window = self._window
        start = window.offset
        try:
            return window.take_value(len(self._closers), False, faults)
        except Incomplete:
            self.damage.truncated = True
        except Unreadable:
            window.position += window.offset == start
            if window.seek(_RESUME):
                damage.unreadable_stretches += 1
        faults.clear()
        return None


@contextmanager
def open_json(path: Path, chunk_bytes: int = CHUNK_BYTES) -> Iterator[JsonStream]:
    with open_source(path) as source:
        yield JsonStream(source, chunk_bytes)
