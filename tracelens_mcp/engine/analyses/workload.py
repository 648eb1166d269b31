"""A view's GPU events as units of work: one per op and shape, with its category and cost."""

from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.owners import Labelling, by_op, owner_calls
from tracelens_mcp.engine.costs.categories import category_of
from tracelens_mcp.engine.costs.model import Cost, OpCall
from tracelens_mcp.engine.costs.registry import cost_of, generic_cost
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View

COMMUNICATION = "communication"
MEMCPY = "memcpy"


@dataclass(frozen=True, eq=False)
class Unit:
    """The calls of one op with one set of arguments; or, for work with no op, the launches of one kernel."""

    name: str
    category: str
    call: OpCall | None
    cost: Cost | None
    """Of one call."""
    count: int
    time_ns: int
    events: Ints
    kernel: str
    """The kernel that takes most of its time."""


@dataclass(frozen=True, eq=False)
class Workload:
    units: list[Unit]
    """Longest first. Collectives and copies are in none."""
    unit_of_event: Ints
    categories: Labelling


@memoised
def workload_of(view: View) -> Workload:
    trace, gpu = view.trace, view.gpu
    events = np.flatnonzero(view.computation)
    # An op around a graph launch says nothing about the kernels in the graph.
    op = np.where(gpu.in_graph & (gpu.op < gpu.launch) & ~trace.joined_to_capture()[view.rows], NONE, gpu.op)[events]
    calls = np.where(op >= 0, owner_calls(view)[events], -1 - events)
    signatures = Groups.by(
        lookup(trace.host.name, op),
        lookup(trace.host.args, op),
        np.where(op < 0, gpu.name[events], NONE),
        _cut(view)[events],
    )
    counts = signatures.count_distinct(calls)
    units = [
        _unit(view, events[members], int(op[members[0]]), int(count))
        for members, count in zip(signatures.members(), counts, strict=True)
    ]
    units.sort(key=lambda unit: (-unit.time_ns, unit.name, int(unit.events[0])))
    unit_of_event = np.full(len(view), NONE, np.int64)
    for index, unit in enumerate(units):
        unit_of_event[unit.events] = index

    def category(event: int) -> str:
        index = int(unit_of_event[event])
        return units[index].category if index >= 0 else MEMCPY if view.copies[event] else COMMUNICATION

    return Workload(units, unit_of_event, Labelling.by([unit_of_event, view.copies], category))


def op_call(trace: Trace, row: int, kernels: tuple[str, ...] = ()) -> OpCall:
    """The op at a host row, with the ops around it."""
    parent = None
    for outer in trace.ancestors(row):
        if trace.host.kind[outer] == HostKind.OP:
            parent = OpCall(trace.host_name(outer), trace.host_args(outer), parent=parent)
    return OpCall(trace.host_name(row), trace.host_args(row), kernels, parent)


def _unit(view: View, events: Ints, op: int, count: int) -> Unit:
    by_name = Groups.by(view.gpu.name[events])
    longest_first = by_name.first[np.argsort(-by_name.sum(view.durations[events]), kind="stable")]
    kernels = tuple(view.trace.names[name] for name in view.gpu.name[events[longest_first]].tolist())
    call = op_call(view.trace, op, kernels) if op >= 0 else None
    cost = (cost_of(call) or generic_cost(call)) if call and not _cut(view)[events[0]] else None
    name = by_op(view).label(int(events[0])) if call else kernels[0]
    time_ns = int(view.durations[events].sum())
    return Unit(name, category_of(call, kernels[0]), call, cost, count, time_ns, events, kernels[0])


@memoised
def _cut(view: View) -> Mask:
    """Events of calls that the scope holds only part of, whose time must not be set against a whole call's work."""
    gpu = view.trace.gpu
    here = gpu.device == view.device_id
    whole = np.bincount(gpu.call[here], (gpu.end - gpu.start)[here], minlength=len(gpu))
    inside = np.bincount(view.gpu.call, view.durations, minlength=len(whole))
    cut: Mask = (inside < whole)[view.gpu.call]
    return cut
