"""Which op each GPU event is costed under, and that op as cost models see it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.costs.categories import category_of
from tracelens_mcp.engine.costs.model import OpCall
from tracelens_mcp.engine.costs.registry import CostModel, model_for
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.kernel_categories import MATRIX_CATEGORIES
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.naming import named
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.trace import Trace

_ENCLOSING_OPS = 4  # how far out a call's parents go, and a wrapper is looked for


@dataclass(frozen=True, eq=False)
class CostedOps:
    """One entry for each GPU event of a trace."""

    op: Ints
    """Its owner; or, if that has no model, the op around it whose model covers nested ops."""
    call: Ints
    """Shared by the events of one execution of `op`. An event with no op is a call of its own."""
    delegates: Mask
    """Whether `op` leaves its matrix work to a nested op, which then has the cost."""
    contents: Ints
    """A hash of the ops inside `op`, where its model reads them; else 0."""


@memoised
def costed_ops(trace: Trace) -> CostedOps:
    gpu = trace.gpu
    # An op around a graph launch says nothing about the kernels in the graph.
    owner = np.where(gpu.in_graph & (gpu.op < gpu.launch) & ~gpu.joined, NONE, gpu.op)
    op = _raised_to_wrappers(trace, owner)
    replay = np.where(lookup(trace.host.captured, op, False), gpu.launch, NONE)
    call = Groups.by(op, replay, np.where(op < 0, np.arange(len(gpu)), NONE)).of_row
    return CostedOps(op, call, _delegates(trace, op), _contents(trace, op))


def modelled(trace: Trace, rows: Ints, test: Callable[[CostModel], bool] = bool) -> Mask:
    """Which of these op rows have a model that passes the test."""

    def passes(name: str) -> bool:
        model = model_for(OpCall(name, {}))
        return model is not None and test(model)

    return _named_ops(trace, rows, passes)


def op_call(trace: Trace, row: int, kernels: tuple[str, ...] = ()) -> OpCall:
    """The op at a host row, with the ops around it, and those inside it if its model reads them."""
    outer, parents = [row], _op_parents(trace)
    while len(outer) <= _ENCLOSING_OPS and (enclosing := int(parents[outer[-1]])) != NONE:
        outer.append(enclosing)
    parent = None
    for enclosing in outer[:0:-1]:
        parent = OpCall(trace.host_name(enclosing), trace.host_args(enclosing), parent=parent)
    call = OpCall(trace.host_name(row), trace.host_args(row), kernels, parent)
    model = model_for(call)
    if model is None or not model.reads_nested:
        return call
    inside = trace.descendants(row)
    inside = inside[trace.host.kind[inside] == HostKind.OP]
    nested = tuple(OpCall(trace.host_name(inner), trace.host_args(inner)) for inner in inside.tolist())
    return OpCall(call.name, call.args, kernels, parent, nested=nested)


@memoised
def _op_parents(trace: Trace) -> Ints:
    """For each host row that is an op, the op around it."""
    layer, parents = trace.layer(HostKind.OP), np.full(len(trace.host), NONE, np.int32)
    parents[layer.rows] = layer.parent_of(layer.rows)
    return parents


def _named_ops(trace: Trace, rows: Ints, test: Callable[[str], bool]) -> Mask:
    passing = rows >= 0
    passing[passing] = named(trace.names, trace.host.name[rows[passing]], test)
    return passing


def _raised_to_wrappers(trace: Trace, owner: Ints) -> Ints:
    op = owner.copy()
    pending = np.flatnonzero((owner >= 0) & ~modelled(trace, owner))
    outer = owner[pending]
    for _ in range(_ENCLOSING_OPS):
        outer = lookup(_op_parents(trace), outer)
        found = modelled(trace, outer, lambda model: model.wraps)
        op[pending[found]] = outer[found]
        pending, outer = pending[~found], outer[~found]
    return op


def _delegates(trace: Trace, op: Ints) -> Mask:
    """`aten::_convolution` may launch a transpose of its own beside the nested op that convolves."""

    def is_matrix(name: str) -> bool:
        call = OpCall(name, {})
        return model_for(call) is not None and category_of(call, "").startswith(MATRIX_CATEGORIES)

    matrix = _named_ops(trace, op, is_matrix)
    encloses_matrix, outer = np.zeros(len(trace.host), np.bool_), op[matrix]
    for _ in range(_ENCLOSING_OPS):
        outer = _op_parents(trace)[outer]
        outer = outer[outer >= 0]
        encloses_matrix[outer] = True
    # An expert layer's nested GEMMs are its router and shared experts, so its model judges for itself.
    judges = modelled(trace, op, lambda model: model.reads_nested)
    delegates: Mask = matrix & ~judges & lookup(encloses_matrix, op, False)
    return delegates


def _contents(trace: Trace, op: Ints) -> Ints:
    readers = op[modelled(trace, op, lambda model: model.reads_nested)]
    if not len(readers):
        return np.zeros(len(op), np.int64)
    inner: Ints = trace.layer(HostKind.OP).rows
    hashes = scrambled(scrambled(trace.host.name[inner]) + trace.host.args[inner])
    sums, outer = np.zeros(len(trace.host), np.int64), inner
    for _ in range(_ENCLOSING_OPS):
        outer = _op_parents(trace)[outer]
        outer, hashes = outer[outer >= 0], hashes[outer >= 0]
        np.add.at(sums, outer, hashes)
    return np.where(np.isin(op, readers), lookup(sums, op, 0), 0)


def scrambled(values: Ints) -> Ints:
    """Hashes whose wrapping sums tell one multiset of values from another."""
    mixed = (values.astype(np.int64) + 1) * 0x2545F4914F6CDD1D
    return (mixed ^ (mixed >> 29)) * 0x369DEA0F31A53F85
