"""A run of an array's elements, decoded in one call."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec

from tracelens_mcp.engine.readers.jsonstream.damage import Damage
from tracelens_mcp.engine.readers.jsonstream.strings import LOOKAHEAD

T = TypeVar("T")

_OPENING = re.compile(rb'\{\s*+"[^"]{0,64}+"|[\[{"]|')
_CLOSER = {b"{": b"}", b"[": b"]", b'"': b'"'}
_GUESSES = 64


@dataclass(frozen=True)
class Batch(Generic[T]):
    items: list[T]
    text: bytes
    """The same elements as a valid JSON array, for a second decoding."""


@cache
def _list_decoder(element: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(list[element], strict=False)


def decode_list(text: bytes, element: type[T]) -> list[T]:
    """Not strict, so that a number in quotes is still a number."""
    kind: Any = element
    items: list[T] = _list_decoder(kind).decode(text)
    return items


def guess_cut(text: bytearray, start: int, stop: int) -> int | None:
    """The last comma that seems to part two elements. It may lie in a string: only decoding proves it right."""
    opening = _OPENING.match(text, start)
    like_the_first = opening[0] if opening else b""
    closer = _CLOSER.get(like_the_first[:1], b"")
    for mark in (like_the_first, like_the_first[:1]):
        before = stop
        for _ in range(_GUESSES):
            before = text.rfind(mark or b",", start + 1, before)
            comma = text.rfind(b",", start, before + 1)
            if comma < 0:
                break
            ahead = text[max(comma - LOOKAHEAD, start) : comma]
            if not text[comma + 1 : before].strip() and ahead.rstrip().endswith(closer):
                return comma
    return None


def decode_each(text: bytes, element: type[T], damage: Damage) -> Batch[T]:
    """Decode an array that is valid JSON, leaving out elements of another shape than `element`."""
    try:
        return Batch(decode_list(text, element), text)
    except msgspec.DecodeError:
        kept, items = [], []
        for one in decode_list(text, msgspec.Raw):
            try:
                items += decode_list(b"[%b]" % one, element)
                kept.append(one)
            except msgspec.DecodeError:
                damage.mistyped_events += 1
        return Batch(items, b"[%b]" % b",".join(kept))
