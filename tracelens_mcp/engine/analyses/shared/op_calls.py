"""Finds the op that each GPU event is costed under, and presents that op as the cost models see it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracelens_mcp.engine.catalogue.categories import Category
from tracelens_mcp.engine.catalogue.steps import ServingStep
from tracelens_mcp.engine.costs.categories import category_of
from tracelens_mcp.engine.costs.model import Cost, OpCall, weighted_mean
from tracelens_mcp.engine.costs.moe import routed_experts, routing
from tracelens_mcp.engine.costs.paged_attention import STEP_STATISTICS
from tracelens_mcp.engine.costs.registry import CostModel, cost_of, model_for, model_named
from tracelens_mcp.engine.trace.arrays import Groups, distinct, named
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.tables import HostKind, Interner
from tracelens_mcp.engine.trace.trace import Trace

# How many levels out a call's parents go, and a wrapper is looked for: enough for a chain such as conv2d > convolution
# > _convolution > cudnn_convolution.
_ENCLOSING_OPS = 4
_GIVEN_CONTEXT = "Every request is taken to have the context length passed as context_tokens."


@dataclass(frozen=True, eq=False)
class CostedOps:
    """The op that each GPU event of a trace is costed under."""

    op: Ints
    """The event's owner or, if that has no cost model, the op around it whose model covers nested ops."""
    call: Ints
    """Shared by the events of one execution of `op`. An event with no op is a call of its own."""
    delegates: Mask
    """Whether `op` leaves its matrix work to a nested op, which then has the cost."""
    contents: Ints
    """A hash of the ops inside `op` and of its partner in the other pass, where its model reads them; else 0."""


@memoised
def costed_ops(trace: Trace) -> CostedOps:
    """Find the op and the call that each GPU event is costed under."""
    gpu = trace.gpu
    # An op around a graph launch says nothing about the kernels in the graph.
    owner = np.where(gpu.in_graph & (gpu.op < gpu.launch) & ~gpu.joined, NONE, gpu.op)
    op = _raised_to_wrappers(trace, owner)
    replay = np.where(lookup(trace.host.captured, op, False), gpu.launch, NONE)
    call = Groups.by(op, replay, np.where(op < 0, np.arange(len(gpu)), NONE)).of_row
    contents = _nested_ops_hash(trace, op) + multiset_hash(lookup(trace.host.args, lookup(_partners(trace), op)))
    return CostedOps(op, call, _delegates_matrix_work(trace, op), contents)


def modelled(trace: Trace, rows: Ints, test: Callable[[CostModel], object] = bool) -> Mask:
    """Mark the op rows whose name has a cost model that passes the test."""
    models, of_name = named_models(trace)
    passing = np.array([model is not None and bool(test(model)) for model in models], np.bool_)
    return lookup(passing, lookup(of_name, lookup(trace.host.name, rows)), False)


@memoised
def named_models(trace: Trace) -> tuple[list[CostModel | None], Ints]:
    """Return the distinct cost models that the ops' names choose, and for each op's name the index of its own."""
    names, models = distinct(trace.host.name[trace.layer(HostKind.OP).rows]), Interner[CostModel | None]()
    of_name = np.full(len(trace.names), NONE, np.int32)
    of_name[names] = [models[model_named(trace.names[name])] for name in names.tolist()]
    return list(models), of_name


def op_call(trace: Trace, row: int, kernels: tuple[str, ...] = ()) -> OpCall:
    """Return the op at a host row, with the ops around it and whatever else its model asks for."""
    parent = _enclosing_call(trace, _op_parents(trace), row, _ENCLOSING_OPS)
    call = OpCall(trace.host_name(row), trace.host_args(row), kernels, parent)
    model = model_for(call)
    if model is None:
        return call
    if model.reads_nested:
        call = replace(call, nested=nested_calls(trace, row))
    if (partner_row := _partners(trace).item(row)) != NONE:
        partner = _bare_call(trace, partner_row)
        call = replace(call, forward=partner) if model.reads_forward else replace(call, backward=partner)
    return replace(call, context=_job_facts(trace)) if model.reads_job else call


def nested_calls(trace: Trace, row: int) -> tuple[OpCall, ...]:
    """Return the ops inside the op at a host row, in time order."""
    inside = trace.descendants(row)
    return tuple(_bare_call(trace, inner) for inner in inside[trace.host.kind[inside] == HostKind.OP].tolist())


def _bare_call(trace: Trace, row: int) -> OpCall:
    return OpCall(trace.host_name(row), trace.host_args(row))


@memoised
def _job_facts(trace: Trace) -> Mapping[str, int | None]:
    """Return the number of ranks, and that of the experts that the trace's routers choose among."""
    rows = trace.layer(HostKind.OP).rows
    routers = rows[modelled(trace, rows, lambda model: model.function is routing)]
    one_of_each = routers[Groups.by(trace.host.name[routers]).first].tolist()
    experts = routed_experts(_bare_call(trace, row) for row in one_of_each)
    return {"world_size": trace.metadata.world_size, "routed_experts": experts}


def _enclosing_call(trace: Trace, parents: Ints, row: int, levels: int) -> OpCall | None:
    """Return the op around a host row, with its own parents up to `levels` out."""
    if not levels or (outer := parents.item(row)) == NONE:
        return None
    return OpCall(
        trace.host_name(outer), trace.host_args(outer), parent=_enclosing_call(trace, parents, outer, levels - 1)
    )


@memoised
def _op_parents(trace: Trace) -> Ints:
    """Return, for each host row that is an op, the op around it."""
    layer, parents = trace.layer(HostKind.OP), np.full(len(trace.host), NONE, np.int32)
    parents[layer.rows] = layer.parents()
    return parents


def _raised_to_wrappers(trace: Trace, owner: Ints) -> Ints:
    """Replace each owner that has no cost model with the op around it whose model covers nested ops, if any."""
    op = owner.copy()
    pending = np.flatnonzero((owner >= 0) & ~modelled(trace, owner))
    outer = owner[pending]
    for _ in range(_ENCLOSING_OPS):
        outer = lookup(_op_parents(trace), outer)
        found = modelled(trace, outer, lambda model: model.wraps)
        op[pending[found]] = outer[found]
        pending, outer = pending[~found], outer[~found]
    return op


def _delegates_matrix_work(trace: Trace, op: Ints) -> Mask:
    """Mark the events whose op leaves its matrix work to a nested op.

    `aten::_convolution` may launch a transpose of its own beside the nested op that convolves.
    """

    def is_matrix(name: str) -> bool:
        return Category(category_of(OpCall(name, {}), "")).is_matrix

    matrix = modelled(trace, op)
    matrix[matrix] = named(trace.names, trace.host.name[op[matrix]], is_matrix)
    encloses_matrix, outer = np.zeros(len(trace.host), np.bool_), op[matrix]
    for _ in range(_ENCLOSING_OPS):
        outer = _op_parents(trace)[outer]
        outer = outer[outer >= 0]
        encloses_matrix[outer] = True
    # An expert layer's nested GEMMs are its router and shared experts, so its model judges for itself.
    judges = modelled(trace, op, lambda model: model.reads_nested)
    delegates: Mask = matrix & ~judges & lookup(encloses_matrix, op, False)
    return delegates


def _nested_ops_hash(trace: Trace, op: Ints) -> Ints:
    """Hash the ops inside each op whose model reads them, so that calls with other contents are costed apart."""
    reading_nested = op[modelled(trace, op, lambda model: model.reads_nested)]
    if not len(reading_nested):
        return np.zeros(len(op), np.int64)
    inner: Ints = trace.layer(HostKind.OP).rows
    hashes = multiset_hash(multiset_hash(trace.host.name[inner]) + trace.host.args[inner])
    sums, outer = np.zeros(len(trace.host), np.int64), inner
    for _ in range(_ENCLOSING_OPS):
        outer = _op_parents(trace)[outer]
        outer, hashes = outer[outer >= 0], hashes[outer >= 0]
        np.add.at(sums, outer, hashes)
    return np.where(np.isin(op, reading_nested), lookup(sums, op, 0), 0)


@memoised
def _partners(trace: Trace) -> Ints:
    """Return, for each host row whose model asks for it, its forward op or its backward node."""
    rows = trace.layer(HostKind.OP).rows
    nodes = rows[modelled(trace, rows, lambda model: model.reads_forward)]
    asking = rows[modelled(trace, rows, lambda model: model.reads_backward)]
    asking = asking[~trace.has_argument(asking, "Concrete Inputs")]
    if not len(nodes) and not len(asking):
        return np.broadcast_to(np.int32(NONE), len(trace.host))  # which takes no memory
    partners = np.full(len(trace.host), NONE, np.int32)
    partners[nodes] = trace.host.forward[nodes]
    if len(asking):
        partners[asking] = _backward_nodes(trace, asking)
    return partners


def _backward_nodes(trace: Trace, ops: Ints) -> Ints:
    """Find the backward node of each op, or of an op around it. It is the first op of that pass to record shapes."""
    backward = np.flatnonzero(trace.host.forward >= 0)
    backward = backward[trace.has_argument(backward, "Input Dims")]
    forward, first = np.unique(trace.host.forward[backward], return_index=True)
    node_of_row, nodes = np.full(len(trace.host), NONE, np.int64), np.full(len(ops), NONE, np.int64)
    node_of_row[forward] = backward[first]
    for _ in range(_ENCLOSING_OPS):
        nodes[nodes == NONE] = lookup(node_of_row, ops[nodes == NONE])
        ops = lookup(_op_parents(trace), ops)
    return nodes


def multiset_hash(values: Ints) -> Ints:
    """Hash each value so that the wrapping sums of the hashes tell one multiset of values from another."""
    mixed = (values.astype(np.int64) + 1) * 0x2545F4914F6CDD1D
    return (mixed ^ (mixed >> 29)) * 0x369DEA0F31A53F85


@memoised
def step_contexts(trace: Trace, context_tokens: int | None) -> list[Mapping[str, float] | None]:
    """Return each serving step's token statistics, or None where they are not known."""
    return [_step_context(step, context_tokens) if step else None for step in trace.serving_steps()]


def mean_cost(call: OpCall, contexts: Sequence[Mapping[str, float] | None], step_of_call: Ints) -> Cost | None:
    """Return the mean cost of calls whose work depends on their serving step, so that cost × count is their total."""
    steps, calls = np.unique(step_of_call, return_counts=True)
    used = [(contexts[step] if step >= 0 else None) or {} for step in steps.tolist()]
    costs = [cost for context in used if (cost := cost_of(replace(call, context={**call.context, **context})))]
    if len(costs) < len(used):
        return None
    mean = weighted_mean(costs, calls.tolist())
    if any("context_tokens" in context for context in used):
        return replace(mean, assumptions=(*mean.assumptions, _GIVEN_CONTEXT))
    return mean


def _step_context(step: ServingStep, context_tokens: int | None) -> Mapping[str, float] | None:
    """Return a step's token statistics, with those that it lacks estimated from `context_tokens`.

    The keys are those of vLLM's annotations: `c_` is for the context (prefill) requests, and `g_` for generation.
    """
    known: dict[str, float] = dict(step.statistics)
    if not known and step.tokens and step.phase in ("prefill", "decode"):
        known["c_sq" if step.phase == "prefill" else "g_sq"] = step.tokens
    if not any(known.values()):
        return None
    for group in "cg":
        keys = [key for key in STEP_STATISTICS if key[0] == group]
        tokens = known.get(f"{group}_sq", 0)
        if not tokens:
            known |= dict.fromkeys(keys, 0)
        elif not known.keys() >= set(keys):
            if context_tokens is None:
                return None
            requests = _request_count(step, group, known)
            context = max(context_tokens, tokens / requests)
            estimates = (tokens, round(requests * context), tokens * tokens / requests, tokens * context)
            known = dict(zip(keys, estimates, strict=True)) | known | {"context_tokens": context_tokens}
    return known


def _request_count(step: ServingStep, group: str, known: Mapping[str, float]) -> float:
    """Count a step's prefill or decode requests. In a mixed step, each decode request is taken to have one token."""
    if step.phase != "mixed":
        return step.requests or 1
    decodes = known.get("g_sq", 0)
    return decodes if group == "g" else max((step.requests or 0) - decodes, 1)
