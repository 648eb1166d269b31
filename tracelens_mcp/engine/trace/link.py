"""Links a reader's rows: sorts them, builds the call tree, and finds each GPU event's launch, op and step."""

import dataclasses

import numpy as np

from tracelens_mcp.engine.catalogue.api import is_graph_launch
from tracelens_mcp.engine.catalogue.kernels import COPY_AS_KERNEL, FILL_AS_KERNEL, is_communication
from tracelens_mcp.engine.catalogue.ops import BACKWARD_NODE, BARE_BACKWARD_NODE
from tracelens_mcp.engine.catalogue.spans import is_source_frame
from tracelens_mcp.engine.catalogue.user_rules import user_rule_for
from tracelens_mcp.engine.trace.arrays import Groups, first_match, named
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.launch_links import find_early, find_launches, launch_notices
from tracelens_mcp.engine.trace.nesting import SpanLayer, parents, tree_order
from tracelens_mcp.engine.trace.overruns import clip_overruns
from tracelens_mcp.engine.trace.step_finding import find_steps, step_of_events
from tracelens_mcp.engine.trace.tables import AutogradFlows, GpuEvents, GpuKind, HostKind, HostSpans, Recording

_METADATA = "Collective name"


def link(recording: Recording) -> Recording:
    """Fill the columns that readers leave out. Times in the result count from the first event."""
    order, columns = tree_order(recording.host), recording.host.narrowed().columns()
    recording = dataclasses.replace(recording, host=HostSpans.of())  # the largest table is never held twice
    recording = _sorted_from_zero(dataclasses.replace(recording, host=HostSpans.moved_from(columns, order)))
    del order
    names, gpu = recording.names, recording.gpu
    host = recording.host.replace(parent=parents(recording.host.thread, recording.host.end))
    ops, nodes = SpanLayer(host, host.kind == HostKind.OP), backward_nodes(host, names)
    host = host.replace(forward=_forward_ops(host, recording.flows, ops, nodes))

    launch = find_launches(host, gpu, names)
    in_graph = launch >= 0
    in_graph[in_graph] = named(names, host.name[launch[in_graph]], is_graph_launch)
    gpu, clipped = clip_overruns(host, gpu.replace(launch=launch, in_graph=in_graph), names)
    op = _owning_ops(host, gpu, launch, ops)
    site = np.maximum(launch, op)  # whichever is the inner one
    gpu = gpu.replace(
        op=op,
        call=_number_calls(op, launch),
        early=find_early(gpu, launch) if recording.metadata.capabilities.starts_mid_run else False,
        communication=_communication(recording, gpu, op),
        **model_locations(host, names, site, nodes),
    )
    linked = dataclasses.replace(recording, host=host, gpu=gpu, flows=AutogradFlows.of())
    steps = find_steps(linked)
    linked = dataclasses.replace(linked, gpu=gpu.replace(step=step_of_events(linked, steps)), steps=steps)
    notices = (*linked.metadata.notices, *clipped, *launch_notices(linked))
    return dataclasses.replace(linked, metadata=dataclasses.replace(linked.metadata, notices=notices))


def _sorted_from_zero(raw: Recording) -> Recording:
    """Sort the tables other than the host's, and move the origin of time to the first event."""
    host, gpu, memory, syncs = raw.host, raw.gpu, raw.memory, raw.syncs
    origin = min((int(times.min()) for times in (host.start, gpu.start, memory.time) if len(times)), default=0)
    gpu = gpu.take(np.lexsort((gpu.correlation, gpu.end, gpu.start)))
    memory = memory.take(np.argsort(memory.time, kind="stable"))
    return dataclasses.replace(
        raw,
        metadata=dataclasses.replace(raw.metadata, base_ns=raw.metadata.base_ns + origin),
        host=host.replace(start=host.start - origin, end=host.end - origin) if origin else host,
        gpu=gpu.replace(start=gpu.start - origin, end=gpu.end - origin),
        memory=memory.replace(time=memory.time - origin),
        syncs=syncs.replace(start=syncs.start - origin, end=syncs.end - origin),
        flows=raw.flows.replace(time=raw.flows.time - origin),
    )


def _owning_ops(host: HostSpans, gpu: GpuEvents, launch: Ints, ops: SpanLayer) -> Ints:
    """Find the op of each GPU event: the innermost around its launch, else the one with its external id."""
    op = ops.around(launch)
    unowned = np.flatnonzero((op < 0) & (gpu.external_id > 0))
    by_id = lookup(ops.rows, first_match(host.external_id[ops.rows], gpu.external_id[unowned]))
    # Before 2024 a kernel's external id was its correlation, so the id alone proves nothing. It is trusted where
    # there is no other route, and where the op lies inside the launch, as XLA's do inside a graph launch.
    only_route = (launch[unowned] < 0) & (gpu.correlation[unowned] == NONE)
    inside = (launch[unowned] >= 0) & (SpanLayer(host, host.kind == HostKind.API).around(by_id) == launch[unowned])
    op[unowned] = np.where(only_route | inside, by_id, NONE)
    return op


def _communication(recording: Recording, gpu: GpuEvents, op: Ints) -> Mask:
    """Mark the kernels that communicate, by their names or by a collective's metadata on them or on their op."""
    names, op_args = recording.names, lookup(recording.host.args, op)
    described = recording.has_key(gpu.args, _METADATA) | recording.has_key(op_args, _METADATA)
    described[described] = ~named(names, gpu.name[described], _overrules_metadata)
    communication: Mask = (gpu.kind == GpuKind.KERNEL) & (described | named(names, gpu.name, is_communication))
    return communication


def _overrules_metadata(kernel: str) -> bool:
    """Tell whether the name decides all the same: the user has a rule for it, or it is the runtime's local copy."""
    return bool(user_rule_for(kernel) or COPY_AS_KERNEL.search(kernel) or FILL_AS_KERNEL.search(kernel))


def _number_calls(op: Ints, launch: Ints) -> Ints:
    """Build the `call` column. An event with neither op nor launch is a call of its own."""
    site = np.where(op >= 0, op, launch)
    return Groups.by(np.where(site >= 0, site, -1 - np.arange(len(site)))).of_row


def model_locations(host: HostSpans, names: list[str], site: Ints, nodes: SpanLayer) -> dict[str, Ints]:
    """Find where in the model each host row is, as the `module`, `source`, `annotation` and `backward` columns."""
    is_source = host.kind == HostKind.FRAME
    is_source[is_source] = named(names, host.name[is_source], is_source_frame)
    node = nodes.around(site)
    forward = lookup(host.forward, node)
    found = {}
    for name, chosen in (("module", host.kind == HostKind.MODULE), ("source", is_source)):
        layer = SpanLayer(host, chosen)
        own = layer.around(site)
        # What encloses a backward node is only the call of backward(); what it encloses is recompute.
        found[name] = np.where((forward >= 0) & (own < node), layer.around(forward), own)

    annotations = SpanLayer(host, host.kind == HostKind.ANNOTATION)
    annotation = annotations.around(site)
    threads = host.thread[forward[forward >= 0]]
    if len(threads):  # backward runs on its own thread, while the forward thread waits inside its annotations
        orphans = np.flatnonzero((annotation < 0) & (node >= 0))
        waiting = np.full(len(orphans), np.bincount(threads).argmax())
        annotation[orphans] = annotations.enclosing(waiting, host.start[site[orphans]], host.start[site[orphans]])
    if host.process_wide.any():
        annotation = np.where(annotation >= 0, annotation, _process_wide_around(host, site))
    return {**found, "annotation": annotation, "backward": (node >= 0).astype(np.int8)}


def _process_wide_around(host: HostSpans, rows: Ints) -> Ints:
    """Find the innermost process-wide annotation around each host row, whichever thread opened it."""
    wide = np.flatnonzero(host.process_wide & (host.kind == HostKind.ANNOTATION))
    wide = wide[np.lexsort((-host.end[wide], host.start[wide]))]
    on_one_thread = SpanLayer(host.take(wide).replace(thread=0), np.ones(len(wide), np.bool_))
    thread = np.where(rows >= 0, 0, NONE)
    return lookup(wide, on_one_thread.enclosing(thread, lookup(host.start, rows), lookup(host.end, rows)))


def backward_nodes(host: HostSpans, names: list[str]) -> SpanLayer:
    """Find the spans in which autograd runs one node of a backward pass."""
    is_op = host.kind == HostKind.OP
    chosen = is_op.copy()
    chosen[is_op] = named(names, host.name[is_op], BACKWARD_NODE.search)
    if not chosen.any():
        chosen[is_op] = named(names, host.name[is_op], BARE_BACKWARD_NODE.search)
    return SpanLayer(host, chosen)


def _forward_ops(host: HostSpans, flows: AutogradFlows, ops: SpanLayer, nodes: SpanLayer) -> Ints:
    """Build the `forward` column, in which every op inside a backward node has the node's forward op.

    The profiler's flow arrows decide where it drew them, and sequence numbers elsewhere.
    """
    forward = np.full(len(host), NONE, np.int32)
    if not len(nodes.rows):
        return forward
    node_of_op = nodes.around(ops.rows)
    numbered = ops.rows[host.sequence[ops.rows] >= 0]
    forward[nodes.rows] = _by_sequence(host, ops.rows[(node_of_op < 0) & (host.sequence[ops.rows] >= 0)], nodes.rows)

    tails, heads = flows.take(~flows.is_backward), flows.take(flows.is_backward)
    started = lookup(_starting_at(host, numbered, tails), first_match(tails.id, heads.id))
    node = nodes.enclosing(heads.thread, heads.time, heads.time + 1)
    whole = (started >= 0) & (node >= 0)
    forward[node[whole]] = started[whole]

    forward[ops.rows] = lookup(forward, node_of_op)
    return forward


def _by_sequence(host: HostSpans, candidates: Ints, nodes: Ints) -> Ints:
    """Find each node's forward op by sequence number. Of several ops that show one number, the last made the node."""
    latest_first = candidates[np.argsort(host.start[candidates], kind="stable")[::-1]]
    found = lookup(latest_first, first_match(host.sequence[latest_first], host.sequence[nodes]))
    return np.where(lookup(host.start, found) <= host.start[nodes], found, NONE)


def _starting_at(host: HostSpans, candidates: Ints, flows: AutogradFlows) -> Ints:
    """Find the innermost of the candidate ops that starts at each flow event, on its thread."""
    innermost_first = candidates[::-1]
    moment = Groups.by(
        np.concatenate([host.thread[innermost_first], flows.thread]),
        np.concatenate([host.start[innermost_first], flows.time]),
    ).of_row
    return lookup(innermost_first, first_match(moment[: len(candidates)], moment[len(candidates) :]))
