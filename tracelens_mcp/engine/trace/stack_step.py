"""Copies modules and source lines into a trace without Python stacks, from a *stack step*: one step recorded with them.

Stacks slow the host so much that they distort a step's times, but every step makes the same calls. So the n-th call of
an op in one step is taken to be its n-th call in the other, provided that both steps make equally many.
"""

import dataclasses

import numpy as np

from tracelens_mcp.engine.runtime.errors import TraceLensError
from tracelens_mcp.engine.trace.arrays import Groups, first_match, occurrence
from tracelens_mcp.engine.trace.columns import NONE, Ints, Table, lookup
from tracelens_mcp.engine.trace.extended import ExtendedRecording
from tracelens_mcp.engine.trace.link import backward_nodes, model_locations
from tracelens_mcp.engine.trace.nesting import SpanLayer
from tracelens_mcp.engine.trace.tables import HostKind, Interner, Recording
from tracelens_mcp.engine.trace.trace import Trace

THREAD_LABEL = "stack step"
# A step in which fewer calls pair up runs other code, and those that do may do so by chance. The share is a judgement
# that leaves room for a step that also logs or loads a batch.
MIN_PAIRED_SHARE = 0.8
_STACK_KINDS = (HostKind.FRAME, HostKind.MODULE)


@dataclasses.dataclass(frozen=True, eq=False)
class _Calls(Table):
    """The ops in a trace's steps, and the launches outside any op, in time order."""

    row: Ints
    step: Ints
    name: Ints  # numbered alike in both traces, as is `outer_name`
    outer_name: Ints  # of the op around it, or NONE


def lend_stacks(trace: Trace, stack_step: Trace) -> Recording:
    """Give each op and GPU event the module and source line of the same call in the stack step."""
    if not stack_step.ran_with_stacks():
        raise TraceLensError("not_available", "It holds no Python stacks.")
    counterpart = _counterparts(trace, stack_step)
    if (counterpart == NONE).all():
        raise TraceLensError("not_available", "Its ops differ from those of every step here.")
    extended = ExtendedRecording(trace.recording, THREAD_LABEL)
    new_row = extended.append(stack_step, np.isin(stack_step.host.kind, _STACK_KINDS))
    recording, gpu = extended.recording(), trace.gpu

    stack = np.full(len(recording.host), NONE)
    stack[: len(counterpart)] = lookup(new_row, stack_step.layer(*_STACK_KINDS).around(counterpart))

    sites = lookup(counterpart, np.where(gpu.op >= 0, gpu.op, gpu.launch))
    nodes = backward_nodes(stack_step.host, stack_step.names)
    locations = model_locations(stack_step.host, stack_step.names, sites, nodes)
    gpu = gpu.replace(  # an event that a graph capture has located keeps that location
        module=np.where(gpu.joined, gpu.module, lookup(new_row, locations["module"])),
        source=np.where(gpu.joined, gpu.source, lookup(new_row, locations["source"])),
    )
    return dataclasses.replace(recording, host=recording.host.replace(stack=stack), gpu=gpu)


def _counterparts(trace: Trace, stack_step: Trace) -> Ints:
    """Find each host row's counterpart in the stack step, or NONE. An API call inside an op gets that of its op."""
    names = Interner[str]()
    ours, theirs = _calls(trace, names), _calls(stack_step, names)
    theirs = theirs.take(theirs.step == 0)
    found = _paired_rows(ours, theirs)
    steps = Groups.by(ours.step)
    is_alike = steps.sum(found >= 0) >= MIN_PAIRED_SHARE * np.maximum(steps.sizes(), len(theirs))
    counterpart = np.full(len(trace.host), NONE)
    counterpart[ours.row] = np.where(is_alike[steps.of_row], found, NONE)
    api = trace.layer(HostKind.API).rows
    op = trace.layer(HostKind.OP).around(api)
    counterpart[api] = np.where(op >= 0, lookup(counterpart, op), counterpart[api])
    return counterpart


def _paired_rows(ours: _Calls, theirs: _Calls) -> Ints:
    """Pair the n-th of m like calls in each of our steps with the n-th of m in theirs, and give its row or NONE."""
    step = np.append(ours.step, np.full(len(theirs), NONE))
    names = Groups.by(np.append(ours.name, theirs.name), np.append(ours.outer_name, theirs.outer_name)).of_row
    in_step = Groups.by(step, names)
    key = Groups.by(names, in_step.sizes()[in_step.of_row], occurrence(in_step.of_row)).of_row
    return lookup(theirs.row, first_match(key[len(ours) :], key[: len(ours)]))


def _calls(trace: Trace, names: Interner[str]) -> _Calls:
    """List the calls in a trace's steps. `names` numbers the names of both traces."""
    host, gpu = trace.host, trace.gpu
    ops = SpanLayer(host, (host.kind == HostKind.OP) & ~host.captured)
    bare_launches = np.unique(gpu.launch[(gpu.op == NONE) & (gpu.launch >= 0)])
    rows = np.append(ops.rows, bare_launches)
    outer = np.append(ops.parents(), np.full(len(bare_launches), NONE))
    step = trace.steps.at(host.start[rows])
    order = np.argsort(host.start[rows], kind="stable")
    order = order[step[order] >= 0]
    shared = np.array([names[name] for name in trace.names], np.int64)
    rows, outer = rows[order], outer[order]
    outer_name = lookup(shared, lookup(host.name, outer))
    return _Calls(row=rows, step=step[order], name=shared[host.name[rows]], outer_name=outer_name)
