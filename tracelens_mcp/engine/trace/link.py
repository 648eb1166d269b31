"""From a reader's rows to linked tables: order, the call tree, and each GPU event's owners."""

import dataclasses

import numpy as np

from tracelens_mcp.engine.trace.arrays import Groups, first_match
from tracelens_mcp.engine.trace.autograd import backward_nodes, find_forward_ops
from tracelens_mcp.engine.trace.columns import NONE, Ints, lookup
from tracelens_mcp.engine.trace.launch_links import find_early, find_launches, launch_notices
from tracelens_mcp.engine.trace.naming import is_communication, is_graph_launch, is_source_frame, named
from tracelens_mcp.engine.trace.nesting import Layer, parents, tree_order
from tracelens_mcp.engine.trace.overruns import clip_overruns
from tracelens_mcp.engine.trace.steps import find_steps, step_at
from tracelens_mcp.engine.trace.tables import AutogradFlows, GpuEvents, GpuKind, HostKind, HostSpans, Recording

# Other profilers start with the process, so nothing was queued before they began.
FORMATS_WITH_EARLY_EVENTS = {"pytorch"}


def link(raw: Recording) -> Recording:
    """Times in the result count from the first event."""
    recording = _sorted_from_zero(raw)
    names, gpu = recording.names, recording.gpu
    host = recording.host.replace(parent=parents(recording.host.thread, recording.host.end))
    ops, nodes = Layer(host, host.kind == HostKind.OP), backward_nodes(host, names)
    host = host.replace(forward=find_forward_ops(host, recording.flows, ops, nodes))

    launch = find_launches(host, gpu, names)
    in_graph = launch >= 0
    in_graph[in_graph] = named(names, host.name[launch[in_graph]], is_graph_launch)
    gpu, clipped = clip_overruns(host, gpu.replace(launch=launch, in_graph=in_graph), names)
    op = _owning_ops(host, gpu, launch, ops)
    site = np.maximum(launch, op)  # whichever is the inner one
    steps = find_steps(host, names)
    gpu = gpu.replace(
        op=op,
        call=number_calls(op, launch),
        step=step_at(host, steps, lookup(host.start, site)),
        early=recording.metadata.format in FORMATS_WITH_EARLY_EVENTS and find_early(gpu, launch),
        communication=(gpu.kind == GpuKind.KERNEL) & named(names, gpu.name, is_communication),
        **places(host, names, site, nodes),
    )
    linked = dataclasses.replace(recording, host=host, gpu=gpu, steps=steps, flows=AutogradFlows.of())
    notices = (*linked.metadata.notices, *clipped, *launch_notices(linked))
    return dataclasses.replace(linked, metadata=dataclasses.replace(linked.metadata, notices=notices))


def _sorted_from_zero(raw: Recording) -> Recording:
    host, gpu, memory, syncs = raw.host, raw.gpu, raw.memory, raw.syncs
    origin = min((int(times.min()) for times in (host.start, gpu.start, memory.time) if len(times)), default=0)
    host = host.take(tree_order(host))
    gpu = gpu.take(np.lexsort((gpu.correlation, gpu.end, gpu.start)))
    memory = memory.take(np.argsort(memory.time, kind="stable"))
    return dataclasses.replace(
        raw,
        metadata=dataclasses.replace(raw.metadata, base_ns=raw.metadata.base_ns + origin),
        host=host.replace(start=host.start - origin, end=host.end - origin),
        gpu=gpu.replace(start=gpu.start - origin, end=gpu.end - origin),
        memory=memory.replace(time=memory.time - origin),
        syncs=syncs.replace(start=syncs.start - origin, end=syncs.end - origin),
        flows=raw.flows.replace(time=raw.flows.time - origin),
    )


def _owning_ops(host: HostSpans, gpu: GpuEvents, launch: Ints, ops: Layer) -> Ints:
    op = ops.around(launch)
    unowned = np.flatnonzero((op < 0) & (gpu.external_id > 0))
    by_id = lookup(ops.rows, first_match(host.external_id[ops.rows], gpu.external_id[unowned]))
    # Before 2024 a kernel's external id was its correlation, so the id alone proves nothing. It is trusted where
    # there is no other route, and where the op lies inside the launch, as XLA's do inside a graph launch.
    only_route = (launch[unowned] < 0) & (gpu.correlation[unowned] == NONE)
    inside = (launch[unowned] >= 0) & (Layer(host, host.kind == HostKind.API).around(by_id) == launch[unowned])
    op[unowned] = np.where(only_route | inside, by_id, NONE)
    return op


def number_calls(op: Ints, launch: Ints) -> Ints:
    """The `call` column. An event with neither op nor launch is a call of its own."""
    site = np.where(op >= 0, op, launch)
    return Groups.by(np.where(site >= 0, site, -1 - np.arange(len(site)))).of_row


def places(host: HostSpans, names: list[str], site: Ints, nodes: Layer) -> dict[str, Ints]:
    """Where in the model each host row is: the `module`, `source`, `annotation` and `backward` columns."""
    is_source = host.kind == HostKind.FRAME
    is_source[is_source] = named(names, host.name[is_source], is_source_frame)
    node = nodes.around(site)
    forward = lookup(host.forward, node)
    found = {}
    for name, chosen in (("module", host.kind == HostKind.MODULE), ("source", is_source)):
        layer = Layer(host, chosen)
        own = layer.around(site)
        # What encloses a backward node is only the call of backward(); what it encloses is recompute.
        found[name] = np.where((forward >= 0) & (own < node), layer.around(forward), own)

    annotations = Layer(host, host.kind == HostKind.ANNOTATION)
    annotation = annotations.around(site)
    threads = host.thread[forward[forward >= 0]]
    if len(threads):  # backward runs on its own thread, while the forward thread waits inside its annotations
        orphans = np.flatnonzero((annotation < 0) & (node >= 0))
        waiting = np.full(len(orphans), np.bincount(threads).argmax())
        annotation[orphans] = annotations.enclosing(waiting, host.start[site[orphans]], host.start[site[orphans]])
    return {**found, "annotation": annotation, "backward": (node >= 0).astype(np.int8)}
