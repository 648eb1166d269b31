"""The threads that feed the GPUs, and their spans as sets of instants."""

import numpy as np

from tracelens_mcp.engine.analyses.host_time.waits import BlockingCalls, WaitKind, blocking_calls
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.tables import GpuKind
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View


@memoised
def launching_threads(trace: Trace) -> Ints:
    """Those that run the steps or launch kernels, the main one first. One that only copies works in the background."""
    gpu, thread = trace.gpu, trace.host.thread
    linked = gpu.launch >= 0
    kernels = linked & (gpu.kind == GpuKind.KERNEL)
    threads: Ints = thread[np.concatenate([trace.steps.span, gpu.launch[kernels if kernels.any() else linked]])]
    return threads[np.sort(Groups.by(threads).first)]


@memoised
def driving_threads(view: View) -> Ints:
    """Those that take turns at the main work: the steps', autograd's, and the one with the most launches.

    Any other runs beside them, and holds up only what it launches itself.
    """
    trace, launch = view.trace, view.gpu.launch
    threads, backward = trace.host.thread[launch[launch >= 0]], view.gpu.backward[launch >= 0]
    busiest = np.bincount(threads, minlength=1).argmax()
    return np.unique(np.concatenate([[busiest], threads[backward], trace.host.thread[trace.steps.span]]))


def on_launching_threads(trace: Trace, rows: Ints) -> Ints:
    return on_threads(trace, rows, launching_threads(trace))


def on_threads(trace: Trace, rows: Ints, threads: Ints) -> Ints:
    return rows[np.isin(trace.host.thread[rows], threads) & ~trace.host.captured[rows]]


def time_of(trace: Trace, rows: Ints) -> Intervals:
    return Intervals.union(trace.host.start[rows], trace.host.end[rows])


@memoised
def waits_of(trace: Trace) -> BlockingCalls:
    """The launching threads' synchronisations and blocking copies. Frees count as allocation instead."""
    calls = blocking_calls(trace)
    return calls.take((calls.kind != WaitKind.FREE) & np.isin(trace.host.thread[calls.row], launching_threads(trace)))


@memoised
def any_gpu_busy(trace: Trace) -> Intervals:
    return Intervals.union(trace.gpu.start, trace.gpu.end)
