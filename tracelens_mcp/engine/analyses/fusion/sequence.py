"""A view's calls in the order that each thread launched them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.fusion.ops import BARRIER, Op, Place, is_loose
from tracelens_mcp.engine.analyses.owners import module_classes
from tracelens_mcp.engine.analyses.recompute import recomputed
from tracelens_mcp.engine.analyses.workload import MEMCPY, workload_of
from tracelens_mcp.engine.analyses.workload.op_calls import costed_ops, op_call
from tracelens_mcp.engine.costs.registry import cost_of
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.memo import OnDemand
from tracelens_mcp.engine.trace.tables import Direction
from tracelens_mcp.engine.trace.view import View


@dataclass(frozen=True, eq=False)
class CallSequence:
    """A "position" is a call's index in launch order."""

    ops: OnDemand[Op]
    """The distinct ones. The last is BARRIER, so that NONE indexes it."""
    tokens: Ints
    """For each position, an index into `ops`."""
    loose: Mask
    """For each position, whether its op `is_loose`."""
    host_row: Ints
    """For each position, its op's."""
    first_event: Ints
    position_of_event: Ints

    def where(self, test: Callable[[Op], bool], among: Mask) -> Mask:
        """Which of these positions have an op that passes. No other op is looked at, or even made."""
        passing = np.zeros(len(self.ops), np.bool_)
        passing[self.tokens[among]] = True
        asked = np.flatnonzero(passing)
        passing[asked] = [test(op) for op in self.ops.at(asked.tolist())]
        return among & passing[self.tokens]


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

    classes, source = module_classes(trace), lookup(trace.host.name, gpu.source[first])
    module = lookup(classes.of_event, gpu.module[first])
    backward = (gpu.backward & ~recomputed(view))[first]
    clone_keys = (lookup(column, clone_row) for column in (trace.host.name, trace.host.args))
    tokens = Groups.by(unit, *clone_keys, module, source, backward)

    def op(token: int) -> Op:
        if token == len(tokens) or (unit[at := tokens.first.item(token)] < 0 and not clones[at]):
            return BARRIER
        place = Place(_label(classes.labels, module.item(at)) or None, _label(trace.names, source.item(at)))
        if clones[at]:
            call = op_call(trace, host_row.item(at))
            return Op(call, MEMCPY, cost_of(call), place, backward.item(at))
        work = workload.units[unit.item(at)]
        return Op(work.call, work.category, work.cost, place, backward.item(at))

    loose = clones | lookup(_loose_units(view), unit, False)
    ops = OnDemand(len(tokens) + 1, op)
    return CallSequence(ops, tokens.of_row, loose, host_row, first, np.argsort(order)[calls.of_row])


def _loose_units(view: View) -> Mask:
    workload, names = workload_of(view), view.trace.names
    name, category = workload.signatures.name, workload.category
    kinds = Groups.by(name, category.of_event)
    pairs = zip(name[kinds.first].tolist(), category.of_event[kinds.first].tolist(), strict=True)
    return np.array([is_loose(names[op], category.labels[code]) for op, code in pairs], np.bool_)[kinds.of_row]


def _label(labels: list[str], index: int) -> str | None:
    return labels[index] if index >= 0 else None
