"""Each step's times and state. A scope chooses steps; it never cuts one."""

import numpy as np

from tracelens_mcp.engine.analyses.whole_device import steady_of, whole_device
from tracelens_mcp.engine.results.steps import State
from tracelens_mcp.engine.trace.columns import Floats, Ints, Mask
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.naming import is_optimizer_step, named
from tracelens_mcp.engine.trace.steps import StepTimes, step_at, step_times, whole_steps
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.view import View

OUTLIER_SHARE = 0.2  # an outlier is this far from the median of its peers,
OUTLIER_DEVIATIONS = 5  # and this many median absolute deviations
OUTLIER_PEERS = 3
QUEUED_NS = 1_000_000  # an idle GPU starts a launched kernel far sooner than this


@memoised
def times_of(view: View) -> StepTimes:
    return step_times(view.trace.recording, view.device_id)


@memoised
def steps_in_scope(view: View) -> Ints:
    times, (low, high) = times_of(view), view.window
    chosen = (times.start < high) & (times.end >= low + (low > 0))
    return np.flatnonzero(chosen if view.steps is None else chosen & view.steps)


@memoised
def deviation(view: View) -> Floats:
    """For an outlier, its distance from its peers' median as a share of that; 0 for any other step.

    Peers are the steady steps that do or do not run the optimizer. Of a server's only decode steps are alike enough.
    """
    durations, batches = times_of(view).end - times_of(view).start, view.trace.serving_steps()
    alike = steady_of(view) & np.array([batch is None or batch.phase == "decode" for batch in batches], np.bool_)
    deviations = np.zeros(len(durations))
    for peers in (alike & optimising(view), alike & ~optimising(view)):
        if peers.sum() >= OUTLIER_PEERS:
            usual = max(float(np.median(durations[peers])), 1)
            distance = np.abs(durations[peers] - usual)
            far = distance > max(OUTLIER_SHARE * usual, OUTLIER_DEVIATIONS * float(np.median(distance)))
            deviations[peers] = far * distance / usual
    return deviations


@memoised
def optimising(view: View) -> Mask:
    """The steps that run a PyTorch optimizer."""
    trace, host = view.trace, view.trace.host
    ranges = np.flatnonzero(host.kind == HostKind.ANNOTATION)
    ranges = ranges[named(trace.names, host.name[ranges], is_optimizer_step)]
    return np.isin(np.arange(len(trace.steps)), step_at(host, trace.steps, host.start[ranges]))


def state_of(view: View, step: int) -> State:
    if steady_of(view)[step]:
        return "outlier" if deviation(view)[step] else "steady"
    if view.trace.serving_steps()[step]:
        return "light_load"
    return "partial" if step in _partial_steps(view) else "warm_up"


@memoised
def _partial_steps(view: View) -> frozenset[int]:
    return frozenset(np.flatnonzero(~whole_steps(times_of(view))).tolist())


def busy_ns(view: View, steps: Ints, *, compute_only: bool = False) -> list[int]:
    whole = whole_device(view)
    events = np.flatnonzero(whole.computation) if compute_only else np.arange(len(whole))
    events = events[np.argsort(whole.gpu.step[events], kind="stable")]
    low, high = (np.searchsorted(whole.gpu.step[events], edge) for edge in (steps, steps + 1))
    owned = (events[first:stop] for first, stop in zip(low.tolist(), high.tolist(), strict=True))
    return [Intervals.union(whole.gpu.start[own], whole.gpu.end[own]).total for own in owned]


def outside_span(view: View) -> tuple[Intervals, int]:
    """The time of the steps with GPU work that lies outside the GPU span, and their whole time."""
    times, steps = times_of(view), steps_in_scope(view)
    steps = steps[times.events[steps] > 0]
    running = Intervals.union(times.start[steps], times.end[steps]) & Intervals.between(*view.window)
    return running - view.span, running.total


def behind_earlier_work(view: View) -> Intervals:
    """When the GPU was still on work from before the recording: early events, or none while the first launch waited."""
    gpu, whole = view.trace.gpu, whole_device(view)
    until = int(gpu.end[gpu.early & (gpu.device == view.device_id)].max(initial=0))
    if len(whole) and (launch := int(whole.gpu.launch[0])) >= 0:
        began = int(whole.gpu.start[0])
        until = max(until, began) if began - view.trace.host.end[launch] >= QUEUED_NS else until
    return Intervals.between(0, until)  # that work was queued already, so it ran from the start without a pause
