"""Lends chunks that lie ahead of the cursor to someone who can work on them meanwhile.

A loan is only a guess that the cursor will come to just that chunk, and that the chunk is sound. If either fails, the
chunk is read as if it had never been lent, so loans change no result.
"""

import re
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from tracelens_mcp.engine.readers.jsonstream.batch import guess_cut
from tracelens_mcp.engine.readers.jsonstream.strings import LOOKAHEAD
from tracelens_mcp.engine.readers.jsonstream.window import Window

CHUNKS_AHEAD = 6  # far enough that a chunk is usually done when the cursor comes to it

_COMMA = re.compile(rb",[ \t\r\n]*+")


class Borrower(Protocol):
    def wants_work(self, bytes_read: int, share_read: float) -> bool: ...

    def take(self, text: bytes) -> Callable[[], bool]:
        """`text` is an array of elements, unless it is damaged. The result waits, and says if the work is done."""


class _Chunk(NamedTuple):
    start: int
    end: int
    """Offsets in the document."""
    claim: Callable[[], bool] | None


class Lookahead:
    def __init__(self, window: Window, borrower: Borrower, chunk_bytes: int) -> None:
        self._window = window
        self._borrower = borrower
        self._chunk_bytes = chunk_bytes
        self._coming: deque[_Chunk] = deque()

    def skips_chunk(self) -> bool:
        """Move the window past the chunk at its position, if the borrower has done it."""
        window, coming = self._window, self._coming
        if coming and coming[0].start != window.offset:
            coming.clear()
        self._plan()
        if not coming:
            return False
        chunk = coming.popleft()
        if not (chunk.claim and chunk.claim()):
            return False
        window.position += chunk.end - chunk.start
        return True

    def _plan(self) -> None:
        """Cut the coming chunks where the cursor will, and offer the farthest."""
        window, coming = self._window, self._coming
        wanted = self._borrower.wants_work(window.offset, window.share)
        if not wanted and not coming:
            return
        reach = (CHUNKS_AHEAD + 1) * self._chunk_bytes + LOOKAHEAD
        if window.available < reach:
            window.fill(2 * reach)  # filling moves the text at hand, so it is done seldom
        text, shift = window.text, window.offset - window.position
        while len(coming) <= CHUNKS_AHEAD:
            comma = _COMMA.match(text, coming[-1].end - shift) if coming else None
            start = comma.end() if comma else window.position
            if start + self._chunk_bytes + LOOKAHEAD > len(text):
                return
            if (cut := guess_cut(text, start, start + self._chunk_bytes)) is None:
                return
            claim = None
            if wanted and len(coming) == CHUNKS_AHEAD:
                claim = self._borrower.take(b"".join((b"[", memoryview(text)[start:cut], b"]")))
            coming.append(_Chunk(start + shift, cut + shift, claim))
