"""Follows a GPU's allocated memory over time, and warns when it runs short or keeps growing."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tracelens_mcp.engine.analyses.shared.timeline import steady_steps_of
from tracelens_mcp.engine.runtime.errors import Notice
from tracelens_mcp.engine.runtime.text import percent, size
from tracelens_mcp.engine.trace.arrays import Groups, as_slice, consecutive
from tracelens_mcp.engine.trace.columns import Ints
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.steps import updating_steps
from tracelens_mcp.engine.trace.tables import MemoryEvents
from tracelens_mcp.engine.trace.view import View

NEARLY_FULL_PCT = 90  # A judgement: the CUDA context and other libraries take much of what is left.
MIN_GROWTH_STEPS = 3  # Three steps give two increases. One alone may be a buffer that is allocated late.
MIN_GROWTH_SHARE = 1e-5  # Of the peak, in each step. Less is a kept scalar, which takes 100,000 steps to matter.


@dataclass(frozen=True, eq=False)
class MemoryCurve:
    """The totals after each allocation and free in scope, in time order. Each holds until the next."""

    time_ns: Ints
    allocated_bytes: Ints
    reserved_bytes: Ints
    """NONE where it was not recorded."""


class StepEnds(NamedTuple):
    """The ends of like steps, at which memory should stand the same. There are none if too few can show growth."""

    at: Ints
    """An index into the totals."""
    step: Ints
    """Which step ends there. With gradient accumulation, some are passed over."""

    def growth(self, allocated: Ints) -> Ints:
        """Give the bytes that a step gains, from each end to the next."""
        return np.diff(allocated[self.at]) // np.diff(self.step)


def memory_curve(view: View) -> MemoryCurve | None:
    """Return the GPU's memory over time, or None where none was recorded in scope."""
    events, rows = device_memory_events(view), as_slice(memory_events_in_scope(view))
    curve = MemoryCurve(events.time[rows], events.allocated[rows], events.reserved[rows])
    return curve if len(curve.time_ns) else None


def capacity_used_pct(view: View) -> float | None:
    """Return the peak of what the allocator took, as a percentage of the device's memory."""
    curve, capacity = memory_curve(view), view.device.memory_bytes if view.device else None
    if curve is None or not capacity or not has_totals(view):
        return None
    return 100 * int(max(curve.reserved_bytes.max(), curve.allocated_bytes.max())) / capacity


def memory_notices(view: View) -> list[Notice]:
    """Warn if the GPU's memory is nearly full, or grows in every steady step."""
    notices, used = [], capacity_used_pct(view)
    if used is not None and used >= NEARLY_FULL_PCT:
        message = (
            f"The allocator holds {percent(used)} of the GPU's memory, so it may have to free its cache and retry."
        )
        notices.append(Notice("memory_nearly_full", message))
    allocated = device_memory_events(view).allocated
    return notices + growth_notices(steady_step_ends(view).growth(allocated), int(allocated.max(initial=0)))


def keeps_growing(growth: Ints, peak_bytes: int) -> bool:
    """Tell whether every step ended with more than the one before, by an amount that matters."""
    return bool(len(growth) and (growth > MIN_GROWTH_SHARE * peak_bytes).all())


def growth_notices(growth: Ints, peak_bytes: int) -> list[Notice]:
    """Warn if memory keeps growing."""
    if not keeps_growing(growth, peak_bytes):
        return []
    message = (
        f"Allocated memory grew in every steady step, by {size(float(np.median(growth)))} at the median. Unless a "
        "cache is filling, something keeps tensors from step to step."
    )
    return [Notice("memory_grows", message)]


@memoised
def has_totals(view: View) -> bool:
    """Tell whether the memory events carry the allocator's totals and addresses, as those of 2021 do not."""
    events = view.trace.recording.memory
    return bool((events.on_gpu & (events.allocated >= 0)).any())


def _with_totals(events: MemoryEvents) -> MemoryEvents:
    """Count the totals up from the least that they can have been, and pair each free with the latest of its size."""
    total, size = np.cumsum(events.bytes), np.abs(events.bytes)
    order = np.argsort(size, kind="stable")
    depth = np.empty(len(events), np.int64)
    depth[order] = np.cumsum(np.sign(events.bytes[order]))
    address = Groups.by(size, depth + (events.bytes < 0)).of_row
    return events.replace(allocated=total - total.min(initial=0), address=address)


@memoised
def device_memory_events(view: View) -> MemoryEvents:
    """Return the allocations and frees on the view's GPU.

    The allocator numbers GPUs from 0, while on ROCm the kernels' ids start after the CPUs'.
    """
    events = view.trace.recording.memory
    usable = events.on_gpu & (events.allocated >= 0) if has_totals(view) else events.on_gpu
    ordinals, working = np.unique(events.device[usable]).tolist(), sorted(view.trace.busy_by_device())
    if view.device_id is None or (len(ordinals) == 1 and len(working) == 1):
        ordinal = ordinals[0] if ordinals else None
    elif len(ordinals) == len(working):
        ordinal = ordinals[working.index(view.device_id)]
    else:
        ordinal = view.device_id
    own = events.replace(on_gpu=True, device=ordinal or 0).take(usable & (events.device == ordinal))
    return own if has_totals(view) else _with_totals(own)


@memoised
def memory_events_in_scope(view: View) -> Ints:
    """Return the indices of the device's allocations and frees that fall in the scope."""
    time = device_memory_events(view).time
    return consecutive(np.searchsorted(time, view.host_time.start), np.searchsorted(time, view.host_time.end))


def steady_step_ends(view: View) -> StepEnds:
    """Find the device's last event by the end of each steady step.

    Gradients outlive a step that only accumulates them, so of steps with and without an update the commoner are taken.
    """
    trace, (low, high) = view.trace, view.window
    latest = np.searchsorted(device_memory_events(view).time, trace.steps.end, side="right") - 1
    steady = steady_steps_of(view) & (trace.steps.end > low) & (trace.steps.end <= high) & (latest >= 0)
    if view.steps is not None:
        steady &= view.steps
    updates = updating_steps(trace)
    steps = max(np.flatnonzero(steady & updates), np.flatnonzero(steady & ~updates), key=len)
    steps = steps if len(steps) >= MIN_GROWTH_STEPS else steps[:0]
    return StepEnds(latest[steps], steps)
