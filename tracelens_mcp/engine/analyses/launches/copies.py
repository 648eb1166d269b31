"""Copies by direction and size."""

import numpy as np

from tracelens_mcp.engine.analyses.host_time.waits import is_pageable
from tracelens_mcp.engine.analyses.launches.listing import Listing, listed
from tracelens_mcp.engine.analyses.timeline import credited_ns
from tracelens_mcp.engine.results.base import ALL_ROWS, Page
from tracelens_mcp.engine.results.launches import CopyRow
from tracelens_mcp.engine.text import shorten
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints
from tracelens_mcp.engine.trace.tables import Direction
from tracelens_mcp.engine.trace.view import View


def copy_listing(view: View, page: Page = ALL_ROWS) -> Listing[CopyRow]:
    gpu, events = view.gpu, np.flatnonzero(view.copies)
    groups = Groups.by(gpu.direction[events], gpu.bytes[events], gpu.name[events])
    return listed(events, groups, view.durations[events], page, lambda members: copy_row(view, events[members]))


def copy_bytes(view: View, events: Ints) -> int | None:
    sizes = view.gpu.bytes[events]
    return int(sizes.sum()) if (sizes >= 0).all() else None


def copy_row(view: View, events: Ints) -> CopyRow:
    """Described by the longest of them."""
    trace, gpu, rows = view.trace, view.gpu, view.rows[events]
    longest = int(events[np.argmax(view.durations[events])])
    name, moved = trace.names[gpu.name[longest]], copy_bytes(view, events)
    whole_ns = int((trace.gpu.end[rows] - trace.gpu.start[rows]).sum())
    op, source = (shorten(trace.host_name(row)) if row >= 0 else None for row in (gpu.op[longest], gpu.source[longest]))
    return CopyRow(
        direction=Direction(int(gpu.direction[longest])).name.lower(),
        size_bytes=int(gpu.bytes[longest]) if gpu.bytes[longest] >= 0 else None,
        pageable=True if is_pageable(name) else False if "pinned" in name.lower() else None,
        count=len(events),
        time_us=int(view.durations[events].sum()) / 1000,
        exposed_us=float(credited_ns(view)[events].sum()) / 1000,
        gb_per_s=moved / whole_ns if moved is not None and whole_ns else None,
        op=op,
        source=source,
        example_id=view.event_id(longest),
    )
