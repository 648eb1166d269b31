"""Builds a trace's allocation history, and reads from its ops what was allocated before the recording."""

import re
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.shared.host_sites import source_frames, span_name
from tracelens_mcp.engine.analyses.shared.memory_use import device_memory_events
from tracelens_mcp.engine.catalogue import allocations as names
from tracelens_mcp.engine.catalogue.distributed import FSDP_BACKWARD, FSDP_HOOK
from tracelens_mcp.engine.catalogue.ops import AUTOGRAD_NODE, BACKWARD_NODE
from tracelens_mcp.engine.catalogue.spans import is_optimizer_step, module_class
from tracelens_mcp.engine.catalogue.workloads import CAST_OP
from tracelens_mcp.engine.costs.operands import operands_of
from tracelens_mcp.engine.trace.allocations import (
    NO_SITE,
    Activity,
    AllocationHistory,
    FailedAllocation,
    Site,
    pair_events,
)
from tracelens_mcp.engine.trace.arrays import Groups, named
from tracelens_mcp.engine.trace.columns import Ints, Mask, lookup
from tracelens_mcp.engine.trace.nesting import SpanLayer
from tracelens_mcp.engine.trace.tables import HostKind, Interner, MemoryEvents
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View

_RETURN_NS = 20_000  # A function frees its locals just after the range around its body has closed; seen to take 4 µs.


@dataclass(frozen=True)
class ModelHints:
    """What a trace's ops say about tensors whose allocation it did not see."""

    weight_sizes: tuple[int, ...] = ()
    """The bytes of each weight that a layer's op was given."""
    tied_bytes: int = 0
    """Those of embeddings that have the shape of a linear layer's weight, and so may be that weight."""
    moments: int | None = None
    """The tensors that the optimizer keeps for each parameter."""


def allocation_history(view: View) -> AllocationHistory:
    """Follow the blocks on the view's GPU through the whole trace, which must have memory events for it."""
    events = device_memory_events(view)
    op, site, sites = _sites(view.trace, events)
    first = max(int(events.allocated[0] - events.bytes[0]), 0)
    return AllocationHistory(
        time_ns=np.append(events.time[0], events.time),
        allocated=np.append(first, events.allocated),
        reserved=np.append(events.reserved[0], events.reserved),
        activity=np.array([each.activity for each in sites], np.int8)[np.append(NO_SITE, site)],
        blocks=pair_events(events.address, events.bytes, site, op),
        sites=sites,
        failures=[
            FailedAllocation(at + 1, int(events.failed_bytes[at]), int(site[at]), None)
            for at in np.flatnonzero(events.failed_bytes).tolist()
        ],
    )


def spans_named(trace: Trace, pattern: re.Pattern[str]) -> Mask:
    """Mark the host spans whose name matches."""
    return trace.spans_named(pattern.search)


def _sites(trace: Trace, events: MemoryEvents) -> tuple[Ints, Ints, list[Site]]:
    """Find each event's outermost op and its site. A backward node takes the module and line of its forward op."""
    host, ops, modules = trace.host, trace.layer(HostKind.OP), trace.layer(HostKind.MODULE)
    op = ops.outermost_enclosing(events.thread, events.time)
    forward = lookup(host.forward, op)

    def place_in(layer: SpanLayer) -> Ints:
        own = layer.enclosing(events.thread, events.time, events.time)
        lent = np.flatnonzero(lookup(host.stack, op) >= 0)
        own[lent] = layer.around(trace.in_stack(op[lent]))
        of_forward = layer.around(trace.in_stack(forward))
        return np.where((forward >= 0) & (own < trace.in_stack(op)), of_forward, own)

    def inside(pattern: re.Pattern[str]) -> Mask:
        return _around(trace, spans_named(trace, pattern) & (host.kind == HostKind.OP), events) >= 0

    module, source, activity = place_in(modules), place_in(source_frames(trace)), _activities(trace, events)
    in_fsdp = _around(trace, spans_named(trace, FSDP_HOOK), events) >= 0
    flags = inside(names.SOFTMAX), inside(names.CROSS_ENTROPY), inside(CAST_OP), in_fsdp  # in the order of `Site`
    groups = Groups.by(*(lookup(host.name, rows) for rows in (op, module, source)), activity, *flags)
    paths = list(modules.outwards(module[groups.first])) or [module[groups.first]]
    sites: Interner[Site] = Interner([(Site(), NO_SITE)])
    numbers = [
        sites[
            Site(
                span_name(trace, op[at]) if op[at] >= 0 else None,
                tuple(module_class(trace.host_name(row)) for row in path if row >= 0),
                trace.host_name(source[at]) if source[at] >= 0 else None,
                Activity(activity[at]),
                *(bool(flag[at]) for flag in flags),
            )
        ]
        for at, path in zip(groups.first.tolist(), np.column_stack(paths[::-1]).tolist(), strict=True)
    ]
    return op, np.array(numbers)[groups.of_row], list(sites)


def _around(trace: Trace, spans: Mask, events: MemoryEvents) -> Ints:
    return SpanLayer(trace.host, spans).enclosing(events.thread, events.time, events.time)


def _activities(trace: Trace, events: MemoryEvents) -> Ints:
    host, nodes = trace.host, spans_named(trace, AUTOGRAD_NODE)
    step = _around(trace, trace.spans_named(is_optimizer_step), events)
    # An optimizer that is given a closure runs the forward and backward passes inside its step, before the update.
    node_starts = np.sort(host.start[nodes])
    updating = np.searchsorted(node_starts, events.time) == np.searchsorted(node_starts, lookup(host.end, step))
    hooks = spans_named(trace, FSDP_BACKWARD)  # FSDP's last hook of a backward pass runs in no node
    in_backward = _around(trace, nodes | hooks, events) >= 0
    in_backward |= (events.bytes < 0) & (_around(trace, hooks, events.replace(time=events.time - _RETURN_NS)) >= 0)
    if len(node_starts) and not spans_named(trace, BACKWARD_NODE).any():
        # Before 2022 autograd's thread freed and added tensors between the nodes' spans.
        forward_threads = host.thread[(host.sequence >= 0) & (host.kind == HostKind.OP) & ~nodes & (host.parent < 0)]
        own = np.setdiff1d(host.thread[nodes], np.append(forward_threads, host.thread[trace.steps.marks]))
        in_backward |= np.isin(events.thread, own)
    return np.select(
        [_around(trace, spans_named(trace, names.ACCUMULATE_GRAD), events) >= 0, in_backward, (step >= 0) & updating],
        [Activity.ACCUMULATING, Activity.BACKWARD, Activity.OPTIMIZER],
        Activity.FORWARD,
    )


def model_hints(trace: Trace) -> ModelHints:
    """Read the weights' sizes from the ops' shapes, and the optimizer's state from its name."""
    if spans_named(trace, FSDP_HOOK).any():  # the ops are given gathered weights, of which a rank keeps a shard
        return ModelHints(moments=_moments(trace))
    host = trace.host
    layers = SpanLayer(host, trace.spans_named(names.WEIGHT_SLOTS.__contains__) & (host.args >= 0))
    rows = layers.rows[layers.parents() < 0]  # autocast calls an op again, with a copy of the weight
    if len(rows) and len(trace.steps):
        step = trace.steps.at(host.start[rows])
        rows = rows[step == np.bincount(step + 1).argmax() - 1]
    module = lookup(host.name, trace.layer(HostKind.MODULE).around(trace.in_stack(rows)))
    calls = Groups.by(host.name[rows], host.args[rows])
    weights = [
        tuple((operand.dims, operand.bytes) for operand in map(operands_of(trace.host_args(row)).at, slots))
        for row in rows[calls.first].tolist()
        for slots in [names.WEIGHT_SLOTS[trace.host_name(row)]]
    ]
    # A module that is called again has the same weights. Outside modules, each call is taken to have its own.
    owners = np.where(module >= 0, module, -1 - np.arange(len(rows))).tolist()
    is_embedding = named(trace.names, host.name[rows], names.EMBEDDING.__eq__).tolist()
    used = set(zip(owners, is_embedding, (weights[call] for call in calls.of_row.tolist()), strict=True))
    linear = {tensors[0] for _, embeds, tensors in used if not embeds}
    return ModelHints(
        weight_sizes=tuple(size for _, _, tensors in used for _, size in tensors if size),
        tied_bytes=sum(tensors[0][1] for _, embeds, tensors in used if embeds and tensors[0] in linear),
        moments=_moments(trace),
    )


def _moments(trace: Trace) -> int | None:
    steps = trace.spans_named(is_optimizer_step)
    if not steps.any() or spans_named(trace, names.SHARDED_OPTIMIZER).any():
        return None
    name = trace.host_name(int(steps.argmax()))
    if names.TWO_MOMENT_OPTIMIZER.search(name):
        return 2
    if names.SGD_OPTIMIZER.search(name):
        return int(runs_inside(trace, names.MOMENTUM_UPDATE, steps))
    return 1 if names.ONE_MOMENT_OPTIMIZER.search(name) else None


def runs_inside(trace: Trace, op: re.Pattern[str], spans: Mask) -> bool:
    """Tell whether an op of this name runs inside one of the spans."""
    return bool((SpanLayer(trace.host, spans).around(np.flatnonzero(spans_named(trace, op))) >= 0).any())
