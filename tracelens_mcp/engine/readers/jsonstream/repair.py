"""Rewrites one damaged value as valid JSON. Slow, so it sees only values that the decoder refused."""

import re

from tracelens_mcp.engine.limits import JSON_DEPTH
from tracelens_mcp.engine.readers.jsonstream.damage import Fault
from tracelens_mcp.engine.readers.jsonstream.nesting import too_deep
from tracelens_mcp.engine.readers.jsonstream.strings import KEY, escaped, holds_wreckage, key_text, string_end

_SPACE = re.compile(rb"[ \t\r\n]*+")
_SEPARATORS = re.compile(rb"[ \t\r\n,]*+")
_KEY = re.compile(KEY)
_BARE_WORD = re.compile(rb'[^,{}\[\]"\n\x00]*+')
_LITERAL = re.compile(rb"-?(?:0|[1-9]\d*+)(?:\.\d++)?(?:[eE][+-]?\d++)?|true|false|null")
_NON_FINITE = re.compile(rb"[+-]?(?:inf(?:inity)?|nan(?:\(\w*\))?|1\.#\w+)", re.IGNORECASE)
_UNFINISHED_KEY = re.compile(rb'"[^"\n]{0,1024}+"?\s*+\Z')
_MOST_ENTRIES = 200_000  # about a second's work; a damaged value that is longer is given up
_CLOSER = {b"{": b"}", b"[": b"]"}


class Incomplete(Exception):
    """The text ends inside the value."""


class Unreadable(Exception):
    """The value's structure is lost at `position`."""

    def __init__(self, position: int) -> None:
        self.position = position


class Repair:
    """After `run`: `output` is valid JSON, `position` is just past the value, and `faults` says what was wrong."""

    def __init__(self, text: bytearray, start: int, depth: int, in_object: bool) -> None:
        self.position = start
        self.output = bytearray()
        self.faults: set[Fault] = set()
        self._text = text
        self._room = JSON_DEPTH.value - depth
        self._in_object = in_object
        self._closers: list[bytes] = []
        self._outer_keys: set[bytes] = set()

    def run(self) -> None:
        self._value()
        for _ in range(_MOST_ENTRIES):
            if not self._closers:
                return
            if self._next_entry():
                self._value()
        raise Unreadable(self.position)

    def _skip(self, pattern: re.Pattern[bytes]) -> bytes:
        """Move past a pattern that may match nothing, to a byte that must exist."""
        found = pattern.match(self._text, self.position)
        if found is None or found.end() == len(self._text):
            raise Incomplete
        self.position = found.end()
        return found[0]

    def _peek(self) -> bytes:
        return bytes(self._text[self.position : self.position + 1])

    def _next_entry(self) -> bool:
        """Move to the innermost container's next value, or else past its end."""
        commas = self._skip(_SEPARATORS).count(b",")
        closes = self._peek() in b"}]"
        needed = 0 if closes or self.output[-1] in b"{[" else 1
        if commas != needed:
            self.faults.add(Fault.EXTRA_COMMA if commas > needed else Fault.MISSING_COMMA)
        if closes:
            if self._peek() != self._closers[-1]:
                raise Unreadable(self.position)
            self.output += self._closers.pop()
            self.position += 1
            return False
        self.output += b"," * needed
        if self._closers[-1] == b"}":
            self._key()
        return True

    def _key(self) -> None:
        key = _KEY.match(self._text, self.position)
        if key is None:
            raise Incomplete if _UNFINISHED_KEY.match(self._text, self.position) else Unreadable(self.position)
        name = bytes(key_text(key[0]))
        if len(self._closers) == 1:
            if name in self._outer_keys:  # the start of one event joined to the end of another
                raise Unreadable(self.position)
            self._outer_keys.add(name)
        self.output += escaped(name, self.faults) + b":"
        self.position = key.end()

    def _value(self) -> None:
        self._skip(_SPACE)
        first = self._peek()
        in_object = self._closers[-1] == b"}" if self._closers else self._in_object
        if first in _CLOSER:
            if len(self._closers) >= self._room:
                raise too_deep()
            self._closers.append(_CLOSER[first])
            self.output += first
            self.position += 1
        elif first == b'"':
            self._string(in_object)
        else:
            self._bare_word(in_object)

    def _string(self, in_object: bool) -> None:
        end = string_end(self._text, self.position, in_object)
        if end is None:
            raise Incomplete
        body = bytes(self._text[self.position + 1 : end - 1])
        if holds_wreckage(body):
            # The last object that opens in it may be a whole event.
            raise Unreadable(self.position + 1 + body.rfind(b"{") if b"{" in body else end)
        self.output += escaped(body, self.faults)
        self.position = end

    def _bare_word(self, in_object: bool) -> None:
        word = self._skip(_BARE_WORD).rstrip(b" \t\r")
        if _LITERAL.fullmatch(word):
            self.output += word
        elif not word:
            if not in_object or self._peek() not in b",}":
                raise Unreadable(self.position)
            self.faults.add(Fault.MISSING_VALUE)
            self.output += b"null"
        elif _NON_FINITE.fullmatch(word):
            self.faults.add(Fault.NON_FINITE)
            self.output += b"null"
        else:
            self.faults.add(Fault.UNQUOTED)
            self.output += escaped(word, set())
