"""Estimates how much of the host's recorded time torch.profiler itself took.

The profiler works at the start and the end of every span. So a thread's time is cut at each of those edges, and every
*stretch* between two edges is charged a multiple of its length, by what bounds it. That scales the cost to the speed of
the host that recorded the trace. A long stretch is the program's own work, and counts only up to a few *units*.

The unit is the usual time from an ATen op's start to that of the first op inside it. Nearly all of that is the
profiler's, so it grows with a slower host, an older PyTorch and `record_shapes` just as the cost does.
"""

import bisect
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tracelens_mcp.engine.analyses.shared.host_threads import driving_threads, intervals_of
from tracelens_mcp.engine.analyses.shared.host_time import activity_rows
from tracelens_mcp.engine.catalogue.ops import is_aten
from tracelens_mcp.engine.trace.arrays import named
from tracelens_mcp.engine.trace.columns import Floats, Ints
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View


class Stretch(IntEnum):
    """What lies between two consecutive edges of a thread's spans."""

    NESTING = 0  # from an op's start to that of the first op inside it
    BETWEEN_OPS = 1  # from an op's end to the next one's start
    PYTHON = 2  # a Python call begins or ends at both edges
    BINDING = 3  # between Python and an op, where arguments are parsed and results wrapped
    API_CALL = 4
    OTHER = 5


class _Edge(IntEnum):
    """What starts or ends at one edge of a span. At the same instant, the lower comes first."""

    API_END = 0
    OP_END = 1
    PYTHON = 2
    ANNOTATION = 3
    OP_START = 4
    API_START = 5


_EDGE_BITS = 3
_BLOCK_SPANS = 2**15  # cut at a time, so that the working arrays stay in the processor's cache
_EDGES_BY_KIND = {
    HostKind.ANNOTATION: (_Edge.ANNOTATION, _Edge.ANNOTATION),
    HostKind.FRAME: (_Edge.PYTHON, _Edge.PYTHON),
    HostKind.MODULE: (_Edge.PYTHON, _Edge.PYTHON),
    HostKind.OP: (_Edge.OP_START, _Edge.OP_END),
    HostKind.API: (_Edge.API_START, _Edge.API_END),
}

# The profiler's cost, as a multiple of a stretch. All but API_CALL were fitted with PyTorch 2.13 on a CPU, by
# benchmarks/profiler_cost/fit.py. An op is recorded just before its start; factors exceed 1 as its end costs too.
# A CPU has no CUPTI or roctracer, so API_CALL is an assumption: a quarter of a call, which makes 1 to 2 µs a launch.
COST_FACTORS = {
    Stretch.NESTING: 1.3,
    Stretch.BETWEEN_OPS: 1.23,
    Stretch.PYTHON: 0.57,
    Stretch.BINDING: 0.63,
    Stretch.API_CALL: 0.25,
    Stretch.OTHER: 0.0,
}
MEMORY_EVENT_UNITS = 0.15  # The cost of recording an allocation or a free, fitted with them.
# How much of a stretch counts, chosen by cross-validation. The program's own code runs between ops and in bindings, so
# only their first units are the profiler's. Without these limits, ops that C++ calls in a row were charged too little.
LONG_STRETCH_UNITS = 8
MAX_UNITS = dict.fromkeys(Stretch, LONG_STRETCH_UNITS) | {Stretch.BETWEEN_OPS: 1, Stretch.BINDING: 2}
SAME_CODE_SHARE = 0.02  # Steps that run the same code have as many spans, give or take the profiler's own few.
MAX_PROFILER_SHARE = 0.9  # Of the host's work between two launches, as the recorded code took some time too.

UNIT_PERCENTILE = 75  # Longer delays than this are ops that do work of their own before they call another.
MIN_UNIT_SAMPLES = 20  # With fewer nested ops, a few slow first calls would set the unit.
MAX_UNIT_NS = 30_000  # Twice that of the slowest profiler seen, PyTorch 1.9 with stacks. More is the ops' own work.
DEFAULT_UNIT_NS = 650  # Where none can be measured: about the median of the recordings that the factors were fitted to.


class Stretches(NamedTuple):
    """Consecutive stretches of a thread: each one's end, `Stretch` kind, length, and the nanoseconds that count."""

    end: Ints
    kind: Ints
    length_ns: Ints
    counted_ns: Floats


class _Totals(NamedTuple):
    """Sums over the stretches that have ended by each of some times."""

    stretches: Floats
    cost_ns: Floats
    short_ns: Floats
    """Their time, as far as `LONG_STRETCH_UNITS` of each."""


def why_cost_is_unknown(trace: Trace) -> str | None:
    """Say why the profiler's cost cannot be estimated for this trace, or return None if it can."""
    if not trace.metadata.capabilities.has_calibrated_cost:
        return f"Only torch.profiler's cost has been calibrated, and this trace's format is {trace.metadata.format}."
    if not (trace.gpu.launch >= 0).any() and (len(trace.gpu) or not trace.has(HostKind.OP)):
        return "The trace does not hold the host's ops or launches, from which the profiler's cost is estimated."
    return None


def profiler_cost_before(view: View, times: Ints) -> Floats:
    """Return the nanoseconds that the profiler had cost the threads that drive the view's steps, by each time."""
    trace = view.trace
    cost = intervals_of(trace, activity_rows(trace)["profiler"]).covered_before(times).astype(np.float64)
    for thread in _working_threads(view).tolist():
        cost += _thread_cost_before(trace, thread, times)
        cost += MEMORY_EVENT_UNITS * memory_units(trace, thread, times)
    return cost


def memory_units(trace: Trace, thread: int, times: Ints) -> Floats:
    """Count a thread's memory events before each time, at one unit each, in nanoseconds."""
    memory = trace.recording.memory
    return np.searchsorted(memory.time[memory.thread == thread], times).astype(np.float64) * unit_ns(trace)


@memoised
def unit_ns(trace: Trace) -> float:
    """Measure the usual time from an ATen op's start to that of the first op inside it."""
    host = trace.host
    is_op = (host.kind == HostKind.OP) & ~host.captured
    outer = np.flatnonzero(is_op[:-1] & is_op[1:])
    outer = outer[host.parent[outer + 1] == outer]
    outer = outer[named(trace.names, host.name[outer], is_aten)]
    if len(outer) < MIN_UNIT_SAMPLES:
        return DEFAULT_UNIT_NS
    delays = np.sort(host.start[outer + 1] - host.start[outer])  # a mean, as old traces have whole microseconds
    unit = float(delays[: len(delays) * UNIT_PERCENTILE // 100].mean())
    return unit if unit <= MAX_UNIT_NS else DEFAULT_UNIT_NS


def stretches_of(trace: Trace, thread: int) -> Iterator[Stretches]:
    """Cut a thread's time at the edges of its spans, and yield the stretches a block at a time."""
    kinds = np.array([[_stretch_between(first, second) for second in _Edge] for first in _Edge], np.int8)
    most_ns = np.array([MAX_UNITS[each] for each in Stretch]) * float(unit_ns(trace))
    for edges in _edges_of(trace, thread):
        time, edge = edges >> _EDGE_BITS, edges.astype(np.int8) & (2**_EDGE_BITS - 1)
        kind, length = kinds.take(edge[:-1] * len(_Edge) + edge[1:]), np.diff(time)
        yield Stretches(time[1:], kind, length, np.minimum(length, most_ns.take(kind)))


def _edges_of(trace: Trace, thread: int) -> Iterator[Ints]:
    """Yield a thread's edges in time order, in blocks of which each begins with the last edge of the one before.

    An edge is its time, with its kind in the low bits. So a plain sort does, which is far faster than argsort.
    """
    host = trace.host
    opening, closing = np.array([_EDGES_BY_KIND[kind] for kind in HostKind], np.int8).T
    low, high = bisect.bisect_left(host.thread, thread), bisect.bisect_right(host.thread, thread)
    carried = np.empty(0, np.int64)
    for first in range(low, high, _BLOCK_SPANS):
        rows = slice(first, min(first + _BLOCK_SPANS, high))
        own, kind = ~host.captured[rows], host.kind[rows]
        starts = host.start[rows] << _EDGE_BITS | opening.take(kind)
        ends = host.end[rows] << _EDGE_BITS | closing.take(kind)
        # Starts are in order and ends nearly so, which the stable sort, a merge of runs, gains from eightfold.
        edges = np.sort(np.concatenate([carried, starts[own], ends[own]]), kind="stable")
        # Spans are in the order of their starts, so no later block has an edge before the next span's.
        settled = np.searchsorted(edges, host.start[rows.stop] << _EDGE_BITS) if rows.stop < high else len(edges)
        carried = edges[max(settled - 1, 0) :]
        if settled > 1:
            yield edges[:settled]


def _stretch_between(first: _Edge, second: _Edge) -> Stretch:
    if _Edge.PYTHON in (first, second):
        return Stretch.PYTHON if first == second else Stretch.BINDING
    if first == _Edge.API_START:
        return Stretch.API_CALL
    if second == _Edge.OP_START and first in (_Edge.OP_START, _Edge.OP_END):
        return Stretch.NESTING if first == _Edge.OP_START else Stretch.BETWEEN_OPS
    return Stretch.OTHER


def _thread_cost_before(trace: Trace, thread: int, times: Ints) -> Floats:
    """Sum the cost of a thread's stretches that have ended by each time."""
    steps = trace.steps
    totals = _totals_before(trace, thread, np.concatenate([steps.start, steps.end, times]))
    at_start, at_end, wanted = (_Totals(*part) for part in np.split(totals, [len(steps), 2 * len(steps)], axis=1))
    if len(steps) < 2:
        return wanted.cost_ns
    share = _first_step_excess(_Totals(*np.subtract(at_end, at_start)))
    in_first_step = wanted.short_ns.clip(at_start.short_ns[0], at_end.short_ns[0]) - at_start.short_ns[0]
    cost: Floats = wanted.cost_ns + share * in_first_step
    return cost


def _totals_before(trace: Trace, thread: int, times: Ints) -> Floats:
    """Return the rows of `_Totals`, with a column for each time, in one pass over the thread's stretches."""
    factors, long_ns = np.array([COST_FACTORS[kind] for kind in Stretch]), LONG_STRETCH_UNITS * unit_ns(trace)
    order = np.argsort(times, kind="stable")
    times, totals = times[order], np.empty((len(_Totals._fields), len(times)))
    so_far, answered = np.zeros((len(totals), 1)), 0
    for block in stretches_of(trace, thread):
        due = slice(answered, int(np.searchsorted(times, block.end[-1])))
        ended = np.append(np.searchsorted(block.end, times[due], side="right"), len(block.end))
        summed = (factors.take(block.kind) * block.counted_ns, np.minimum(block.length_ns, long_ns))
        reached = so_far + np.array([ended, *(_sums_before(each, ended) for each in summed)])
        totals[:, order[due]], so_far, answered = reached[:, :-1], reached[:, -1:], due.stop
    totals[:, order[answered:]] = so_far
    return totals


def _sums_before(values: Floats, stops: Ints) -> Floats:
    """Sum the values before each of some rising stops, of which the last is their end. `cumsum` takes far longer."""
    bounds, which = np.unique(np.append(0, stops), return_inverse=True)
    return np.append(0, np.cumsum(np.add.reduceat(values, bounds[:-1])))[which[1:]]


def _first_step_excess(steps: _Totals) -> float:
    """Return the share of the first step's short stretches that they take beyond those of steps with the same code.

    The profiler is slower while it meets each function and op for the first time, above all with stacks.
    """
    counts, own_ns = steps.stretches, steps.short_ns - steps.cost_ns
    alike = np.abs(counts[1:] - counts[0]) <= SAME_CODE_SHARE * counts[0]
    if not counts[0] or not alike.any():
        return 0.0
    return float(max(own_ns[0] - np.median(own_ns[1:][alike]), 0) / max(steps.short_ns[0], 1))


def _working_threads(view: View) -> Ints:
    """Find the threads whose time is the step's. Without GPU work, that is the one with the most ops."""
    if len(view):
        return driving_threads(view)
    host = view.trace.host
    return np.array([np.bincount(host.thread[host.kind == HostKind.OP], minlength=1).argmax()])
