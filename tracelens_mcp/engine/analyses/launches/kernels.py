"""Kernel launches: T = A + Q + K, and kernels too short to be worth a launch."""

from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.host_time.waits import launch_calls
from tracelens_mcp.engine.analyses.launches.listing import Listing, listed
from tracelens_mcp.engine.analyses.owners import by_op
from tracelens_mcp.engine.results.base import ALL_ROWS, Page
from tracelens_mcp.engine.results.launches import LatencyRow, ShortKernelRow
from tracelens_mcp.engine.text import NAME_WIDTH, shorten
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints, Table
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.tables import GpuKind
from tracelens_mcp.engine.trace.view import View

SHORT_KERNEL_NS = 10_000


@dataclass(frozen=True, eq=False)
class Latencies(Table):
    """One row for each kernel with a launch call, in nanoseconds."""

    event: Ints
    call: Ints
    api: Ints
    queue: Ints
    kernel: Ints


@memoised
def latencies_of(view: View) -> Latencies:
    host, call = view.trace.host, launch_calls(view.trace)[view.rows]
    events = np.flatnonzero((view.gpu.kind == GpuKind.KERNEL) & (call >= 0))
    call = call[events]
    queue = np.maximum(view.trace.gpu.start[view.rows[events]] - host.end[call], 0)
    return Latencies(events, call, host.end[call] - host.start[call], queue, view.durations[events])


def latency_listing(view: View, page: Page = ALL_ROWS) -> Listing[LatencyRow]:
    trace, parts = view.trace, latencies_of(view)
    total = parts.api + parts.queue + parts.kernel

    def row(members: Ints) -> LatencyRow:
        own = parts.take(members)
        return LatencyRow(
            name=shorten(trace.names[view.gpu.name[own.event[0]]], NAME_WIDTH),
            api=shorten(trace.host_name(int(own.call[0]))),
            count=len(own),
            total_us=int(total[members].sum()) / 1000,
            api_us=int(own.api.sum()) / 1000,
            queue_us=int(own.queue.sum()) / 1000,
            kernel_us=int(own.kernel.sum()) / 1000,
            median_queue_us=float(np.median(own.queue)) / 1000,
            example_id=view.event_id(int(own.event[np.argmax(total[members])])),
        )

    return listed(parts.event, Groups.by(view.gpu.name[parts.event], trace.host.name[parts.call]), total, page, row)


def short_kernels(view: View) -> Ints:
    whole = (view.trace.gpu.end - view.trace.gpu.start)[view.rows]  # a window's edge makes no kernel short
    return np.flatnonzero((view.gpu.kind == GpuKind.KERNEL) & (whole < SHORT_KERNEL_NS))


def short_kernel_listing(view: View, page: Page = ALL_ROWS) -> Listing[ShortKernelRow]:
    trace, ops, events = view.trace, by_op(view), short_kernels(view)

    def row(members: Ints) -> ShortKernelRow:
        own = events[members]
        calls = np.unique(launch_calls(trace)[view.rows[own[~view.gpu.in_graph[own]]]])
        calls, time = calls[calls >= 0], int(view.durations[own].sum())
        return ShortKernelRow(
            name=shorten(trace.names[view.gpu.name[own[0]]], NAME_WIDTH),
            op=shorten(ops.label(int(own[0]))),
            count=len(own),
            time_us=time / 1000,
            mean_us=time / len(own) / 1000,
            api_us=int((trace.host.end[calls] - trace.host.start[calls]).sum()) / 1000 if len(calls) else None,
            example_id=view.event_id(int(own[0])),
        )

    return listed(events, Groups.by(view.gpu.name[events], ops.of_event[events]), view.durations[events], page, row)
