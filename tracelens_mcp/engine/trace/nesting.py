"""The call tree: which span encloses which, from times alone."""

from collections.abc import Iterator

import numpy as np

from tracelens_mcp.engine.trace.arrays import distinct
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.tables import HostSpans

_BLOCK_SPANS = 2**16  # worked on at a time, so that the working arrays stay small and in the processor's cache


def tree_order(host: HostSpans) -> Ints:
    """Order rows by thread and start, each span before those that it encloses."""
    order = np.lexsort((host.start, host.thread))
    thread, start = host.thread[order], host.start[order]
    same = (thread[1:] == thread[:-1]) & (start[1:] == start[:-1])
    if same.any():  # sorting only the ties by the further keys is several times quicker
        tied = np.flatnonzero(np.append(same, False) | np.append(False, same))
        rows = order[tied]
        keys = (host.external_id[rows], host.kind[rows], -host.end[rows], start[tied], thread[tied])
        order[tied] = rows[np.lexsort(keys)]
    return order


def parents(thread: Ints, end: Ints) -> Ints:
    """Find each span's parent: the nearest earlier span on its thread that ends no sooner.

    Spans must be in tree order.
    """
    parent = np.arange(-1, len(end) - 1, dtype=np.int32)
    firsts = np.flatnonzero(thread[1:] != thread[:-1]) + 1
    parent[firsts] = NONE
    for own_parent, own_end in zip(np.split(parent, firsts), np.split(end, firsts), strict=True):
        # A span that outlasts all before it has no parent, and would take the most rounds to find that out.
        own_parent[1:][own_end[1:] > np.maximum.accumulate(own_end[:-1])] = NONE
    may_rise = (parent[1:] >= 0) & (end[:-1] < end[1:])  # the other spans lie in the one before them, or in none
    for first in range(0, len(may_rise), _BLOCK_SPANS):
        pending = np.flatnonzero(may_rise[first : first + _BLOCK_SPANS]) + (first + 1)
        while len(pending):  # every span jumps to its candidate's candidate, so runs of siblings halve each round
            parent[pending] = candidate = parent.take(parent.take(pending))
            pending = pending.compress((candidate >= 0) & (end.take(candidate) < end.take(pending)))
    return parent


class SpanLayer:
    """Some of the spans, nested among themselves.

    Frames and annotations cross each other (`__enter__` opens a range and returns), so walking up the whole
    tree can step past the span wanted. Searching among spans of one kind cannot.
    """

    def __init__(self, host: HostSpans, chosen: Mask) -> None:
        """Index the chosen spans."""
        self._host = host
        self.rows = np.flatnonzero(chosen)
        thread, self._start = host.thread[self.rows], host.start[self.rows]
        self._thread_bounds = _thread_bounds(thread)
        self._parent = parents(thread, host.end[self.rows])

    def enclosing(self, thread: Ints, start: Ints, end: Ints) -> Ints:
        """Find the row of the innermost span that covers each interval, or NONE."""
        if not len(self.rows):
            return np.full(len(thread), NONE, np.int64)
        found = _last_started(self._thread_bounds, self._start, thread, start)
        pending = np.flatnonzero((found >= 0) & (self._host.end[self.rows[found]] < end))
        while len(pending):
            found[pending] = outer = self._parent[found[pending]]
            pending = pending.compress((outer >= 0) & (self._host.end[self.rows[outer]] < end[pending]))
        return lookup(self.rows, found)

    def around(self, rows: Ints) -> Ints:
        """Find the innermost span around each host row. A row of this layer finds itself, and NONE finds NONE."""
        host, found, asking = self._host, np.full(len(rows), NONE, np.int64), np.flatnonzero(rows >= 0)
        rows = rows[asking]
        found[asking] = self.enclosing(host.thread[rows], host.start[rows], host.end[rows])
        return found

    def outermost_enclosing(self, thread: Ints, time: Ints) -> Ints:
        """Find the row of the outermost span that covers each moment, or NONE."""
        is_top = np.zeros(len(self._host), np.bool_)
        is_top[self.rows[self._parent == NONE]] = True
        return SpanLayer(self._host, is_top).enclosing(thread, time, time)

    def parents(self) -> Ints:
        """Find the next span of this layer outwards from every one of its rows."""
        return lookup(self.rows, self._parent)

    def parent_of(self, rows: Ints) -> Ints:
        """Find the next span of this layer outwards from each of its rows."""
        return lookup(self.rows, lookup(self._parent, self._positions(rows)))

    def outwards(self, rows: Ints) -> Iterator[Ints]:
        """Yield these rows of this layer, then their parents in it, and so on while any has one."""
        positions = self._positions(rows)
        while (positions >= 0).any():
            yield lookup(self.rows, positions)
            positions = lookup(self._parent, positions)

    def _positions(self, rows: Ints) -> Ints:
        positions, asking = np.full(len(rows), NONE, np.int64), np.flatnonzero(rows >= 0)
        positions[asking] = np.searchsorted(self.rows, rows[asking])
        return positions


def innermost(host: HostSpans, thread: Ints, start: Ints, end: Ints) -> Ints:
    """Find the row of the innermost span of any kind that covers each interval, or NONE. The spans must be linked."""
    found = _last_started(_thread_bounds(host.thread), host.start, thread, start)
    while len(pending := np.flatnonzero((found >= 0) & (lookup(host.end, found) < end))):
        found[pending] = host.parent[found[pending]]
    return found


def _thread_bounds(thread: Ints) -> Ints:
    """Find where each thread's spans begin in a sorted column, and where the last thread's end."""
    return np.searchsorted(thread, np.arange(thread[-1] + 2 if len(thread) else 1, dtype=thread.dtype))


def _last_started(thread_bounds: Ints, span_start: Ints, thread: Ints, time: Ints) -> Ints:
    """Find the position of the last span that had started on each thread by each time, or NONE."""
    found = np.full(len(thread), NONE, np.int64)
    on_one_thread = len(thread) and thread.min() == thread.max()
    asked = distinct(thread[:1] if on_one_thread else thread)
    for one in asked[asked < len(thread_bounds) - 1]:
        low, high = thread_bounds[one : one + 2]
        asking = slice(None) if on_one_thread else np.flatnonzero(thread == one)
        started = np.searchsorted(span_start[low:high], time[asking], side="right")
        found[asking] = np.where(started > 0, low + started - 1, NONE)
    return found


def outermost(host: HostSpans, rows: Ints) -> Ints:
    """Put rows in time order, and drop those that lie inside another, on whichever thread."""
    rows = rows[np.lexsort((-host.end[rows], host.start[rows]))]
    reach = np.maximum.accumulate(host.end[rows])
    return rows[np.append(True, reach[1:] > reach[:-1])] if len(rows) else rows
