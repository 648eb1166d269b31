"""What lies around and inside an event."""

from collections.abc import Callable
from typing import cast

import numpy as np

from tracelens_mcp.engine.results.inspect import Kind, Link, Part
from tracelens_mcp.engine.text import NAME_WIDTH, shorten, shorten_frame
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, lookup
from tracelens_mcp.engine.trace.tables import GpuKind, HostKind
from tracelens_mcp.engine.trace.trace import Trace


def host_link(trace: Trace, row: int) -> Link:
    kind = cast(Kind, HostKind(int(trace.host.kind[row])).name.lower())
    name = trace.host_name(row)
    # A frame's file and line are at its end.
    short = shorten_frame(name, NAME_WIDTH) if kind == "frame" else shorten(name, NAME_WIDTH)
    return Link(id=trace.host_id(row), kind=kind, name=short)


def gpu_link(trace: Trace, row: int) -> Link:
    kind = cast(Kind, GpuKind(int(trace.gpu.kind[row])).name.lower())
    return Link(id=trace.gpu_id(row), kind=kind, name=shorten(trace.gpu_name(row), NAME_WIDTH))


def host_parts(trace: Trace, rows: Ints, limit: int) -> list[Part]:
    host = trace.host
    parts = _parts(rows, host.name[rows], host.end[rows] - host.start[rows], limit, lambda row: host_link(trace, row))
    return [part.model_copy(update={"time_us": None}) for part in parts] if host.captured[rows].any() else parts


def gpu_parts(trace: Trace, rows: Ints, limit: int) -> list[Part]:
    gpu = trace.gpu
    return _parts(rows, gpu.name[rows], gpu.end[rows] - gpu.start[rows], limit, lambda row: gpu_link(trace, row))


def _parts(rows: Ints, names: Ints, durations: Ints, limit: int, link: Callable[[int], Link]) -> list[Part]:
    groups = Groups.by(rows if len(rows) <= limit else names)
    times, counts, longest = groups.sum(durations), groups.sizes(), rows[groups.heaviest(rows, durations)]
    order = np.arange(len(rows)) if len(rows) <= limit else np.argsort(-times, kind="stable")[:limit]
    return [
        Part(**dict(link(int(longest[group]))), count=int(counts[group]), time_us=int(times[group]) / 1000)
        for group in order.tolist()
    ]


def launched_by(trace: Trace, row: int) -> Ints:
    """The GPU rows that a span or anything inside it launched. Annotations and steps have other threads' too."""
    gpu, inside = trace.gpu, np.zeros(len(trace.host), np.bool_)
    inside[[row]] = inside[trace.descendants(row)] = True
    sites = [gpu.launch, gpu.op, lookup(trace.steps.span, gpu.step)]
    sites += [gpu.annotation] if trace.host.kind[row] == HostKind.ANNOTATION else []
    return np.flatnonzero(np.any([lookup(inside, rows, False) for rows in sites], axis=0))


def site_of(trace: Trace, gpu_row: int) -> int:
    """The host row whose stack is a GPU event's: its launch, or its op where that is the more telling."""
    launch, op = int(trace.gpu.launch[gpu_row]), int(trace.gpu.op[gpu_row])
    return op if op != NONE and trace.host.captured[op] else max(launch, op)


def forward_of(trace: Trace, row: int) -> int:
    rows = [*trace.ancestors(row), row]
    return next((forward for forward in trace.host.forward[rows[::-1]].tolist() if forward != NONE), NONE)


def backward_of(trace: Trace, row: int) -> Ints:
    """The autograd nodes made by a span or the ops inside it, else by the nearest op around it that made one."""
    host = trace.host
    ops = np.flatnonzero(host.forward >= 0)
    nodes: Ints = ops[host.forward[ops] != lookup(host.forward, trace.layer(HostKind.OP).parent_of(ops))]
    around = [np.array([outer]) for outer in reversed(trace.ancestors(row)) if host.kind[outer] == HostKind.OP]
    for makers in (np.append(row, trace.descendants(row)), *around):
        if (made := np.isin(host.forward[nodes], makers)).any():
            return nodes[made]
    return nodes[:0]
