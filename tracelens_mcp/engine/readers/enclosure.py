"""Which host span lies around another, before the spans are sorted into a tree."""

import numpy as np

from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.tables import HostSpans


def outermost_around(host: HostSpans, rows: Ints, is_candidate: Mask) -> Ints:
    """For each row, the outermost candidate on its thread that encloses it, or NONE."""
    found = np.full(len(rows), NONE)
    threads = host.thread[rows]
    for thread in np.unique(threads):
        outer = np.flatnonzero(is_candidate & (host.thread == thread))
        outer = outer[np.lexsort((-host.end[outer], host.start[outer]))]
        outer = outer[np.diff(np.maximum.accumulate(host.end[outer]), prepend=NONE) != 0]
        own = np.flatnonzero(threads == thread)
        before = lookup(outer, np.searchsorted(host.start[outer], host.start[rows[own]], "right") - 1)
        found[own] = np.where(lookup(host.end, before) >= host.end[rows[own]], before, NONE)
    return found
