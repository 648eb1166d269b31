"""Correlation ids for GPU events that have none, from the arrows drawn between launches and their work."""

import numpy as np

from tracelens_mcp.engine.trace.columns import NONE, Ints, lookup
from tracelens_mcp.engine.trace.tables import AutogradFlows, GpuEvents, HostKind, HostSpans


def correlate_by_flows(
    host: HostSpans, gpu: GpuEvents, gpu_thread: Ints, arrows: AutogradFlows
) -> tuple[HostSpans, GpuEvents]:
    """`arrows.is_backward` marks an arrow's head. An id that starts several arrows proves nothing."""
    tails, heads = arrows.take(~arrows.is_backward), arrows.take(arrows.is_backward)
    ids, first, uses = np.unique(tails.id, return_index=True, return_counts=True)
    tails = tails.take(first[(uses == 1) & (ids != NONE)])
    heads = heads.take(np.isin(heads.id, tails.id))
    calls = np.flatnonzero(host.kind == HostKind.API)
    launch_of_tail = lookup(calls, _spans_at(tails, host.thread[calls], host.start[calls], host.end[calls]))
    launch = launch_of_tail[np.searchsorted(tails.id, heads.id)]
    event = _spans_at(heads, gpu_thread, gpu.start, gpu.end)
    found = (launch != NONE) & (event != NONE) & (lookup(gpu.correlation, event, 0) == NONE)
    launch, event = launch[found], event[found]

    of_host, of_gpu = host.correlation.copy(), gpu.correlation.copy()
    unnumbered = np.unique(launch[of_host[launch] <= 0])
    unnumbered = unnumbered[np.argsort(host.start[unnumbered], kind="stable")]
    of_host[unnumbered] = max(of_host.max(initial=0), of_gpu.max(initial=0)) + 1 + np.arange(len(unnumbered))
    of_gpu[event] = of_host[launch]
    return host.replace(correlation=of_host), gpu.replace(correlation=of_gpu)


def _spans_at(points: AutogradFlows, thread: Ints, start: Ints, end: Ints) -> Ints:
    """For each point, the span on its thread that started last, if it is still running."""
    instants, rank = np.unique(np.concatenate([start, points.time]), return_inverse=True)
    keys = np.concatenate([thread, points.thread]).astype(np.int64) * len(instants) + rank
    order = np.argsort(keys[: len(start)], kind="stable")
    span = lookup(order, np.searchsorted(keys[order], keys[len(start) :], "right") - 1)
    running = (lookup(thread, span) == points.thread) & (lookup(end, span) >= points.time)
    return np.where(running, span, NONE)
