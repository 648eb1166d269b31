"""Turns another GPU and another batch size into changes for the replay, and describes the run that results."""

from dataclasses import replace

import numpy as np

from tracelens_mcp.engine.analyses.projection.batch import at_batch_scale, find_batch
from tracelens_mcp.engine.analyses.projection.fit import memory_fit
from tracelens_mcp.engine.analyses.projection.gpu import Move, missing_types, on_other_gpu
from tracelens_mcp.engine.analyses.projection.work import HIGH, LIKELY, LOW, Work, in_decode_steps, recorded_work
from tracelens_mcp.engine.analyses.shared.host_threads import intervals_of
from tracelens_mcp.engine.analyses.shared.host_time import activity_rows
from tracelens_mcp.engine.analyses.shared.idle_causes import RECORDING_ARTEFACTS, idle_by_cause
from tracelens_mcp.engine.analyses.shared.op_groups import op_groups_of
from tracelens_mcp.engine.analyses.shared.replay.change import ReplayChange
from tracelens_mcp.engine.analyses.shared.replay.critical_path import GAPS, HOST, OTHER_WAITS, critical_path
from tracelens_mcp.engine.analyses.shared.replay.graph import graph_of
from tracelens_mcp.engine.analyses.shared.replay.solver import Replay
from tracelens_mcp.engine.analyses.shared.replay.step_time import Scenario
from tracelens_mcp.engine.analyses.shared.replay.step_timer import step_timer_of
from tracelens_mcp.engine.analyses.shared.roofline_bound import arch_for, roofline_bound_of
from tracelens_mcp.engine.analyses.shared.typical_step import backlog, step_cycle
from tracelens_mcp.engine.analyses.shared.wall_time import wall_idle, wall_span
from tracelens_mcp.engine.catalogue.categories import Category
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.results.idle_gaps import Cause
from tracelens_mcp.engine.results.projection import Limit, MissingType, Projection
from tracelens_mcp.engine.runtime.errors import Notice, TraceLensError
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.view import View

_LONG_HOST_WORK_NS = 5_000_000  # far longer than the host takes between two launches of a model's code
_NOT_THE_HOSTS: tuple[Cause, ...] = ("warm_up", "micro_gap")  # idle time that the host of a steady step does not cause
_UNEXPLAINED: tuple[Cause, ...] = ("unrecorded_work", "dependency", "unknown")  # idle time that it may or may not cause


class ProjectedRun:
    """A view's work at `scale` times the batch, and then on `target`. Without a target it stays where it ran."""

    def __init__(self, view: View, given: Arch | None, target: Arch | None, scale: float) -> None:
        """`given` describes the GPU that the trace was recorded on, unless the trace itself names another."""
        source, contradictions = arch_for(view, given)
        if contradictions:
            source, _ = arch_for(view)
        if target and source is None:
            raise TraceLensError(
                "not_available",
                "The GPU that this trace was recorded on is not known, so its times cannot be carried to another. "
                "Name it with `arch`, and keep the target in the gpu change.",
            )
        self._view, self._source, self._target, self._scale = view, source, target or source, scale
        self._move = Move(source, target) if source and target and target != source else None
        self._recorded = recorded_work(view)
        self._batch = find_batch(view, self._recorded)
        self._scaled = self._recorded
        if scale != 1:
            self._scaled = at_batch_scale(view, self._recorded, self._batch, source, scale)
        self._work = on_other_gpu(view, self._scaled, self._move) if self._move else self._scaled
        self._missing = missing_types(view, self._scaled, self._move) if self._move else {}

    def batch_changes(self) -> list[ReplayChange]:
        """Return the change of batch size, for the low, the likely and the high estimate.

        Loading data grows too. In the estimate in which most grows, so do the host's long stretches of other work.
        """
        trace = self._view.trace
        loading = intervals_of(trace, activity_rows(trace)["input_pipeline"])
        growing = [loading, loading, loading]
        growing[HIGH if self._scale > 1 else LOW] = loading | _long_host_work(self._view)
        return [
            replace(change, host=host, host_factor=self._scale)
            for change, host in zip(_changes(self._recorded, self._scaled), growing, strict=True)
        ]

    def gpu_changes(self) -> list[ReplayChange]:
        """Return the change of GPU likewise, for the work as the change of batch size leaves it."""
        return _changes(self._scaled, self._work)

    @property
    def gpu_name(self) -> str | None:
        """The name of the GPU that the run is predicted on."""
        return self._target.name if self._target else None

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What the prediction takes for granted."""
        return self._work.assumptions

    def batch_notices(self) -> list[Notice]:
        """Warn where the new batch is less than one sample."""
        if self._batch.size is None or self._batch.size * self._scale >= 1:
            return []
        message = (
            f"The recorded batch seems to be {self._batch.size}, so {self._scale:g} times it is less than one sample. "
            "The prediction holds only if the samples themselves get that much smaller."
        )
        return [Notice("batch_below_one", message)]

    def gpu_notices(self) -> list[Notice]:
        """Warn of the types that the target has no rate for."""
        name = self.gpu_name
        return [
            Notice(
                "missing_type",
                f"{name} has no known {math} rate. That work is predicted as {other}, with its tensors' sizes as "
                "recorded; the code may have to change to run there."
                if other
                else f"{name} has no known {math} rate, so the prediction for that work is probably far too low.",
            )
            for math, other in self._missing.items()
        ]

    def describe(self, before_us: float, after_us: float, scenario: Scenario, replay: Replay) -> Projection:
        """Describe the predicted job from its warm steps. All is without the profiler, where its cost is known."""
        view, size = self._view, self._batch.size
        has_steps = step_cycle(view).source != "whole_trace"
        modelled_ns = sum(group.time_ns for group in self._work.costs)
        fit = memory_fit(view, self._source, self._move.target if self._move else None, self._scale)
        return Projection(
            recorded_gpu=self._source.name if self._source else None,
            gpu=self.gpu_name,
            batch_scale=self._scale,
            recorded_batch_size=size,
            throughput_ratio=self._scale * before_us / after_us if before_us and after_us else None,
            samples_per_s=1e6 * self._scale * size / after_us if size and after_us and has_steps else None,
            limited_by=self._limit(scenario, replay),
            modelled_pct=100 * modelled_ns / max(int(view.durations.sum()), 1) if self._source else 0,
            missing_types=[MissingType(math=math, runs_as=other) for math, other in self._missing.items()],
            peak_memory_bytes=fit.peak_bytes,
            memory_bytes=fit.capacity_bytes,
            fits=fit.fits,
            fits_basis=fit.basis,
        )

    def _limit(self, scenario: Scenario, replay: Replay) -> Limit | None:
        """Name the largest part of the predicted run's critical path, unless idle time of no known cause decides it."""
        view = self._view
        path_ns = critical_path(graph_of(view), scenario, replay)
        on_gpu_ns = {name: time_ns for name, time_ns in path_ns.items() if name not in (HOST, GAPS, OTHER_WAITS)}
        off_gpu_ns = wall_span(view).total - step_timer_of(view).saved(replay).wall - sum(on_gpu_ns.values())
        times_ns: dict[Limit, float] = {
            "communication": on_gpu_ns.pop(Category.COMMUNICATION, 0),
            "copies": on_gpu_ns.pop(Category.MEMCPY, 0),
            self._kernels_limit(): sum(on_gpu_ns.values()),
        }
        largest = max(times_ns, key=times_ns.__getitem__)
        at_most_host_ns = off_gpu_ns - (wall_idle(view) & backlog(view)).total - _idle_ns(view, _NOT_THE_HOSTS)
        if at_most_host_ns < times_ns[largest]:
            return largest
        return "host" if at_most_host_ns - _idle_ns(view, _UNEXPLAINED) >= times_ns[largest] else None

    def _kernels_limit(self) -> Limit:
        """Name the roof under which most of the kernels' predicted time lies."""
        view, durations_us = self._view, self._work.durations_us[LIKELY]
        computes = op_groups_of(view).categories.where(lambda label: Category(label).is_matrix)
        computes &= ~in_decode_steps(view)
        for group, cost in self._work.costs.items():
            if bound := roofline_bound_of(cost, self._target):
                computes[group.events] = bound.bound == "compute"
        return (
            "compute"
            if 2 * durations_us[computes].sum() >= durations_us[view.computation].sum()
            else "memory_bandwidth"
        )


def _idle_ns(view: View, causes: tuple[Cause, ...]) -> int:
    """Sum the idle time of these causes, but for the wait behind work from before the recording."""
    parts = [part for cause, part in idle_by_cause(view).items() if cause in causes]
    return sum(part.total - (part & backlog(view)).total for part in parts)


def _long_host_work(view: View) -> Intervals:
    """Find where the GPU idles for so long that the host may be preparing samples, unmarked, and not launching."""
    idle = wall_idle(view)
    for cause in RECORDING_ARTEFACTS:  # compiling, for one, takes as long for any batch
        idle -= idle_by_cause(view).get(cause, Intervals.between(0, 0))
    is_long = idle.end - idle.start >= _LONG_HOST_WORK_NS
    return Intervals.union(idle.start[is_long], idle.end[is_long])


def _changes(before: Work, after: Work) -> list[ReplayChange]:
    """Express each row of new durations as factors on the same row of the old ones."""
    old_us = before.durations_us
    factors = np.divide(after.durations_us, old_us, out=np.ones_like(old_us), where=old_us > 0)
    changed = [np.flatnonzero(factor != 1) for factor in factors]
    return [ReplayChange(events, factor[events]) for events, factor in zip(changed, factors, strict=True)]
