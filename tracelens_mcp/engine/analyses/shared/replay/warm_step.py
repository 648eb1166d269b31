"""Predicts the time of a step without its warm-up, for a recording in which no step is free of that."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracelens_mcp.engine.analyses.shared.idle_causes import idle_by_cause
from tracelens_mcp.engine.analyses.shared.replay.change import ReplayChange
from tracelens_mcp.engine.analyses.shared.replay.step_time import Scenario, StepPrediction
from tracelens_mcp.engine.analyses.shared.typical_step import in_a_step_us, step_cycle
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.view import View

_NOTICEABLE_SHARE = 0.05  # of a step; with less warm-up, percentages hardly differ from a warm step's


class _WarmUp(NamedTuple):
    """The warm-up in a typical step, and the change that takes it out of a replay."""

    time_us: float
    removal: ReplayChange


def warm_steps_us(
    view: View, scenarios: Sequence[Scenario], predict: Callable[[Sequence[Scenario]], list[StepPrediction]]
) -> list[float] | None:
    """Predict the step as it is and then in each scenario, without warm-up and, where known, the profiler's cost.

    Return None if a typical step holds no warm-up worth taking out.
    """
    if (warm_up := _warm_up_of(view)) is None:
        return None
    warm = predict([[*changes, warm_up.removal] for changes in ([], *scenarios)])
    # The replay shortens only the host's work. Warm-up inside a launch or a blocking call stays in it.
    left_us = max(warm_up.time_us - ((step_cycle(view).step_us or 0) - warm[0].step_us), 0)
    return [round(max(step.stopwatch_us - left_us, 0), 3) for step in warm]


@memoised
def _warm_up_of(view: View) -> _WarmUp | None:
    idle = idle_by_cause(view).get("warm_up")
    time_us = in_a_step_us(view, idle)
    if not time_us or time_us < _NOTICEABLE_SHARE * (step_cycle(view).step_us or 0):
        return None
    return _WarmUp(time_us, ReplayChange(host=idle, host_factor=0))
