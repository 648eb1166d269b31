"""The rows of one rank that go into a file."""

from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.workload.op_calls import costed_ops
from tracelens_mcp.engine.results.export import Detail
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


def select(trace: Trace, wanted: Wanted) -> Selection:
    events = _gpu_events(trace, wanted)
    gpu = _cut(trace, events, wanted.window)
    period = _host_period(trace, gpu, wanted)
    spans = _touching(period, trace.host.start, trace.host.end)
    spans &= _of_detail(trace, gpu, wanted.detail) & ~_strays(trace, gpu, wanted.steps)
    rows = np.flatnonzero(spans)
    host = trace.host.take(rows)
    host = host.replace(args=np.where(np.isin(rows, _partial_ops(trace, events, gpu)), NONE, host.args))
    memory, syncs = trace.recording.memory, trace.recording.syncs
    with_host = wanted.detail in ("ops", "stacks")
    return Selection(
        trace,
        _clipped(host, period),
        gpu,
        memory.take(with_host & _touching(period, memory.time, memory.time)),
        syncs.take(with_host & np.isin(syncs.correlation, host.correlation)),
        _backward_nodes(trace, spans),
    )


def _gpu_events(trace: Trace, wanted: Wanted) -> Mask:
    gpu, (low, high) = trace.gpu, wanted.window
    chosen: Mask = (gpu.start < high) & ((gpu.end > low) | (gpu.start >= low))
    if wanted.device is not None:
        chosen &= gpu.device == wanted.device
    if wanted.steps is not None:
        chosen &= lookup(wanted.steps, gpu.step, False)
    if wanted.detail == "collectives":
        chosen &= gpu.communication
    # Early events are known by the work that follows them, so in a part of a trace they would come to count.
    return chosen if chosen.all() else chosen & ~gpu.early


def _cut(trace: Trace, events: Mask, window: tuple[int, int]) -> GpuEvents:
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


def _touching(period: Intervals, start: Ints, end: Ints) -> Mask:
    """Splitting asks this once for every step, so two comparisons rule out most rows first."""
    near: Mask = (start < period.end.max(initial=ALL_TIME[0])) & (end >= period.start.min(initial=ALL_TIME[1]))
    near[near] = period.overlap(start[near], np.maximum(end[near], start[near] + 1)) > 0
    return near


def _of_detail(trace: Trace, gpu: GpuEvents, detail: Detail) -> Mask:
    kind = trace.host.kind
    if detail in ("ops", "stacks"):
        return np.asarray((kind != HostKind.FRAME) | (detail == "stacks"))
    kept: Mask = kind == HostKind.ANNOTATION
    kept[trace.steps.span] = True
    kept[gpu.launch[gpu.launch >= 0]] = True
    ops = gpu.op if detail == "collectives" else gpu.op[:0]  # they hold the sizes that old kernels lack
    while len(ops := np.unique(ops[ops >= 0])):
        kept[ops] = True
        ops = trace.layer(HostKind.OP).parent_of(ops)
    return kept


def _strays(trace: Trace, gpu: GpuEvents, steps: Mask | None) -> Mask:
    """Launches whose work is left out, which would read as lost records, and the marks of other steps."""
    strays = np.zeros(len(trace.host), np.bool_)
    strays[trace.gpu.launch[trace.gpu.launch >= 0]] = True
    strays[gpu.launch[gpu.launch >= 0]] = False
    if steps is not None:
        strays[trace.steps.span[~steps]] = True
    return strays


def _partial_ops(trace: Trace, events: Mask, gpu: GpuEvents) -> Ints:
    """An op that keeps only part of its GPU time loses its shapes, or it would seem to run faster than it did."""
    whole = trace.gpu.end - trace.gpu.start
    shortened = ~events & ~trace.gpu.communication
    shortened[events] = gpu.end - gpu.start < whole[events]
    if not shortened.any():
        return gpu.op[:0]
    costed = costed_ops(trace).op
    kept = costed[events & ~trace.gpu.communication]
    return kept[np.isin(kept, costed[shortened], kind="table")]


def _clipped(host: HostSpans, period: Intervals) -> HostSpans:
    """Frames and ranges around the period end just outside it, and so stay around all that is in it."""
    if not len(period):
        return host
    outer = host.kind < HostKind.OP
    return host.replace(
        start=np.where(outer, np.maximum(host.start, period.start[0] - 1), host.start),
        end=np.where(outer, np.minimum(host.end, max(period.end[-1], host.end[~outer].max(initial=0))), host.end),
    )


def _backward_nodes(trace: Trace, spans: Mask) -> Ints:
    host = trace.host
    ops = np.flatnonzero(spans)
    ops = ops[lookup(spans, host.forward[ops], False)]
    outermost: Ints = ops[lookup(host.forward, trace.layer(HostKind.OP).parent_of(ops)) != host.forward[ops]]
    return outermost
