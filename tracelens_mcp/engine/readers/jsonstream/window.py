"""The part of a document that is in memory, and the reading of one whole value from it."""

import itertools
import re

import msgspec
import numpy as np

from tracelens_mcp.engine.readers.jsonstream.damage import Fault, too_deep
from tracelens_mcp.engine.readers.jsonstream.repair import KEY, LOOKAHEAD, Incomplete, Repair, Unreadable, as_utf8
from tracelens_mcp.engine.readers.source import Source
from tracelens_mcp.engine.runtime.limits import EVENT_BYTES
from tracelens_mcp.engine.runtime.progress import report_progress

_SPACE = b" \t\r\n"
_NOT_SPACE = re.compile(b"[^%b]" % _SPACE)
_TRAILING = re.compile(r"trailing characters \(byte (\d+)\)")
# By whether a value is a member of an object: what may follow it. A string with a stray quote fails this.
_FOLLOWS = {
    True: re.compile(rb"\s*+(?:,\s*+" + KEY + rb"|\}|\Z)"),
    False: re.compile(rb'\s*+(?:,\s*+["\[{\dtfn-]|\]\s*+(?:[,}\]]|\Z)|\Z)'),
}
_scan = msgspec.json.Decoder(msgspec.Raw).decode


def _end_before_trailing_text(error: msgspec.DecodeError) -> int | None:
    """Give the offset at which the rest begins, if the decoder read a whole value and then found more."""
    found = _TRAILING.search(str(error))
    return int(found[1]) - 1 if found else None


class Window:
    """The text around the cursor. `position` indexes `text`, whose start is dropped as more is read."""

    def __init__(self, source: Source) -> None:
        self.text = bytearray()
        self.position = 0
        self.exhausted = False
        self._source = source
        self._dropped = 0
        self._event_bytes = EVENT_BYTES.value

    @property
    def offset(self) -> int:
        """The position in the whole document."""
        return self._dropped + self.position

    @property
    def share(self) -> float:
        """How much of the file has been read, from 0 to 1."""
        return self._source.share

    @property
    def available(self) -> int:
        """The number of bytes in memory from the position on."""
        return len(self.text) - self.position

    def fill(self, wanted: int) -> None:
        """Have so many bytes ahead of the position, unless the document ends first. May shift the position."""
        blocks, missing = [], wanted - self.available
        while missing > 0 and not self.exhausted:
            blocks.append(self._source.read_block())
            missing -= len(blocks[-1])
            self.exhausted = not blocks[-1]
            report_progress(self.share, f"Reading {self._source.path.name}")
        if blocks:
            self._move_on(blocks)

    def _move_on(self, blocks: list[bytes]) -> None:
        """Drop the text behind the position, and add these blocks.

        It works in place, as new memory costs more than the copying, and through numpy, which lets other threads run.
        """
        spent, old_length = max(self.position - 1, 0), len(self.text)  # patterns may look one byte back
        length = old_length - spent + sum(map(len, blocks))
        self.text += bytes(max(length - old_length, 0))
        text = np.frombuffer(self.text, np.uint8)
        text[: old_length - spent] = text[spent:old_length]
        np.concatenate([np.frombuffer(block, np.uint8) for block in blocks], out=text[old_length - spent : length])
        del text  # a bytearray cannot shrink while an array shares it
        del self.text[length:]
        self._dropped += spent
        self.position -= spent

    def seek(self, pattern: re.Pattern[bytes], padding: bytes = _SPACE + b"\0") -> bool:
        """Move to the next match of a short pattern, or else to the end of the document. No match is all `padding`."""
        for blocks in itertools.count():
            self.fill(2 * LOOKAHEAD)
            # Deleting bytes is many times quicker than any search. Most searches end in the text at hand.
            is_padding = blocks and not self.text[self.position :].translate(None, padding)
            found = None if is_padding else pattern.search(self.text, self.position)
            if found and (self.exhausted or found.start() < len(self.text) - LOOKAHEAD):
                self.position = found.start()
                return True
            if self.exhausted:
                break
            self.position = len(self.text) - LOOKAHEAD
        self.position = len(self.text)
        return False

    def peek(self) -> bytes:
        """Move past white space and give the next byte; none at the end."""
        if found := _NOT_SPACE.search(self.text, self.position):
            self.position = found.start()
        if not found or self.available < LOOKAHEAD:
            self.seek(_NOT_SPACE, _SPACE)
        return bytes(self.text[self.position : self.position + 1])

    def take_value(self, depth: int, in_object: bool, faults: set[Fault], may_repair: bool = True) -> bytes:
        """Move past the value at the position, and give it as valid JSON.

        Raises `Incomplete` if the document ends in it. Raises `Unreadable`, from the place where sense was lost.
        """
        while True:
            try:
                text, end = self._value(depth, in_object, faults, may_repair)
            except Incomplete:
                if self.exhausted:
                    self.position = len(self.text)
                    raise
                self._check_size(self.available - LOOKAHEAD)
                # Doubling keeps the repeated scans linear in all.
                self.fill(min(2 * self.available, self._event_bytes + LOOKAHEAD) + 1)
            except Unreadable as fault:
                self.position = fault.position
                raise
            else:
                self.position = end
                return as_utf8(text, faults)

    def _value(self, depth: int, in_object: bool, faults: set[Fault], may_repair: bool) -> tuple[bytes, int]:
        end = self.valid_end(in_object)
        if end is not None:
            self._check_size(end - self.position)
            with memoryview(self.text) as view:
                return bytes(view[self.position : end]), end
        if not may_repair:
            raise Unreadable(self.position)
        repair = Repair(self.text, self.position, depth, in_object)
        try:
            repair.run()
        except Unreadable as fault:
            self._check_settled(fault.position)
            raise
        self._check_settled(repair.position)
        self._check_size(repair.position - self.position)
        faults |= repair.faults
        return bytes(repair.output), repair.position

    def valid_end(self, in_object: bool) -> int | None:
        """Find where the value at the position ends.

        None if it is damaged; `Incomplete` if more must be read to tell.
        """
        try:
            _scan(memoryview(self.text)[self.position :])
            end = len(self.text)
        except RecursionError:
            raise too_deep() from None
        except msgspec.DecodeError as error:
            length = _end_before_trailing_text(error)
            if length is None:
                if "truncated" in str(error) and not self.exhausted:
                    raise Incomplete from None
                return None
            end = self.position + length
        self._check_settled(end)
        return end if _FOLLOWS[in_object].match(self.text, end) else None

    def _check_settled(self, end: int) -> None:
        """Ask for more text if `end` is near the window's end: how a value is read must not depend on where a block
        ended.
        """
        if end > len(self.text) - LOOKAHEAD and not self.exhausted:
            raise Incomplete

    def _check_size(self, size: int) -> None:
        if size > self._event_bytes:
            raise EVENT_BYTES.exceeded(f"A value in {self._source.path.name}")
