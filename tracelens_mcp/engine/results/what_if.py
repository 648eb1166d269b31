"""What a change would be worth end to end."""

from typing import Self

from pydantic import Field, model_validator

from tracelens_mcp.engine.results.base import Micros, Model, Percent
from tracelens_mcp.engine.results.projection import Projection
from tracelens_mcp.engine.results.scope import Scoped

WORK_SELECTORS = ("category", "op", "kernel", "module")


class Change(Model):
    """One change that the caller asks to have predicted: which work, and how much faster."""

    category: str | None = None
    """Such as gemm, communication or memcpy."""
    op: str | None = None
    """Name or part of it; nested ops count."""
    kernel: str | None = None
    """Name or part of it."""
    module: str | None = None
    """Class or instance."""
    finding: str | None = None
    """A finding's id; alone, applies its fix."""
    host: bool = False
    """All host work."""
    syncs: bool = False
    """The host stops waiting for the GPU."""
    gpu: str | None = None
    """Run on this GPU: a name or arch file."""
    batch_scale: float | None = Field(default=None, ge=0.001, le=10_000)
    """2 doubles the batch."""
    speedup: float | None = Field(default=None, ge=0.001)
    """2 is twice as fast."""
    remove: bool = False
    """In place of speedup."""

    @model_validator(mode="after")
    def _says_what_and_how(self) -> Self:
        targets = (self.selectors, self.finding, self.host, self.syncs, self.gpu, self.batch_scale)
        if sum(map(bool, targets)) != 1:
            raise ValueError(
                "name the work (category, op, kernel, module), or else one of finding, host, syncs, gpu and "
                "batch_scale; list several changes to combine them"
            )
        if self.gpu or self.batch_scale:
            if self.factor is not None:
                raise ValueError("gpu and batch_scale take no speedup and no remove")
            return self
        if self.speedup and (self.remove or self.syncs):
            raise ValueError(f"{'remove' if self.remove else 'syncs'} takes no speedup")
        if self.factor is None and not (self.finding or self.syncs):
            raise ValueError("give speedup (2 is twice as fast) or remove")
        return self

    @property
    def selectors(self) -> dict[str, str]:
        """The fields that name the work. An event must match all of them."""
        return {name: value for name in WORK_SELECTORS if (value := getattr(self, name))}

    @property
    def factor(self) -> float | None:
        """What the change multiplies a duration by, or None if it gives no speed."""
        if self.remove:
            return 0.0
        return 1 / self.speedup if self.speedup else None


class SavingRow(Model):
    """What one change would save alone."""

    change: str
    count: int
    """GPU events changed; for syncs, the calls."""
    work_saved_us: Micros
    """Summed GPU durations and host work that it takes away."""
    saving_us: Micros
    """On the timeline, with this change alone."""
    predicted_step_us: Micros
    """With this change alone."""


class PathRow(Model):
    """One category's time on the critical path."""

    category: str
    """A category of GPU work; host; gaps (launch latency, time between kernels); or other_waits (the host blocked
    on something outside the scope or the trace)."""
    before_us: Micros
    """As recorded."""
    after_us: Micros
    """With the changes."""


class Dependencies(Model):
    """The dependency graph that was replayed."""

    edges: int
    inferred_pct: Percent | None
    """Share of the edges that the trace does not state."""
    cross_stream_edges: int
    cross_stream_inferred_pct: Percent | None
    queue_depth: int | None
    """Launches that the host can be ahead by; null where the queue never filled."""


class WhatIf(Scoped):
    """The predicted time with the changes made."""

    step_us: Micros | None
    """A typical step as recorded. Null, as are the next five, where the scope holds no GPU work."""
    predicted_step_us: Micros | None
    """With the changes, as a second recording would show it."""
    low_step_us: Micros | None
    """With high_step_us, the likely range of predicted_step_us."""
    high_step_us: Micros | None
    unprofiled_step_us: Micros | None
    """As a stopwatch would show it. Also null for a profiler that is not calibrated; assumptions says so."""
    predicted_unprofiled_step_us: Micros | None
    """With the changes, as a stopwatch would show it."""
    warm_step_us: Micros | None = None
    """Without warm-up too. Null, as is the next, unless a typical step holds some."""
    predicted_warm_step_us: Micros | None = None
    """With the changes."""
    wall_saving_us: Micros
    """Over all steps in scope, with the host's time at their edges."""
    baseline_us: Micros
    """The GPU timeline's measured total, from its first event to its last."""
    predicted_us: Micros
    """What is left of baseline_us with the changes. It is a time, not a saving."""
    predicted_busy_us: Micros
    """To set against the timeline's busy_us."""
    saving_us: Micros
    """On the timeline, of all changes together. Negative for a slow-down."""
    saving_pct: Percent | None
    """saving_us as a percentage of baseline_us."""
    saving_without_host_us: Micros
    """The saving if host work took no time, before or after."""
    projection: Projection | None = None
    """Given with a gpu or batch_scale change."""
    changes: list[SavingRow]
    critical_path: list[PathRow]
    """Sums to baseline_us before, and to predicted_us after."""
    dependencies: Dependencies | None
    """Null without GPU work."""
    assumptions: list[str]
    """What the replay cannot know."""
