"""A view's GPU events as units of work: one per op and shape, with its category and cost."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tracelens_mcp.engine.analyses.owners import Labelling
from tracelens_mcp.engine.analyses.workload.op_calls import costed_ops, modelled, op_call, scrambled
from tracelens_mcp.engine.analyses.workload.step_costs import mean_cost, step_contexts
from tracelens_mcp.engine.costs.categories import category_of
from tracelens_mcp.engine.costs.ceilings import is_tf32_kernel
from tracelens_mcp.engine.costs.model import Cost, OpCall
from tracelens_mcp.engine.costs.registry import cost_of, generic_cost
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.naming import named
from tracelens_mcp.engine.trace.tables import Interner
from tracelens_mcp.engine.trace.view import View

COMMUNICATION = "communication"
MEMCPY = "memcpy"
_FASTEST_BYTES_PER_NS = 10_000  # 10 TB/s, beyond any GPU's memory
_LIST_CATEGORIES = ("multi_tensor_apply", "optimizer")
_FULL_LAUNCH_BLOCKS = 320
_MOSTLY = 0.75


@dataclass(frozen=True, eq=False)
class Unit:
    """The calls of one op with one set of arguments; or, for work with no op, the launches of one kernel."""

    name: str
    category: str
    call: OpCall | None
    cost: Cost | None
    """Of one call; where it varies with the serving step, the mean."""
    count: int
    time_ns: int
    events: Ints
    kernel: str
    """The kernel that takes most of its time."""
    partial: bool = False
    """Its events are only part of each call's work, so it has no cost."""


@dataclass(frozen=True, eq=False)
class Workload:
    units: list[Unit]
    """Longest first. Collectives and copies are in none."""
    unit_of_event: Ints
    categories: Labelling


@memoised
def workload_of(view: View) -> Workload:
    events = np.flatnonzero(view.computation)
    units = sorted(_units(view, events), key=lambda unit: (-unit.time_ns, unit.name, int(unit.events[0])))
    unit_of_event = np.full(len(view), NONE, np.int64)
    if units:
        sizes = [len(unit.events) for unit in units]
        unit_of_event[np.concatenate([unit.events for unit in units])] = np.repeat(np.arange(len(units)), sizes)
    labels = Interner[str]()
    of_event = lookup(np.array([labels[unit.category] for unit in units], np.int64), unit_of_event)
    for label, chosen in ((MEMCPY, view.copies), (COMMUNICATION, ~view.copies & ~view.computation)):
        if chosen.any():
            of_event[chosen] = labels[label]
    return Workload(units, unit_of_event, Labelling(list(labels), of_event))


def _units(view: View, events: Ints) -> Iterator[Unit]:
    """Python runs once for each unit here, never for each event."""
    trace, costed, rows = view.trace, costed_ops(view.trace), view.rows[events]
    op, call, step = costed.op[rows], costed.call[rows], view.gpu.step[events]
    contexts = step_contexts(trace, view.scope.context_tokens)
    per_step = modelled(trace, op, lambda model: model.per_step)
    no_context = per_step & ~lookup(np.array([context is not None for context in contexts], np.bool_), step, False)
    uncosted = _cut(view)[events] | costed.delegates[rows]
    signatures = Groups.by(
        lookup(trace.host.name, op),
        lookup(trace.host.args, op),
        _variants(view, events, per_step),
        costed.contents[rows],
        uncosted,
        no_context,
    )
    first, durations = signatures.first, view.durations[events]
    for members, row, count, time_ns, kernels, has_no_cost, by_step in zip(
        signatures.members(),
        op[first].tolist(),
        signatures.count_distinct(call).tolist(),
        signatures.sum(durations).tolist(),
        _kernels(view, events, signatures),
        uncosted[first].tolist(),
        per_step[first].tolist(),
        strict=True,
    ):
        called = op_call(trace, row, kernels) if row >= 0 else None
        if called is None or has_no_cost:
            cost = None
        elif by_step:
            cost = mean_cost(called, contexts, step[members[np.unique(call[members], return_index=True)[1]]])
        else:
            cost = cost_of(called) or _fallback_cost(view, called, events[members], count)
        name, category = called.name if called else kernels[0], category_of(called, kernels[0])
        yield Unit(name, category, called, cost, count, time_ns, events[members], kernels[0], has_no_cost)


def _variants(view: View, events: Ints, per_step: Mask) -> Ints:
    """What tells apart work with equal arguments.

    With no op it is the kernel. For paged attention it is the set of kernels, as sliding-window layers often run
    others. For the rest it is whether TF32 was in use, which changes the ceiling.
    """
    costed, rows, names = costed_ops(view.trace), view.rows[events], view.gpu.name[events]
    calls = Groups.by(costed.call[rows])
    marks = np.where(per_step, scrambled(names), named(view.trace.names, names, is_tf32_kernel))
    of_call = calls.sum(marks)[calls.of_row]
    return np.where(costed.op[rows] < 0, names, np.where(per_step, Groups.by(of_call).of_row, of_call > 0))


def _kernels(view: View, events: Ints, signatures: Groups) -> list[tuple[str, ...]]:
    """Each signature's distinct kernels, longest-running first."""
    names = view.gpu.name[events]
    pairs = Groups.by(signatures.of_row, names)
    signature = signatures.of_row[pairs.first]
    order = np.lexsort((-pairs.sum(view.durations[events]), signature))
    ordered = [view.trace.names[name] for name in names[pairs.first[order]].tolist()]
    bounds = np.searchsorted(signature[order], np.arange(len(signatures) + 1)).tolist()
    return [tuple(ordered[start:stop]) for start, stop in pairwise(bounds)]


def _fallback_cost(view: View, call: OpCall, events: Ints, count: int) -> Cost | None:
    if category_of(call, call.kernels[0]) in _LIST_CATEGORIES:
        return cost_of(replace(call, context={"blocks": _list_blocks(view, events) / count}))
    # An op that was too quick to have moved all its arguments touched only part of them.
    generic = generic_cost(call)
    return (
        generic if generic and generic.bytes * count <= _FASTEST_BYTES_PER_NS * view.durations[events].sum() else None
    )


def _list_blocks(view: View, events: Ints) -> int:
    """Blocks of multi-tensor kernels; 0 unless most are in full launches, which only large tensors fill."""
    trace, gpu = view.trace, view.gpu
    events = events[named(trace.names, gpu.name[events], lambda name: "multi_tensor_apply" in name)]
    alike = Groups.by(gpu.args[events], lookup(trace.host.args, gpu.launch[events]))
    grids = [trace.launch_shape(row).grid or [0] for row in view.rows[events[alike.first]].tolist()]
    blocks = [(grid[0], launches) for grid, launches in zip(grids, alike.sizes().tolist(), strict=True)]
    total = sum(size * launches for size, launches in blocks)
    in_full = sum(size * launches for size, launches in blocks if size >= _FULL_LAUNCH_BLOCKS)
    return total if in_full >= _MOSTLY * total else 0


def _cut(view: View) -> Mask:
    """Events of calls that the scope holds only part of, whose time must not be set against a whole call's work."""
    gpu, call = view.trace.gpu, costed_ops(view.trace).call
    if view.gpu is gpu:
        return np.zeros(len(view), np.bool_)
    here = (gpu.device == view.device_id) & ~gpu.early
    whole = np.bincount(call[here], (gpu.end - gpu.start)[here], minlength=len(gpu))
    inside = np.bincount(call[view.rows], view.durations, minlength=len(whole))
    cut: Mask = (inside < whole)[call[view.rows]]
    return cut
