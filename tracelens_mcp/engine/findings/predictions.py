"""Predicts the step that users will see once sets of findings are fixed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tracelens_mcp.engine.analyses.shared.replay.change import ReplayChange
from tracelens_mcp.engine.analyses.shared.replay.step_time import Scenario, StepPrediction, predict_steps
from tracelens_mcp.engine.analyses.shared.replay.warm_step import warm_steps_us
from tracelens_mcp.engine.findings.finding import Finding
from tracelens_mcp.engine.trace.view import View


@dataclass(frozen=True)
class Prediction(StepPrediction):
    """A step with some findings fixed. Its `step_saving_pct` is of the unchanged `real_step_us`."""

    warm_step_us: float | None
    """The step without its warm-up, and without the profiler where that is known. None if it holds no warm-up."""

    @property
    def real_step_us(self) -> float:
        """The time that users will see: with neither warm-up nor the profiler, as far as those are known."""
        return self.stopwatch_us if self.warm_step_us is None else self.warm_step_us


class Replays:
    """Predicts the step with sets of findings fixed. No set is replayed twice."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._known: dict[frozenset[Finding], Prediction] = {}
        self._steps: dict[tuple[frozenset[ReplayChange], bool], StepPrediction] = {}

    def predict(self, scenarios: Sequence[Sequence[Finding]]) -> list[Prediction]:
        """Predict the step for each set of findings. Those without a saving change nothing."""
        scored = list(map(_scored, scenarios))
        if new := {frozenset(findings): findings for findings in scored if frozenset(findings) not in self._known}:
            changes = [[each.replay_change for each in findings if each.replay_change] for findings in new.values()]
            self._known.update(zip(new, self._predictions(changes), strict=True))
        return [self._known[frozenset(findings)] for findings in scored]

    def has_predicted(self, findings: Sequence[Finding]) -> bool:
        """Tell whether this set was replayed already, so that predicting it takes no time."""
        return frozenset(_scored(findings)) in self._known

    def _predictions(self, scenarios: Sequence[Scenario]) -> list[Prediction]:
        """Replay the scenarios as recorded and, where the step holds warm-up, again without that."""
        unchanged, *steps = self._within_claims([[], *scenarios])
        warm = warm_steps_us(self._view, scenarios, self._within_claims)
        now_us = warm[0] if warm else unchanged.stopwatch_us

        def prediction(step: StepPrediction, warm_step_us: float | None) -> Prediction:
            after_us = step.stopwatch_us if warm_step_us is None else warm_step_us
            saving_pct = round(100 * (1 - after_us / now_us), 2) if now_us else 0.0
            return Prediction(step.step_us, step.unprofiled_step_us, step.wall_saving_us, saving_pct, warm_step_us)

        return list(map(prediction, steps, warm[1:] if warm else [None] * len(steps)))

    def _within_claims(self, scenarios: Sequence[Scenario]) -> list[StepPrediction]:
        """Replay the scenarios, so that what a claim withholds from a fix on the host is not credited to the kernels.

        Where the two kinds meet, the fixes on the host save what they do alone. The others add what they take off the
        replay that no claim holds back.
        """
        mixed = [changes for changes in scenarios if _mixes_claims_and_kernels(changes)]
        on_host = [[change for change in changes if not _changes_only_kernels(change)] for changes in mixed]
        self._replay([*(changes for changes in scenarios if changes not in mixed), *on_host], is_capped=True)
        self._replay([*mixed, *on_host], is_capped=False)

        def step(changes: Scenario) -> StepPrediction:
            if changes not in mixed:
                return self._steps[frozenset(changes), True]
            host = frozenset(on_host[mixed.index(changes)])
            return _moved(self._steps[host, True], self._steps[host, False], self._steps[frozenset(changes), False])

        return list(map(step, scenarios))

    def _replay(self, scenarios: Sequence[Scenario], *, is_capped: bool) -> None:
        """Replay the scenarios that are new, with their claims or without."""
        new = {key: changes for changes in scenarios if (key := (frozenset(changes), is_capped)) not in self._steps}
        applied = [
            [each if is_capped else replace(each, claim_ns=None) for each in changes] for changes in new.values()
        ]
        self._steps.update(zip(new, predict_steps(self._view, applied), strict=True))


def _scored(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.saving]


def _changes_only_kernels(change: ReplayChange) -> bool:
    return change.host is None and change.claim_ns is None and not len(change.dropped_syncs)


def _mixes_claims_and_kernels(changes: Scenario) -> bool:
    return any(change.claim_ns is not None for change in changes) and any(map(_changes_only_kernels, changes))


def _moved(start: StepPrediction, before: StepPrediction, after: StepPrediction) -> StepPrediction:
    """Move the times of `start` by as much as `after` differs from `before`."""
    unprofiled_us = start.stopwatch_us + after.stopwatch_us - before.stopwatch_us
    return StepPrediction(
        round(start.step_us + after.step_us - before.step_us, 3),
        None if start.unprofiled_step_us is None else round(unprofiled_us, 3),
        start.wall_saving_us + after.wall_saving_us - before.wall_saving_us,
        start.step_saving_pct + after.step_saving_pct - before.step_saving_pct,
    )
