"""The rows of one rank that go into a file."""

from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.workload.op_calls import costed_ops
from tracelens_mcp.engine.outputs.chrome_trace.row_index import RowIndex, work
from tracelens_mcp.engine.results.export import Detail
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.launch_links import find_early
from tracelens_mcp.engine.trace.link import FORMATS_WITH_EARLY_EVENTS
from tracelens_mcp.engine.trace.tables import GpuEvents, HostKind, HostSpans, MemoryEvents, SyncRecords
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import FOREVER

ALL_TIME = (-FOREVER // 2, FOREVER // 2)  # its length fits 64 bits


@dataclass(frozen=True, eq=False)
class Wanted:
    detail: Detail = "stacks"
    device: int | None = None
    steps: Mask | None = None
    window: tuple[int, int] = ALL_TIME


@dataclass(frozen=True, eq=False)
class Selection:
    """Columns that name host rows still name those of `trace`."""

    trace: Trace
    host: HostSpans
    gpu: GpuEvents
    memory: MemoryEvents
    syncs: SyncRecords
    backward_nodes: Ints
    """Rows of `trace.host` that are kept together with their forward op."""

    def __len__(self) -> int:
        return len(self.host) + len(self.gpu)


def select(index: RowIndex, wanted: Wanted) -> Selection:
    trace, events = index.trace, _gpu_events(index, wanted)
    gpu = _cut(trace, events, wanted.window)
    period = _host_period(trace, gpu, wanted)
    rows = index.host.touching(period)
    rows = rows[_of_detail(index, rows, gpu, wanted.detail) & ~_strays(index, rows, gpu, wanted.steps)]
    host = trace.host.take(rows)
    host = host.replace(args=np.where(np.isin(rows, _partial_ops(index, events, gpu)), NONE, host.args))
    with_host = wanted.detail in ("ops", "stacks")
    return Selection(
        trace,
        _clipped(host, period),
        gpu,
        trace.recording.memory.take(index.memory.touching(period) if with_host else rows[:0]),
        trace.recording.syncs.take(index.syncs(host.correlation) if with_host else rows[:0]),
        _backward_nodes(trace, rows),
    )


def _gpu_events(index: RowIndex, wanted: Wanted) -> Ints:
    rows, gpu, (low, high) = index.events(wanted.steps), index.trace.gpu, wanted.window
    chosen = (gpu.start[rows] < high) & ((gpu.end[rows] > low) | (gpu.start[rows] >= low))
    if wanted.device is not None:
        chosen &= gpu.device[rows] == wanted.device
    if wanted.detail == "collectives":
        chosen &= gpu.communication[rows]
    rows = rows[chosen]
    # Early events are known by the work that follows them, so in a part of a trace they would come to count.
    return rows if len(rows) == len(gpu) else rows[~gpu.early[rows]]


def _cut(trace: Trace, events: Ints, window: tuple[int, int]) -> GpuEvents:
    gpu = trace.gpu.take(events)
    gpu = gpu.replace(start=np.maximum(gpu.start, window[0]), end=np.minimum(gpu.end, window[1]))
    if trace.metadata.format not in FORMATS_WITH_EARLY_EVENTS:
        return gpu
    # An event whose launch was lost must not pass for an early one, now that it may come first.
    return gpu.replace(correlation=np.where(find_early(gpu, gpu.launch) & ~gpu.early, 0, gpu.correlation))


def _host_period(trace: Trace, gpu: GpuEvents, wanted: Wanted) -> Intervals:
    """Each run of chosen steps from end to end; a window reaches back to the launches of its work."""
    host, (low, high) = trace.host, wanted.window
    sites = np.concatenate([gpu.launch[gpu.launch >= 0], gpu.op[gpu.op >= 0]])
    period = Intervals.between(int(host.start[sites].min(initial=low)), int(host.end[sites].max(initial=high)))
    if wanted.steps is None:
        return period
    edges = np.flatnonzero(np.diff(wanted.steps, prepend=False, append=False))
    first, last = trace.steps.span[edges[::2]], trace.steps.span[edges[1::2] - 1]
    launched = Intervals.union(host.start[sites], host.start[sites] + 1)  # a step owns a launch at its very end
    return (period & Intervals.union(host.start[first], host.end[last])) | launched


def _of_detail(index: RowIndex, rows: Ints, gpu: GpuEvents, detail: Detail) -> Mask:
    kind = index.trace.host.kind[rows]
    if detail in ("ops", "stacks"):
        return np.asarray((kind != HostKind.FRAME) | (detail == "stacks"))
    kept = [gpu.launch]
    ops = gpu.op if detail == "collectives" else gpu.op[:0]  # they hold the sizes that old kernels lack
    while len(ops := np.unique(ops[ops >= 0])):
        kept.append(ops)
        ops = index.trace.layer(HostKind.OP).parent_of(ops)
    marks: Mask = (kind == HostKind.ANNOTATION) | (index.step_marked[rows] >= 0)
    return marks | np.isin(rows, np.concatenate(kept))


def _strays(index: RowIndex, rows: Ints, gpu: GpuEvents, steps: Mask | None) -> Mask:
    """Launches whose work is left out, which would read as lost records, and the marks of other steps."""
    strays: Mask = index.is_launch[rows] & ~np.isin(rows, gpu.launch)
    return strays if steps is None else strays | ~lookup(steps, index.step_marked[rows], True)


def _partial_ops(index: RowIndex, events: Ints, gpu: GpuEvents) -> Ints:
    """An op that keeps only part of its GPU time loses its shapes, or it would seem to run faster than it did."""
    whole = index.trace.gpu
    if len(gpu) == len(whole) and np.array_equal(gpu.end - gpu.start, whole.end - whole.start):
        return events[:0]
    costed = costed_ops(index.trace).op[events]
    groups = Groups.by(costed)
    ops, kept = costed[groups.first], groups.sum(work(gpu.start, gpu.end, gpu.communication))
    partial: Ints = ops[(kept > 0) & (kept < lookup(index.op_work, ops, 0))]
    return partial


def _clipped(host: HostSpans, period: Intervals) -> HostSpans:
    """Frames and ranges around the period end just outside it, and so stay around all that is in it."""
    if not len(period):
        return host
    outer = host.kind < HostKind.OP
    return host.replace(
        start=np.where(outer, np.maximum(host.start, period.start[0] - 1), host.start),
        end=np.where(outer, np.minimum(host.end, max(period.end[-1], host.end[~outer].max(initial=0))), host.end),
    )


def _backward_nodes(trace: Trace, rows: Ints) -> Ints:
    host = trace.host
    ops = rows[host.forward[rows] >= 0]
    ops = ops[np.isin(host.forward[ops], rows)]
    outermost: Ints = ops[lookup(host.forward, trace.layer(HostKind.OP).parent_of(ops)) != host.forward[ops]]
    return outermost
