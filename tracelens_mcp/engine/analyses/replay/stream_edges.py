"""Which GPU events waited for events on other streams."""

from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.host_time.waits import api_rows
from tracelens_mcp.engine.analyses.replay.program import Program
from tracelens_mcp.engine.trace.arrays import Groups, first_match
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, Table, column, lookup
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.naming import named
from tracelens_mcp.engine.trace.tables import SyncKind, SyncRecords

UNEXPLAINED_NS = 10_000  # a start this much later than its launch and its stream allow waited for something else


@dataclass(frozen=True, eq=False)
class StreamEdges(Table):
    source: Ints = column(np.int64)
    target: Ints = column(np.int64)
    inferred: Mask = column(np.bool_, absent=True)


def stream_edges(program: Program) -> StreamEdges:
    """Recorded waits where there are any, else inferred ones. No edge contradicts the measured times."""
    if len(program.streams) < 2:
        return StreamEdges.of()
    syncs = program.view.trace.recording.syncs
    waits = syncs.take((syncs.kind == SyncKind.STREAM_WAIT_EVENT) & (syncs.device == program.view.device_id))
    known = [_recorded(program, waits)] if len(waits) else [_producers(program), *_consumers(program)]
    edges = _possible(program, StreamEdges.concat(known))
    return _possible(program, StreamEdges.concat([edges, _late_starts(program, edges)]))


def recorded_sources(program: Program, records: SyncRecords) -> Ints:
    """The last event that each record's stream had been given when its event was recorded, else NONE."""
    trace = program.view.trace
    calls = api_rows(trace)
    recording_call = lookup(calls, first_match(trace.host.correlation[calls], records.awaited_correlation))
    known = (recording_call >= 0) & (records.awaited_correlation > 0)
    stream = np.where(known, records.awaited_stream, NONE)
    return last_on_stream(program, stream, program.issued_by(lookup(trace.host.start, recording_call)))


def last_on_stream(program: Program, stream: Ints, slot: Ints) -> Ints:
    found = np.full(len(slot), NONE, np.int64)
    for one in np.unique(stream[stream >= 0]):
        found[stream == one] = program.last_issued(slot[stream == one], program.view.gpu.stream == one)
    return found


def _recorded(program: Program, waits: SyncRecords) -> StreamEdges:
    trace = program.view.trace
    calls = api_rows(trace)
    call = lookup(calls, first_match(trace.host.correlation[calls], waits.correlation))
    slot = program.issued_by(np.where(call >= 0, lookup(trace.host.start, call), waits.start))
    target = np.full(len(waits), NONE, np.int64)
    for one in np.unique(waits.stream):
        target[waits.stream == one] = program.next_issued(slot[waits.stream == one], program.view.gpu.stream == one)
    return StreamEdges.of(source=recorded_sources(program, waits), target=target, inferred=False)


def _producers(program: Program) -> StreamEdges:
    """A collective waits for the computation issued just before it."""
    communication = program.view.gpu.communication
    target = np.flatnonzero(communication)
    return StreamEdges.of(source=program.last_issued(program.slot[target], ~communication), target=target)


def _consumers(program: Program) -> list[StreamEdges]:
    """After a stream-wait call, the next computation waits for what other streams finished before it began."""
    trace, gpu = program.view.trace, program.view.gpu
    host, calls = trace.host, api_rows(trace)
    waits = np.sort(host.start[calls[named(trace.names, host.name[calls], lambda name: "StreamWaitEvent" in name)]])

    # A collective's own waits are for its producer: those inside its op, or with no op the one just before it.
    ops = gpu.op[gpu.communication & (gpu.op >= 0) & ~gpu.in_graph]
    own = Intervals.union(host.start[ops], host.end[ops]).overlap(waits, waits + 1) > 0
    slot = program.issued_by(waits)
    following = np.append(program.order, NONE)[slot]
    own |= lookup(gpu.communication & (gpu.op < 0), following, False) & (np.diff(slot, append=NONE) != 0)

    slot = np.unique(slot[~own])
    target = program.next_issued(slot, ~gpu.communication)
    return [StreamEdges.of(source=found, target=target) for found in program.finished(slot, lookup(gpu.start, target))]


def _late_starts(program: Program, known: StreamEdges) -> StreamEdges:
    """An event that started late for no known reason waited for whatever ended just before it."""
    gpu = program.view.gpu
    ready = np.maximum(program.issued + program.latency, program.stream_free + program.gap)
    np.maximum.at(ready, known.target, gpu.end[known.source])
    target = np.flatnonzero(gpu.start > ready + UNEXPLAINED_NS)
    source = program.last_finished(program.slot[target], gpu.start[target])
    return StreamEdges.of(source=np.where(lookup(gpu.end, source) > ready[target], source, NONE), target=target)


def _possible(program: Program, edges: StreamEdges) -> StreamEdges:
    """Those that the measured run allows, without repeats: a stream need wait for an event only once."""
    gpu = program.view.gpu
    edges = edges.take((edges.source >= 0) & (edges.target >= 0))
    source, target = edges.source, edges.target
    allowed = (gpu.stream[source] != gpu.stream[target]) & (program.run[source] == program.run[target])
    allowed &= (program.slot[source] < program.slot[target]) & (
        ~edges.inferred | (gpu.end[source] <= gpu.start[target])
    )
    edges = edges.take(allowed)
    edges = edges.take(np.lexsort((edges.inferred, program.slot[edges.target])))
    return edges.take(Groups.by(edges.source, gpu.stream[edges.target]).first)
