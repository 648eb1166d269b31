"""A view's calls in the order that each thread launched them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.fusion.ops import BARRIER, Op, Place
from tracelens_mcp.engine.analyses.owners import Labelling
from tracelens_mcp.engine.analyses.recompute import recomputed
from tracelens_mcp.engine.analyses.workload import workload_of
from tracelens_mcp.engine.analyses.workload.op_calls import costed_ops, op_call
from tracelens_mcp.engine.costs.registry import cost_of
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.naming import module_class
from tracelens_mcp.engine.trace.tables import Direction
from tracelens_mcp.engine.trace.view import View


@dataclass(frozen=True, eq=False)
class CallSequence:
    """A "position" is a call's index in launch order."""

    ops: list[Op]
    """The distinct ones. The last is BARRIER, so that NONE indexes it."""
    tokens: Ints
    """For each position, an index into `ops`."""
    host_row: Ints
    """For each position, its op's."""
    first_event: Ints
    position_of_event: Ints


def sequence_of(view: View) -> CallSequence:
    trace, gpu, costed = view.trace, view.gpu, costed_ops(view.trace)
    calls = Groups.by(costed.call[view.rows])
    # Host rows run by thread, then time. The kernels of one graph launch stay in the order that they started.
    order = np.lexsort((calls.first, np.where(gpu.launch >= 0, gpu.launch, gpu.op)[calls.first]))
    first = calls.first[order]
    host_row = costed.op[view.rows[first]]

    workload = workload_of(view)
    unit = np.full(len(calls), NONE, np.int64)
    np.maximum.at(unit, calls.of_row, workload.unit_of_event)
    unit = np.where(host_row >= 0, unit[order], NONE)
    # A clone of a contiguous tensor is a device copy, which is in no unit.
    clones = (unit < 0) & (host_row >= 0) & (gpu.direction[first] == Direction.DEVICE_TO_DEVICE)
    clone_row = np.where(clones, host_row, NONE)

    module_name, source = (lookup(trace.host.name, rows[first]) for rows in (gpu.module, gpu.source))
    modules = Labelling.by([module_name], lambda at: module_class(_name(view, module_name[at]) or ""))
    backward = (gpu.backward & ~recomputed(view))[first]
    clone_keys = (lookup(column, clone_row) for column in (trace.host.name, trace.host.args))
    tokens = Groups.by(unit, *clone_keys, modules.of_event, source, backward)

    def op(at: int) -> Op:
        place = Place(modules.label(at) or None, _name(view, source[at]))
        if clones[at]:
            call = op_call(trace, int(host_row[at]))
            return Op(call, "memcpy", cost_of(call), place, bool(backward[at]))
        if unit[at] < 0:
            return BARRIER
        work = workload.units[unit[at]]
        return Op(work.call, work.category, work.cost, place, bool(backward[at]))

    ops = [*map(op, tokens.first.tolist()), BARRIER]
    return CallSequence(ops, tokens.of_row, host_row, first, np.argsort(order)[calls.of_row])


def where(ops: list[Op], test: Callable[[Op], bool]) -> Mask:
    """Index it with tokens to test each call."""
    return np.array([test(op) for op in ops], np.bool_)


def _name(view: View, index: int) -> str | None:
    return view.trace.names[index] if index >= 0 else None
