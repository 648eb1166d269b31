"""Works out a typical step: the steady steps in scope, each kind weighted by its share of the job's real cycle."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tracelens_mcp.engine.analyses.shared.idle_causes import idle_by_cause
from tracelens_mcp.engine.analyses.shared.step_timing import behind_earlier_work, step_times_of
from tracelens_mcp.engine.analyses.shared.timeline import steady_steps_of, whole_device
from tracelens_mcp.engine.analyses.shared.wall_time import wall_steps
from tracelens_mcp.engine.results.steps import StepKind
from tracelens_mcp.engine.results.terms import StepSource
from tracelens_mcp.engine.trace.arrays import Groups, first_match
from tracelens_mcp.engine.trace.columns import NONE, Floats, Ints, Mask
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.steps import updating_steps
from tracelens_mcp.engine.trace.view import View


@dataclass(frozen=True, eq=False)
class StepCycle:
    """A scope's steps, and how much each counts towards a typical one. Arrays have one entry for each step."""

    source: StepSource
    row: Ints
    """Of `Trace.steps`; NONE where the whole scope stands for one step."""
    start: Ints
    end: Ints
    wall_ns: Ints
    """From start to end, less any wait for work from before the recording."""
    steady: Mask
    kind: NDArray[np.str_]
    """A `StepKind`. Steps of one kind should take about the same time."""
    weight: Floats
    """The weights sum to 1. Only steady steps have any, unless the scope holds none."""
    of_event: Ints
    """For each of the view's events, the position of its step in these arrays, or NONE."""

    def __len__(self) -> int:
        return len(self.row)

    def typical(self, per_step: ArrayLike) -> float:
        """Turn one value for each step into that of a typical step."""
        return float(self.weight @ np.asarray(per_step, np.float64))

    @property
    def step_us(self) -> float | None:
        """The wall time of a typical step as recorded, or None in a scope that holds nothing."""
        return round(self.typical(self.wall_ns)) / 1000 if len(self) else None

    @property
    def shares(self) -> dict[str, float]:
        """Each kind's share of the steps in the real cycle."""
        return {kind: float(self.weight[self.kind == kind].sum()) for kind in np.unique(self.kind).tolist()}


@memoised
def step_cycle(view: View) -> StepCycle:
    """Return the scope's steps, weighted for a typical step."""
    steps = wall_steps(view)
    wall_ns = steps.end - steps.start - backlog(view).overlap(steps.start, steps.end)
    source: StepSource
    of_event: Ints
    if (steps.row == NONE).all():
        source, of_event = "whole_trace", np.zeros(len(view), np.int64)
        steady, kind, weight = np.ones(len(steps), np.bool_), np.full(len(steps), "plain"), np.ones(len(steps))
    else:
        source, of_event = view.trace.steps.source, first_match(steps.row, view.gpu.step)
        steady, kind = steady_steps_of(view)[steps.row], step_kinds(view)[steps.row]
        weight = _weights(view, steps.row, steady if steady.any() else ~steady)
    return StepCycle(
        source=source,
        row=steps.row,
        start=steps.start,
        end=steps.end,
        wall_ns=wall_ns,
        steady=steady,
        kind=kind,
        weight=weight,
        of_event=of_event,
    )


def in_a_step_us(view: View, time: Intervals | None) -> float:
    """Measure how much of this time lies in the typical step."""
    cycle = step_cycle(view)
    return cycle.typical(time.overlap(cycle.start, cycle.end)) / 1000 if time and cycle.step_us else 0


@memoised
def step_kinds(view: View) -> NDArray[np.str_]:
    """Give each of the trace's steps its kind: a server's phase, or whether it updates the weights."""
    kinds: list[StepKind] = [
        (batch and batch.phase) or ("update" if updates else "plain")
        for batch, updates in zip(view.trace.serving_steps(), updating_steps(view.trace).tolist(), strict=True)
    ]
    return np.array(kinds, np.str_)


def _weights(view: View, rows: Ints, counted: Mask) -> Floats:
    """Weight the counted steps so that each kind has its share of the cycle, split evenly among its steps."""
    kinds, cycle = step_kinds(view)[rows[counted]], _whole_cycles(view)
    alike = Groups.by(np.unique(kinds, return_inverse=True)[1])
    in_cycle = np.array([np.count_nonzero(cycle == kind) for kind in kinds[alike.first]])
    shares = in_cycle if in_cycle.all() else alike.sizes()
    weight = np.zeros(len(rows))
    weight[counted] = (shares / shares.sum() / alike.sizes())[alike.of_row]
    return weight


def _whole_cycles(view: View) -> NDArray[np.str_]:
    """Return the kinds of the steps in whole cycles, wherever the recording began and ended.

    A cycle runs from one optimizer update to the next, or from one stretch of prefill to the next. With only one
    update, it is the shortest cycle that the trace allows. With under two prefills, it is all the steady steps.
    """
    kinds = step_kinds(view)
    updates = np.flatnonzero(kinds == "update")
    if len(updates) > 1:
        return kinds[updates[0] : updates[-1]]
    if len(updates):
        return max(kinds[: updates[0] + 1], kinds[updates[0] :], key=len)
    kinds = kinds[steady_steps_of(view)]
    prefills = np.flatnonzero((kinds[:-1] == "decode") & (kinds[1:] != "decode")) + 1
    return kinds[prefills[0] : prefills[-1]] if len(prefills) > 1 else kinds


@memoised
def backlog(view: View) -> Intervals:
    """Return when the GPU was on work from before the recording.

    Unrecorded work in the first step is earlier work too. Later, or with records dropped, it may be a step's own.
    """
    behind, times = behind_earlier_work(view), step_times_of(view)
    if not times.events.any() or any(notice.code == "missing_gpu_records" for notice in view.notices):
        return behind
    first_step_end = int(times.end[times.events > 0][0])
    return behind | (unrecorded_work(view) & Intervals.between(0, first_step_end))


def unrecorded_work(view: View) -> Intervals:
    """Return when the view's GPU ran work that the trace does not hold."""
    return idle_by_cause(whole_device(view)).get("unrecorded_work", Intervals.between(0, 0))
