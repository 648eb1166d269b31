"""Strings that a writer pasted between quotes without escaping them."""

import re
from collections.abc import Iterator

from tracelens_mcp.engine.readers.jsonstream.damage import Fault

LOOKAHEAD = 4096
"""No decision about damaged text rests on bytes further ahead than this."""

KEY = rb'"(?:[^"\\\n]|\\.){0,1000}+"\s*+:'
_CLOSES = rb"(?:,\s*+)?[}\]]\s*+(?:[,}\]]|\{\s*+\"|\Z)|\Z"
_AFTER_MEMBER = rb"(?=\s*+(?:(?:,\s*+)++(?:" + KEY + rb'|"[^"\n]{0,256}+"?\Z|\Z)|' + _CLOSES + rb")|\s++" + KEY + rb")"
_AFTER_ELEMENT = rb'(?=\s*+(?:,\s*+(?:["\[{\d-]|true|false|null|\Z)|' + _CLOSES + rb"))"
# By whether the string is a member of an object: a quote, and after it what could follow a value there.
_CLOSING_QUOTE = {True: re.compile(b'"' + _AFTER_MEMBER), False: re.compile(b'"' + _AFTER_ELEMENT)}

_QUOTED = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"', re.DOTALL)
_ESCAPE = rb'\\(?:["\\/bfnrt]|u(?i:d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4}))'
_SOUND_ESCAPES = re.compile(rb"[^\\]*+(?:" + _ESCAPE + rb"[^\\]*+)*+")
_MEMBER_ON_NEW_LINE = re.compile(rb"\n[ \t]*+(?:\{\s*+)?" + KEY)
_OPENS_OBJECT = re.compile(rb"\{\s*+" + KEY)
_STRUCTURE = re.compile(rb'["{}\[\]()\n]')
_CONTROL = re.compile(rb"[\x00-\x1f]")


def key_text(key: bytes) -> bytes:
    """What a match of KEY has between its quotes."""
    return key[1 : key.rindex(b'"')]


def string_end(text: bytearray, start: int, in_object: bool) -> int | None:
    """Just past the quote that closes the string value at `start`; None if the text ends first."""
    closing = _CLOSING_QUOTE[in_object]
    plain = _QUOTED.match(text, start)
    if plain and closing.match(text, plain.end() - 1):
        return plain.end()
    first = closing.search(text, start + 1)
    if first is None:
        return None
    return next(_balanced_ends(text, start, first.start(), closing), first.end())


def _balanced_ends(text: bytearray, start: int, first: int, closing: re.Pattern[bytes]) -> Iterator[int]:
    """Possible ends, from `first` on, that leave no quote or no bracket open: pasted code comes in pairs."""

    def count(*marks: bytes) -> int:
        return sum(text.count(mark, start + 1, first) for mark in marks)

    quotes, braces, brackets = count(b'"'), count(b"{") - count(b"}"), count(b"[", b"(") - count(b"]", b")")
    for found in _STRUCTURE.finditer(text, first, first + LOOKAHEAD // 2):
        mark = found[0]
        if mark == b'"':
            if (quotes % 2 == 0 or braces == brackets == 0) and closing.match(text, found.start()):
                yield found.end()
            quotes += 1
        braces += (mark == b"{") - (mark == b"}")
        brackets += (mark in b"[(") - (mark in b"])")
        if braces < 0 or mark == b"\n":
            return  # going on would swallow the next event


def holds_wreckage(body: bytes) -> bool:
    """Whether a string is really the seam of a hole in the file, with parts of other values in it."""
    if b"\0" * 8 in body or _MEMBER_ON_NEW_LINE.search(body):
        return True
    return body.count(b'"') % 2 == 1 and bool(_OPENS_OBJECT.match(body, max(body.rfind(b"{"), body.rfind(b"}"), 0)))


def escaped(body: bytes, faults: set[Fault]) -> bytes:
    """A valid JSON string for what stood between the quotes."""
    if not _SOUND_ESCAPES.fullmatch(body):
        # One bad escape shows that none was meant: the \n of "pkg\utils\net.py" is no newline.
        faults.add(Fault.BACKSLASHES)
        body = body.replace(b"\\", b"\\\\")
    if b'"' in body:
        body = body.replace(b"\\\\", b"\\u005c")  # so that a backslash before a quote can only be its escape
        if body.count(b'"') > body.count(b'\\"'):
            faults.add(Fault.QUOTES)
            body = body.replace(b'\\"', b'"').replace(b'"', b'\\"')
    if _CONTROL.search(body):
        faults.add(Fault.CONTROL_CHARACTERS)
        for code in range(0x20):
            body = body.replace(bytes([code]), b"\\u%04x" % code)
    return b'"' + body + b'"'


def is_utf8(text: bytes) -> bool:
    try:
        return text.isascii() or bool(text.decode())
    except UnicodeDecodeError:
        return False


def as_utf8(text: bytes, faults: set[Fault]) -> bytes:
    if is_utf8(text):
        return text
    faults.add(Fault.ENCODING)
    return text.decode(errors="replace").encode()
