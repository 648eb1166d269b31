"""The limit on nesting, for text that is known to be valid JSON."""

import re

import numpy as np

from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.limits import JSON_DEPTH

_STRING = re.compile(rb'"[^"]*+"')
_IRRELEVANT = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_SLICE = 2**20


def too_deep() -> TraceLensError:
    return JSON_DEPTH.exceeded("A value in the file")


def check_nesting(text: bytes, depth: int) -> None:
    """Refuse text that passes the limit when it lies inside `depth` containers."""
    room = JSON_DEPTH.value - depth
    if len(text) <= 2 * room:
        return
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    skeleton = text.translate(None, _IRRELEVANT).replace(b'""', b"")
    steps = np.frombuffer(_STRING.sub(b"", skeleton).translate(_STEPS), np.int8)
    for start in range(0, len(steps), _SLICE):
        levels = np.cumsum(steps[start : start + _SLICE], dtype=np.int32)
        if levels.max() > room:
            raise too_deep()
        room -= int(levels[-1])
