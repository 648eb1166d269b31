"""A run of an array's elements, decoded in one call."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec

from tracelens_mcp.engine.readers.jsonstream.damage import Damage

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
def list_decoder(element: Any) -> msgspec.json.Decoder[list[Any]]:
    """Not strict, so that a number in quotes is still a number."""
    return msgspec.json.Decoder(list[element], strict=False)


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
            if not text[comma + 1 : before].strip() and text[max(comma - 64, start) : comma].rstrip().endswith(closer):
                return comma
    return None


def decode_each(elements: list[Any], element: type[T], damage: Damage) -> Batch[T]:
    """Decode elements that are valid JSON, leaving out those of another shape than `element`."""
    decode = list_decoder(element).decode
    text = b"[" + b",".join(elements) + b"]"
    try:
        return Batch(decode(text), text)
    except msgspec.DecodeError:
        kept, items = [], []
        for one in elements:
            try:
                items += decode(b"[%b]" % one)
                kept.append(one)
            except msgspec.DecodeError:
                damage.mistyped_events += 1
        return Batch(items, b"[" + b",".join(kept) + b"]")
