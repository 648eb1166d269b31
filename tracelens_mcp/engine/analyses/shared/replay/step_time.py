"""Predicts the time of a step once changes are made: as a second recording would show it, and without the profiler."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tracelens_mcp.engine.analyses.shared.profiler_cost import (
    MAX_PROFILER_SHARE,
    profiler_cost_before,
    why_cost_is_unknown,
)
from tracelens_mcp.engine.analyses.shared.replay.change import ReplayChange
from tracelens_mcp.engine.analyses.shared.replay.graph import graph_of
from tracelens_mcp.engine.analyses.shared.replay.solver import Replay, replays
from tracelens_mcp.engine.analyses.shared.replay.step_timer import SavedTime, step_timer_of
from tracelens_mcp.engine.analyses.shared.timeline import whole_device
from tracelens_mcp.engine.analyses.shared.typical_step import step_cycle
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.view import View

# The multiples of the estimated cost among which the one that matches a stopwatch is sought. Beyond the last, what is
# left of the difference is not the profiler's cost on the host.
TRIED_COST_SCALES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0)

Scenario = Sequence[ReplayChange]
"""Changes that are made together. Factors on the same work multiply."""


@dataclass(frozen=True)
class StepPrediction:
    """What a scenario does to the steps in scope."""

    step_us: float
    """The time of a typical step, as a second recording would show it."""
    unprofiled_step_us: float | None
    """As a stopwatch would show it. Where it is None, `unprofiled_step` says why."""
    wall_saving_us: float
    """How much sooner a second recording would be through the whole scope. Negative for a slow-down."""
    step_saving_pct: float
    """The share of a step that goes: without the profiler where that is known, and otherwise as recorded."""

    @property
    def stopwatch_us(self) -> float:
        """The step without the profiler where that is known, and otherwise as recorded."""
        return self.step_us if self.unprofiled_step_us is None else self.unprofiled_step_us


@dataclass(frozen=True)
class UnprofiledStep:
    """The time of a typical step without the profiler, or the reason why it is unknown."""

    step_us: float | None
    source: Literal["estimate", "stopwatch"] | None = None
    reason: str | None = None


class _Correction(NamedTuple):
    """How a replay is brought to the stopwatch times that a trace carries. Without any, it is left as it is."""

    cost_scale: float = 1.0
    """The multiple of the estimated cost that is taken out."""
    time_scale: float = 1.0
    """The factor on the step's time that makes up the rest."""


def predict_steps(view: View, scenarios: Sequence[Scenario]) -> list[StepPrediction]:
    """Predict the time of a step for each scenario. They are replayed together, which is far quicker than in turn."""
    changed = [scenario for scenario in scenarios if scenario] if len(view) else []
    if unprofiled_step(view).step_us:
        both = _saved(view, [each for scenario in changed for each in (scenario, without_profiler(view, scenario))])
        recorded, unprofiled = both[::2], both[1::2]
    else:
        recorded = unprofiled = _saved(view, changed)
    predictions = (_prediction(view, *saved) for saved in zip(recorded, unprofiled, strict=True))
    unchanged = StepPrediction(step_cycle(view).step_us or 0.0, unprofiled_step(view).step_us, 0.0, 0.0)
    return [next(predictions) if scenario and changed else unchanged for scenario in scenarios]


def predict_replayed_step(view: View, recorded: Replay, unprofiled: Replay) -> StepPrediction:
    """Predict the time of a step from the replays of a scenario, as it is and `without_profiler`."""
    timer = step_timer_of(view)
    return _prediction(view, timer.saved(recorded), timer.saved(unprofiled))


def without_profiler(view: View, scenario: Scenario) -> Scenario:
    """Add the removal of the profiler's cost to a scenario, where that cost is known."""
    if not unprofiled_step(view).step_us:
        return scenario
    cost_scale = _correction(whole_device(view)).cost_scale
    # Claims add up to a cap on the saving, which must leave room for the profiler's part and for no more.
    has_claims = any(change.claim_ns is not None for change in scenario)
    claim_ns = _saved_without_cost(view, cost_scale).wall if has_claims else None
    return [*scenario, ReplayChange(profiler_removed=cost_scale, claim_ns=claim_ns)]


def recorded_step_us(view: View, replay: Replay) -> float:
    """Return the time of a replay's typical step, as a second recording would show it."""
    return _step_after_us(view, step_timer_of(view).saved(replay))


def _step_after_us(view: View, saved: SavedTime) -> float:
    return round(max((step_cycle(view).step_us or 0.0) - saved.step / 1000, 0.0), 3)


def _prediction(view: View, recorded: SavedTime, unprofiled: SavedTime) -> StepPrediction:
    """Turn what a scenario saves, as recorded and without the profiler, into the times of a step."""
    step_us, predicted_us = step_cycle(view).step_us or 0.0, _step_after_us(view, recorded)
    if unprofiled_us := unprofiled_step(view).step_us:
        after_us = round(max(step_us - unprofiled.step / 1000, 0.0) * _correction(whole_device(view)).time_scale, 3)
        return StepPrediction(predicted_us, after_us, recorded.wall / 1000, 100 * (1 - after_us / unprofiled_us))
    return StepPrediction(
        predicted_us, None, recorded.wall / 1000, 100 * (1 - predicted_us / step_us) if step_us else 0.0
    )


@memoised
def unprofiled_step(view: View) -> UnprofiledStep:
    """Work out what a typical step takes without the profiler. Stopwatch times in the trace replace the estimate."""
    if not step_cycle(view).step_us:
        return UnprofiledStep(None, reason="The scope holds no step.")
    timed = _stopwatch_us(view) is not None
    if not timed and (reason := why_cost_is_unknown(view.trace)):
        return UnprofiledStep(None, reason=reason)
    correction = _correction(whole_device(view))
    step_us = _without_cost_us(view, correction.cost_scale)
    return UnprofiledStep(round(step_us * correction.time_scale, 3), "stopwatch" if timed else "estimate")


def _saved(view: View, scenarios: Sequence[Scenario]) -> list[SavedTime]:
    return [step_timer_of(view).saved(replay) for replay in replays(graph_of(view), scenarios)] if scenarios else []


@memoised
def _saved_without_cost(view: View, cost_scale: float) -> SavedTime:
    """Take this multiple of the profiler's estimated cost out of the recording."""
    if len(view):
        return _saved(view, [[ReplayChange(profiler_removed=cost_scale)]])[0]
    cycle = step_cycle(view)  # with no GPU to wait for, all that the profiler cost comes off the steps
    cost = profiler_cost_before(view, cycle.end) - profiler_cost_before(view, cycle.start)
    cost = np.minimum(cost_scale * cost, MAX_PROFILER_SHARE * cycle.wall_ns)
    return SavedTime(float(cost.sum()), cycle.typical(cost))


def _without_cost_us(view: View, cost_scale: float) -> float:
    return (step_cycle(view).step_us or 0.0) - _saved_without_cost(view, cost_scale).step / 1000


def _stopwatch_us(view: View) -> float | None:
    """Return the mean of the trace's stopwatch times, if it has any and has steps to set them against."""
    times = view.trace.metadata.stopwatch_step_us
    return statistics.fmean(times) if times and len(view.trace.steps) else None


@memoised
def _correction(whole: View) -> _Correction:
    """Find the correction under which the whole recording's typical step takes as long as its stopwatch says."""
    if (stopwatch_us := _stopwatch_us(whole)) is None:
        return _Correction()
    replayed_us = np.array([_without_cost_us(whole, scale) for scale in TRIED_COST_SCALES])
    if not replayed_us[-1] < stopwatch_us < replayed_us[0]:  # a GPU-bound step says nothing of the host's cost
        cost_scale = 1.0
    else:
        cost_scale = float(np.interp(-stopwatch_us, -replayed_us, TRIED_COST_SCALES))
    step_us = _without_cost_us(whole, cost_scale)
    return _Correction(cost_scale, stopwatch_us / step_us if step_us else 1.0)
