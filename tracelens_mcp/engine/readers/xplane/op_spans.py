"""Host spans for HLO instructions, which the profiler does not record: an op, its name scope and its source line.

One op span stands for one execution, however many kernels that takes, so that its FLOPs count once.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tracelens_mcp.engine.readers.assembly import Assembly
from tracelens_mcp.engine.readers.distinct import map_distinct
from tracelens_mcp.engine.readers.xplane.ops import Op
from tracelens_mcp.engine.trace.arrays import first_match, occurrence
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.tables import GpuEvents, HostKind, HostSpans, Thread


def add_op_spans(
    assembly: Assembly, host: HostSpans, gpu: GpuEvents, op_of_event: Ints, ops: Sequence[Op], scope_range: Ints
) -> None:
    """Adds `host` and `gpu` to the assembly, with the new spans. An event shares its external id with its op."""
    rows = np.flatnonzero(op_of_event != NONE)
    rows = rows[np.lexsort((gpu.start[rows], gpu.correlation[rows], gpu.device[rows]))]
    begins = _begins_execution(ops, op_of_event[rows], gpu.device[rows], gpu.name[rows], scope_range[rows])
    first, last = rows[begins], rows[np.roll(begins, -1)]
    calls = np.flatnonzero(host.correlation > 0)
    launch = lookup(calls, first_match(host.correlation[calls], gpu.correlation))
    spans = _around_launches(host, launch[first], launch[last])
    if (unlaunched := launch[first] == NONE).any():
        lanes = map_distinct(
            lambda *lane: assembly.threads[Thread("XLA ops", "GPU {}, stream {}".format(*lane))],
            gpu.device[first],
            gpu.stream[first],
        )
        spans = spans.replace(
            start=np.where(unlaunched, gpu.start[first], spans.start),
            end=np.where(unlaunched, gpu.end[last], spans.end),
            thread=np.where(unlaunched, lanes, spans.thread),
        )
    external_id = np.full(len(gpu), NONE)
    external_id[rows] = np.cumsum(begins)
    correlation = np.where((launch == NONE) & (external_id != NONE), NONE, gpu.correlation)
    assembly.add(0, gpu.replace(external_id=external_id, correlation=correlation))
    assembly.add(0, host)
    pools = np.array([(op.name, op.args, op.scope, op.source) for op in ops], np.int32).reshape(-1, 4)
    name, args, scope, source = pools[op_of_event[first]].T
    assembly.add(0, spans.replace(kind=HostKind.OP, name=name, args=args, external_id=external_id[first]))
    for kind, names in ((HostKind.MODULE, scope), (HostKind.FRAME, source)):
        assembly.add(0, spans.replace(kind=kind, name=names).take(names != NONE))


def _begins_execution(ops: Sequence[Op], op: Ints, device: Ints, kernel: Ints, scope_range: Ints) -> Mask:
    """Over events in launch order. An op that can run twice in a row starts again where its first kernel recurs."""
    begins = np.ones(len(op), np.bool_)
    begins[1:] = (np.diff(op) != 0) | (np.diff(device) != 0) | (np.diff(scope_range) != 0)
    neighbours = Counter(ops[index].neighbourhood for index in np.unique(op).tolist())
    is_alone = np.array([neighbours[one.neighbourhood] == 1 for one in ops], np.bool_)
    is_fusion = np.array([one.instruction is not None and one.instruction.opcode == "fusion" for one in ops], np.bool_)
    can_repeat = is_fusion[op] | (is_alone[op] & (scope_range == NONE))
    begins |= can_repeat & (kernel == kernel[begins][np.cumsum(begins) - 1])
    return begins


def _around_launches(host: HostSpans, first: Ints, last: Ints) -> HostSpans:
    """From an execution's first launch to its last. The executions of one graph launch take a slice of it each."""
    thread, start, end = (lookup(values, first) for values in (host.thread, host.start, host.end))
    sharing = np.bincount(first + 1)[first + 1]
    width = (end - start) // sharing
    start = start + occurrence(first) * width
    is_one_stretch = (sharing == 1) & (lookup(host.thread, last) == thread)
    end = np.where(is_one_stretch, np.maximum(end, lookup(host.end, last)), start + width)
    return HostSpans.of(start=start, end=end, thread=thread)
