"""What many rules need: the unclaimed idle time of a cause, savings and replay changes, and common wording."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tracelens_mcp.engine.analyses.shared.idle_causes import excused_idle_ns, idle_by_cause
from tracelens_mcp.engine.analyses.shared.replay.change import ReplayChange
from tracelens_mcp.engine.analyses.shared.wall_time import wall_idle
from tracelens_mcp.engine.catalogue.spans import is_python_frame
from tracelens_mcp.engine.findings.finding import DataTable, Saving
from tracelens_mcp.engine.findings.rule import RuleContext
from tracelens_mcp.engine.results.idle_gaps import Cause
from tracelens_mcp.engine.runtime.text import duration, percent
from tracelens_mcp.engine.trace.columns import Floats, Ints
from tracelens_mcp.engine.trace.intervals import Intervals

MAJORITY = 0.5  # a finding says "mostly", and advises accordingly, of more than this share
_DILUTED_RATIO = 1.25  # a judgement of when a share of the whole recording would mislead

EXCUSED_IDLE_NAMES = {
    "warm_up": "warm-up",
    "unrecorded_work": "unrecorded GPU work",
    "profiler": "the profiler's own code",
}

METRIC_HEADINGS = ("Metric", "Value", "Flagged")
"""The columns that the report's consumers read in a system finding's table."""

Metric = tuple[str, object]
"""A name and a value."""


def unclaimed_idle(context: RuleContext, cause: Cause) -> Intervals | None:
    """Return the unclaimed idle time of this cause, or None where too little is left for a finding."""
    idle = idle_by_cause(context.view).get(cause)
    if idle is None or not context.is_worth_scoring(idle.total / 1000):
        return None
    left = idle & context.unclaimed_idle
    return left if context.is_worth_scoring(left.total / 1000) else None


def gap_lengths(context: RuleContext, idle: Intervals) -> Ints:
    """Measure how much of `idle` lies in each idle gap, leaving out the gaps that hold none of it."""
    gaps = wall_idle(context.view)
    times = idle.overlap(gaps.start, gaps.end)
    return np.compress(times > 0, times)


def of_total(context: RuleContext, time_us: float) -> str:
    """Write a time with its share of the total: "2.0 ms (4.0%)"."""
    return f"{duration(time_us)} ({share_in_words(context, time_us).removesuffix(' of the time')})"


def share_in_words(context: RuleContext, time_us: float) -> str:
    """Write a time as "4.0% of the time". If warm-up or the like dilutes that, say that it is left out."""
    if context.workload_pct(time_us) <= _DILUTED_RATIO * context.share_pct(time_us):
        return f"{percent(context.share_pct(time_us))} of the time"
    excused = excused_idle_ns(context.view)
    left_out = EXCUSED_IDLE_NAMES[max(excused, key=excused.__getitem__)]
    return f"{percent(context.workload_pct(time_us))} of the time without {left_out}"


def saving_of(high_us: float, attainable: float) -> Saving:
    """Make the saving of a fix that attains this share of the best case."""
    return Saving(attainable * high_us, high_us)


def shorter_events(context: RuleContext, events: Ints, saving_us: float) -> ReplayChange:
    """Make the replay change that takes the saving out of the events, in proportion to their unclaimed time."""
    return cut_events(context, events, context.unclaimed_ns[events] * saving_us / context.unclaimed_us(events))


def cut_events(context: RuleContext, events: Ints, credited_cut_ns: Floats) -> ReplayChange:
    """Make the replay change that takes this much credited time out of each event.

    Events that run side by side share the credit for their time, yet each must be cut by all of it for any to go.
    """
    gpu, durations = context.view.gpu, np.maximum(context.view.durations[events], 1)
    start, end = gpu.start[events], gpu.end[events]
    is_cut = credited_cut_ns > 0
    edges = np.concatenate([start[is_cut], end[is_cut]])
    if not len(edges):
        return ReplayChange(events)
    order = np.argsort(edges, kind="stable")
    edges, running = edges[order], np.cumsum(np.repeat([1, -1], is_cut.sum())[order])
    run_before = np.concatenate([[0], np.cumsum(running[:-1] * np.diff(edges))])
    side_by_side = (np.interp(end, edges, run_before) - np.interp(start, edges, run_before)) / durations
    return ReplayChange(events, np.maximum(1 - credited_cut_ns * np.maximum(side_by_side, 1) / durations, 0))


def metrics(flagged: Metric, *others: Metric) -> DataTable:
    """Tabulate the figure that raised the finding, then those that explain it. Unknown ones are left out."""
    rows = [(*flagged, "yes"), *((name, value, "no") for name, value in others if value is not None)]
    return DataTable(METRIC_HEADINGS, rows)


def shares(parts: Iterable[tuple[str, float]]) -> str:
    """List names with their percentages, leaving out those under 1%."""
    return ", ".join(f"{name} ({pct:.0f}%)" for name, pct in parts if pct >= 1)


class FrameShare(NamedTuple):
    """A Python frame, and the percentage of some idle time that the host spent in it."""

    name: str
    pct: float


def leading_frame(sites: Sequence[tuple[str, float]]) -> FrameShare | None:
    """Return the first of `busiest_sites` if it is a Python frame. An op or an API call is no place to edit."""
    if not sites:
        return None
    name, pct = sites[0]
    return FrameShare(name, pct) if is_python_frame(name) else None
