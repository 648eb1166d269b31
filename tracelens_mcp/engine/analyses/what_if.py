"""Answers `what_if`: predicts the time of a step with some of its work sped up or removed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tracelens_mcp.engine.analyses.projection.outcome import ProjectedRun
from tracelens_mcp.engine.analyses.shared import owners
from tracelens_mcp.engine.analyses.shared.groupings import by_category, category_matches, name_matches, no_match_notice
from tracelens_mcp.engine.analyses.shared.host_waits import WaitKind, blocking_calls, launch_calls
from tracelens_mcp.engine.analyses.shared.idle_causes import excused_idle_ns
from tracelens_mcp.engine.analyses.shared.replay.change import ReplayChange
from tracelens_mcp.engine.analyses.shared.replay.critical_path import GAPS, HOST, OTHER_WAITS, critical_path
from tracelens_mcp.engine.analyses.shared.replay.graph import Graph, graph_of
from tracelens_mcp.engine.analyses.shared.replay.solver import Replay, event_factors, host_work, replays
from tracelens_mcp.engine.analyses.shared.replay.step_time import (
    Scenario,
    predict_replayed_step,
    predict_steps,
    recorded_step_us,
    unprofiled_step,
    without_profiler,
)
from tracelens_mcp.engine.analyses.shared.replay.warm_step import warm_steps_us
from tracelens_mcp.engine.analyses.shared.roofline_bound import arch_for
from tracelens_mcp.engine.analyses.shared.wall_time import wall_span
from tracelens_mcp.engine.catalogue.spans import is_within_module, module_class, without_layer_numbers
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.results.what_if import Change, Dependencies, PathRow, SavingRow, WhatIf
from tracelens_mcp.engine.runtime.errors import Notice
from tracelens_mcp.engine.runtime.text import duration, shorten
from tracelens_mcp.engine.trace.arrays import named
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.nesting import SpanLayer
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.view import FOREVER, View

MIN_NOTICE_SHARE = 0.05  # A caveat that touches less of the events or the time than this would not change a decision.
# How far a second recording lay from the prediction on the H200 pairs in docs/accuracy.md, as a share of it: where the
# GPU set the pace, and where the host did, whose speed differs from one recording to the next.
GPU_BOUND_ERROR = 0.02
HOST_BOUND_ERROR = 0.2
HOST_BOUND_BUSY_SHARE = 0.8  # A judgement: where the GPU is busy for less of the wall time, the host sets the pace.
_NO_HOST = ReplayChange(host=Intervals.between(0, FOREVER), host_factor=0)
_Selection = tuple[Mask, list[str]]
"""The matching events, and the names that could have been asked for."""


@dataclass(frozen=True)
class _ResolvedChange:
    """A change that the user asked for, as the replay applies it."""

    label: str
    change: ReplayChange
    notices: list[Notice] = field(default_factory=list)
    best_case: ReplayChange | None = None
    """With `worst_case`, the bounds of a change whose own effect is an estimate."""
    worst_case: ReplayChange | None = None


def what_if(
    view: View,
    changes: Sequence[Change],
    fixes: Mapping[str, ReplayChange] | None = None,
    arch: Arch | None = None,
    target: Arch | None = None,
) -> WhatIf:
    """Replay the changes together and each alone.

    `fixes` has the replay change of each finding that is named, and `target` the GPU that a change names. `arch` is
    the GPU that the user says the trace was recorded on.
    """
    if not len(view):
        return _nothing_to_replay(view)
    graph, baseline = graph_of(view), view.span.total / 1000
    scale = next((change.batch_scale for change in changes if change.batch_scale), None)
    run = ProjectedRun(view, arch, target, scale or 1) if target or scale else None
    resolved = [_resolve(view, change, fixes or {}, run) for change in changes]
    replay_changes = [each.change for each in resolved]
    each_alone = [[change] for change in replay_changes] if len(replay_changes) > 1 else []
    before, without_host_us = _unchanged(view)
    unprofiled_changes = without_profiler(view, replay_changes)
    # The outcomes are taken one at a time, since each holds a time for every node.
    outcomes = replays(graph, [replay_changes, unprofiled_changes, [_NO_HOST, *replay_changes], *each_alone])
    together, unprofiled = next(outcomes), next(outcomes)
    after, predicted = critical_path(graph, replay_changes, together), together.total_us
    busy_us = _busy_ns(graph, replay_changes, together) / 1000
    [step] = predict_steps(view, [[]])
    changed = predict_replayed_step(view, together, unprofiled) if changes else step
    warm_us = warm_steps_us(view, [replay_changes], partial(predict_steps, view))
    before_us, after_us = warm_us or (step.stopwatch_us, changed.stopwatch_us)
    saving_without_host = without_host_us - next(outcomes).total_us
    alone = [(each.total_us, recorded_step_us(view, each)) for each in outcomes] or [(predicted, changed.step_us)]
    wall_us = wall_span(view).total / 1000 - changed.wall_saving_us
    low_us, high_us = _step_range(view, resolved, changed.step_us, busy_us / wall_us if wall_us > 0 else 1)
    return WhatIf(
        step_us=step.step_us,
        predicted_step_us=changed.step_us,
        low_step_us=low_us,
        high_step_us=high_us,
        unprofiled_step_us=step.unprofiled_step_us,
        predicted_unprofiled_step_us=changed.unprofiled_step_us,
        warm_step_us=before_us if warm_us else None,
        predicted_warm_step_us=after_us if warm_us else None,
        wall_saving_us=changed.wall_saving_us,
        baseline_us=baseline,
        predicted_us=predicted,
        predicted_busy_us=busy_us,
        saving_us=baseline - predicted,
        saving_pct=100 * (baseline - predicted) / baseline if baseline else None,
        saving_without_host_us=saving_without_host,
        projection=run.describe(before_us, after_us, unprofiled_changes, unprofiled) if run else None,
        changes=[
            _change_row(graph, each, baseline - total_us, step_us)
            for each, (total_us, step_us) in zip(resolved, alone, strict=False)
        ],
        critical_path=[
            PathRow(category=name, before_us=before.get(name, 0) / 1000, after_us=after.get(name, 0) / 1000)
            for name in sorted(before | after, key=lambda name: -max(before.get(name, 0), after.get(name, 0)))
        ],
        dependencies=_dependencies(graph),
        assumptions=[*(run.assumptions if run else ()), *_assumptions(graph)],
        scope=view.covered(),
        warnings=[
            *view.notices,
            *(arch_for(view, arch)[1] if arch and not target else ()),
            *(notice for each in resolved for notice in each.notices),
            *_unlinked_notices(graph),
            *_artefact_notices(view, changes),
        ],
        next=_next_call(after),
    )


@memoised
def _unchanged(view: View) -> tuple[dict[str, float], float]:
    """Return what every question is set against: the recorded critical path, and the total without the host's work."""
    graph = graph_of(view)
    outcomes = replays(graph, [[], [_NO_HOST]])
    return critical_path(graph, [], next(outcomes)), next(outcomes).total_us


def _busy_ns(graph: Graph, changes: Scenario, replay: Replay) -> int:
    """Return how long the GPU runs anything in a replay."""
    end = replay.times[graph.event_node]
    start = end - graph.submissions.view.durations * event_factors(graph, changes)
    return Intervals.union(start.round().astype(np.int64), end.round().astype(np.int64)).total


def _step_range(
    view: View, resolved: Sequence[_ResolvedChange], step_us: float, busy_share: float
) -> tuple[float, float]:
    """Bound the predicted step by each change's best and worst case, and by the replay's own measured error."""
    if not resolved:
        return step_us, step_us
    low_us = high_us = step_us
    if any(each.best_case or each.worst_case for each in resolved):
        best = [each.best_case or each.change for each in resolved]
        worst = [each.worst_case or each.change for each in resolved]
        low_us, high_us = (recorded_step_us(view, replay) for replay in replays(graph_of(view), [best, worst]))
    error = float(np.interp(busy_share, [HOST_BOUND_BUSY_SHARE, 1], [HOST_BOUND_ERROR, GPU_BOUND_ERROR]))
    return round(low_us * (1 - error), 3), round(high_us * (1 + error), 3)


def _resolve_projection(run: ProjectedRun, change: Change) -> _ResolvedChange:
    """Express a change of GPU or of batch size for the replay, with its range."""
    if change.gpu:
        best, likely, worst = run.gpu_changes()
        return _ResolvedChange(f"on {run.gpu_name}", likely, run.gpu_notices(), best, worst)
    best, likely, worst = run.batch_changes()
    return _ResolvedChange(f"{change.batch_scale:g}× the batch", likely, run.batch_notices(), best, worst)


def _resolve(
    view: View, change: Change, fixes: Mapping[str, ReplayChange], run: ProjectedRun | None
) -> _ResolvedChange:
    """Find the work that a user's change selects, and express the change for the replay."""
    if run and (change.gpu or change.batch_scale):
        return _resolve_projection(run, change)
    factor = change.factor
    if change.remove:
        how = "removed"
    elif change.speedup:
        how = f"{change.speedup:g}× as fast"
    else:
        how = "fixed"
    if change.finding:
        fix = fixes[change.finding]
        if not len(fix.events) and not fix.host:  # a wait is dropped or not
            how = "fixed"
        elif factor is not None:
            fix = replace(fix, factor=factor, host_factor=fix.host_factor if len(fix.events) else factor, claim_ns=None)
        return _ResolvedChange(f"{change.finding} {how}", fix)
    if factor is None or change.syncs:
        calls = blocking_calls(view.trace)
        return _ResolvedChange("host syncs removed", ReplayChange(dropped_syncs=calls.row[calls.kind != WaitKind.FREE]))
    if change.host:
        return _ResolvedChange(f"host {how}", ReplayChange(host=Intervals.between(0, FOREVER), host_factor=factor))

    chosen, notices = np.ones(len(view), np.bool_), []
    for what, wanted in change.selectors.items():
        matching, present = _SELECTORS[what](view, wanted)
        chosen &= matching
        if len(view) and not matching.any():
            notices.append(no_match_notice(what, wanted, present))
    label = ", ".join(f"{what} {shorten(wanted, 40)}" for what, wanted in change.selectors.items())
    if len(view) and not chosen.any() and not notices:
        notices.append(Notice("no_match", f"No work in scope matches all of: {label}."))
    events = np.flatnonzero(chosen)
    return _ResolvedChange(
        f"{label} {how}", _removal(view, events) if change.remove else ReplayChange(events, factor), notices
    )


def _removal(view: View, events: Ints) -> ReplayChange:
    """Remove GPU events, with their launch calls and the ops that are left with nothing to launch."""
    trace, gone = view.trace, np.zeros(len(view.trace.gpu), np.bool_)
    gone[view.rows[events]] = True
    launches, ops = (np.setdiff1d(rows[gone], rows[~gone]) for rows in (launch_calls(trace), trace.gpu.op))
    launches, ops = launches[launches >= 0], ops[ops >= 0]
    ops = ops[~trace.host.captured[ops]]
    enclosing = np.zeros(len(trace.host), np.bool_)
    enclosing[ops] = True
    kept = SpanLayer(trace.host, enclosing).around(trace.gpu.launch[~gone])
    spans = np.concatenate([launches, np.setdiff1d(ops, kept)])
    host = Intervals.union(trace.host.start[spans], trace.host.end[spans])
    return ReplayChange(events, 0.0, unlaunched=True, host=host, host_factor=0.0, dropped_syncs=launches)


def _select_category(view: View, wanted: str) -> _Selection:
    categories = by_category(view)
    return categories.where(lambda label: category_matches(wanted, label)), categories.labels


def _select_kernel(view: View, wanted: str) -> _Selection:
    kernels = owners.by_kernel(view)
    return kernels.where(name_matches(wanted, kernels.labels).__contains__), kernels.labels


def _select_op(view: View, wanted: str) -> _Selection:
    ops = owners.by_op(view)
    present = [*ops.labels, *view.trace.names_of(HostKind.OP)]
    names = name_matches(wanted, present)
    return ops.where(names.__contains__) | _inside(view, HostKind.OP, names, view.gpu.op), present


def _select_module(view: View, wanted: str) -> _Selection:
    present = view.trace.names_of(HostKind.MODULE)
    names = {name for name in present if module_class(name) == wanted} or name_matches(wanted, present)
    paths = owners.module_paths(view)
    on_path = paths.where(lambda path: is_within_module(path, wanted))
    offered = [*map(module_class, present), *map(without_layer_numbers, filter(None, paths.labels))]
    return _inside(view, HostKind.MODULE, names, view.gpu.module) | on_path, offered


def _inside(view: View, kind: HostKind, names: set[str], rows: Ints) -> Mask:
    """Mark the host rows that lie inside a span of this kind with one of these names."""
    host = view.trace.host
    spans = host.kind == kind
    spans[spans] = named(view.trace.names, host.name[spans], names.__contains__)
    return SpanLayer(host, spans).around(rows) >= 0


_SELECTORS: dict[str, Callable[[View, str], _Selection]] = {
    "category": _select_category,
    "op": _select_op,
    "kernel": _select_kernel,
    "module": _select_module,
}


def _nothing_to_replay(view: View) -> WhatIf:
    return WhatIf(
        step_us=None,
        predicted_step_us=None,
        low_step_us=None,
        high_step_us=None,
        unprofiled_step_us=None,
        predicted_unprofiled_step_us=None,
        wall_saving_us=0,
        baseline_us=0,
        predicted_us=0,
        predicted_busy_us=0,
        saving_us=0,
        saving_pct=None,
        saving_without_host_us=0,
        changes=[],
        critical_path=[],
        dependencies=None,
        assumptions=[],
        scope=view.covered(),
        warnings=view.notices,
        next="load_trace says what this trace holds.",
    )


def _change_row(graph: Graph, resolved: _ResolvedChange, saving_us: float, step_us: float) -> SavingRow:
    change, points = resolved.change, graph.points
    gpu_saved = graph.submissions.view.durations @ (1 - event_factors(graph, [change]))
    work_saved = gpu_saved + graph.work.sum() - host_work(graph, [change]).sum()
    count = len(change.events) or len(np.intersect1d(points.sync, change.dropped_syncs))
    return SavingRow(
        change=resolved.label,
        count=count,
        work_saved_us=float(work_saved) / 1000,
        saving_us=saving_us,
        predicted_step_us=step_us,
    )


def _dependencies(graph: Graph) -> Dependencies:
    """Count the graph's edges, and how many are inferred. The queue's count only where it held a launch up."""
    points, cross = graph.points, graph.edges
    in_order = int((graph.submissions.previous >= 0).sum() + (np.diff(points.run[points.edge == NONE]) == 0).sum())
    launches = int((graph.nodes.source[graph.event_node] >= 0).sum())
    host_waits = (points.source >= 0) & ((points.sync != NONE) | points.inferred)
    edges = in_order + launches + int(host_waits.sum()) + len(cross)
    inferred = int(cross.inferred.sum())
    return Dependencies(
        edges=edges,
        inferred_pct=100 * (inferred + int((host_waits & points.inferred).sum())) / edges if edges else None,
        cross_stream_edges=len(cross),
        cross_stream_inferred_pct=100 * inferred / len(cross) if len(cross) else None,
        queue_depth=graph.queue.depth if graph.queue.held.any() else None,
    )


def _assumptions(graph: Graph) -> list[str]:
    """List what the replay takes for granted on this view."""
    view = graph.submissions.view
    assumptions = ["Other work keeps its measured duration: contention, caches and clock speeds are not modelled."]
    if view.gpu.communication.any():
        assumptions.append(
            "Other ranks are not replayed: a collective keeps its measured duration, its wait for peers included, "
            "which holds if every rank gets the same change."
        )
    if len(view.trace.busy_by_device()) > 1:
        assumptions.append("Other devices are not replayed: waits for them keep their measured length.")
    if graph.edges.inferred.any():
        assumptions.append(
            "Waits between streams are inferred from launch order and timing. Record cuda_sync events "
            "(enable_cuda_sync_events) to have them stated."
        )
    if reason := unprofiled_step(view).reason:
        assumptions.append(f"{reason} The host keeps its recorded speed.")
    return assumptions


def _unlinked_notices(graph: Graph) -> list[Notice]:
    """Warn where missing launches skew the prediction."""
    if (unlinked := float(np.mean(graph.submissions.issued < 0))) < MIN_NOTICE_SHARE:
        return []
    message = (
        f"{unlinked:.0%} of the GPU events have no launch in the trace. The gaps before them keep their measured "
        "length and no host holds them back, so a saving on them is an upper bound."
    )
    return [Notice("replay_without_host", message)]


def _artefact_notices(view: View, changes: Sequence[Change]) -> list[Notice]:
    """Warn where idle time that an ordinary step does not have skews the prediction."""
    if any(change.host or change.syncs for change in changes):
        code = "saving_may_not_recur"
        effect = "A change to the host or its waits can shorten that too, so the saving may not recur."
    elif any(change.gpu or change.batch_scale for change in changes):
        code = "includes_one_off_time"
        effect = "The predicted recording keeps it, and the throughput leaves out only the warm-up."
    else:
        return []
    parts = excused_idle_ns(view)
    if sum(parts.values()) <= MIN_NOTICE_SHARE * view.span.total:
        return []
    message = (
        f"{duration(sum(parts.values()) / 1000)} of the baseline is idle time that an ordinary step does not have "
        f"({', '.join(parts)}). {effect} idle_gaps says where it lies: choose a scope without it."
    )
    return [Notice(code, message)]


def _next_call(path: dict[str, float]) -> str:
    longest = max(path, key=path.__getitem__, default=GAPS)
    if longest in (HOST, GAPS, OTHER_WAITS):
        return "idle_gaps says what the GPU is waiting for."
    return f"{longest} then leads the path: top_ops with category={longest} lists its ops."
