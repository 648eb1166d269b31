"""Finds what waited for what: streams for other streams (`stream_edges`), and the host for the GPU (`host_points`)."""

from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.shared.host_threads import driving_threads
from tracelens_mcp.engine.analyses.shared.host_waits import WaitKind, api_rows, blocking_calls
from tracelens_mcp.engine.analyses.shared.replay.submissions import LaunchQueue, Submissions
from tracelens_mcp.engine.catalogue.api import STREAM_WAIT_EVENT
from tracelens_mcp.engine.trace.arrays import Groups, first_match, named
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, Table, column, lookup
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.tables import SyncKind, SyncRecords

# An event that starts this much later than its launch and its stream allow waited for something else. A judgement:
# above the jitter of a launch, and below most waits that matter.
UNEXPLAINED_DELAY_NS = 10_000
# How far the GPU's clock may seem to run behind the host's. A judgement: more would take work that was still running
# for finished.
CLOCK_SKEW_NS = 20_000
# An event that runs past another's start by less than this share of its own time, and less than that skew, may still
# be what the other waited for. A judgement: no chance overlap is so slight beside a wait so long.
_SLIGHT_OVERLAP_SHARE = 0.001
WAKE_UP_NS = 50_000  # A blocked call returns within this of the end of what it waits for.


@dataclass(frozen=True, eq=False)
class StreamEdges(Table):
    """Waits between streams: each `target` event could not start until its `source` had ended."""

    source: Ints = column(np.int64)
    target: Ints = column(np.int64)
    inferred: Mask = column(np.bool_, absent=True)


@dataclass(frozen=True, eq=False)
class HostPoints(Table):
    """The moments at which the host issued work, came back from waiting for it, or entered or left a step.

    All threads share one sequence, which is exact where they take turns, as the main and autograd threads do.
    """

    time: Ints = column(np.int64)
    slot: Ints = column(np.int32)  # it comes before the event in this slot
    run: Ints = column(np.int32)
    source: Ints = column(np.int32)  # the event that it waits for
    launch: Ints = column(np.int32)  # index into the submissions' launches
    sync: Ints = column(np.int32)  # the host row of a blocking call
    edge: Ints = column(np.int32)  # 2 * N where the host enters the Nth step in scope, and 1 more where it leaves
    inferred: Mask = column(np.bool_, absent=False)


def stream_edges(submissions: Submissions) -> StreamEdges:
    """Find the waits between streams: the recorded ones where there are any, else inferred ones.

    No edge contradicts the measured times.
    """
    if len(submissions.streams) < 2:
        return StreamEdges.of()
    syncs = submissions.view.trace.recording.syncs
    waits = syncs.take((syncs.kind == SyncKind.STREAM_WAIT_EVENT) & (syncs.device == submissions.view.device_id))
    if len(waits):
        known = [_recorded_edges(submissions, waits)]
    else:
        known = [_producer_edges(submissions), *_consumer_edges(submissions)]
    edges = _feasible_edges(submissions, StreamEdges.concat(known))
    return _feasible_edges(submissions, StreamEdges.concat([edges, _late_start_edges(submissions, edges)]))


def host_points(submissions: Submissions, queue: LaunchQueue) -> tuple[HostPoints, Intervals]:
    """Return the host's points, by run and time, and the intervals in which it was blocked rather than working."""
    launches, gpu, host = submissions.launches, submissions.view.gpu, submissions.view.trace.host
    if not len(launches.row):
        return HostPoints.of(), Intervals.between(0, 0)
    rows, kinds = _delaying_calls(submissions)
    own_cost = min(launches.cost, int((host.end[rows] - host.start[rows]).min(initial=launches.cost)))
    blocked = Intervals.union(
        np.concatenate([host.start[rows] + own_cost, host.start[launches.row[queue.held]] + launches.cost]),
        np.concatenate([host.end[rows], launches.issued[queue.held]]),
    )
    launching, returning = _launch_points(submissions, queue, blocked), _return_points(submissions, rows, kinds)
    points = HostPoints.concat([launching, *returning, _step_points(submissions, blocked)])
    source = np.where(lookup(submissions.run, points.source) == points.run, points.source, NONE)
    points = points.replace(source=source)
    # Of one call's several sources the last to end comes first, and takes the time spent waiting.
    return points.take(np.lexsort((-lookup(gpu.end, source), points.slot, points.time, points.run))), blocked


def _recorded_edges(submissions: Submissions, waits: SyncRecords) -> StreamEdges:
    """Turn the profiler's stream-wait records into edges."""
    trace = submissions.view.trace
    calls = api_rows(trace)
    call = lookup(calls, first_match(trace.host.correlation[calls], waits.correlation))
    slot = submissions.issued_by(np.where(call >= 0, lookup(trace.host.start, call), waits.start))
    target = np.full(len(waits), NONE, np.int64)
    for one in np.unique(waits.stream):
        target[waits.stream == one] = submissions.next_issued(
            slot[waits.stream == one], submissions.view.gpu.stream == one
        )
    return StreamEdges.of(source=_recorded_event_sources(submissions, waits), target=target, inferred=False)


def _recorded_event_sources(submissions: Submissions, records: SyncRecords) -> Ints:
    """Find the last work that each awaited stream had been given when its CUDA event was recorded, or NONE."""
    trace = submissions.view.trace
    calls = api_rows(trace)
    recording_call = lookup(calls, first_match(trace.host.correlation[calls], records.awaited_correlation))
    known = (recording_call >= 0) & (records.awaited_correlation > 0)
    stream = np.where(known, records.awaited_stream, NONE)
    return _last_on_stream(submissions, stream, submissions.issued_by(lookup(trace.host.start, recording_call)))


def _last_on_stream(submissions: Submissions, stream: Ints, slot: Ints) -> Ints:
    """Find the last event that was issued to each stream before each slot, or NONE."""
    found = np.full(len(slot), NONE, np.int64)
    for one in np.unique(stream[stream >= 0]):
        found[stream == one] = submissions.last_issued(slot[stream == one], submissions.view.gpu.stream == one)
    return found


def _producer_edges(submissions: Submissions) -> StreamEdges:
    """Infer that each collective waits for the computation issued just before it."""
    communication = submissions.view.gpu.communication
    target = np.flatnonzero(communication)
    return StreamEdges.of(source=submissions.last_issued(submissions.slot[target], ~communication), target=target)


def _consumer_edges(submissions: Submissions) -> list[StreamEdges]:
    """Infer that the computation after a stream-wait call waits for what other streams finished before it began."""
    trace, gpu = submissions.view.trace, submissions.view.gpu
    host, calls = trace.host, api_rows(trace)
    waits = np.sort(host.start[calls[named(trace.names, host.name[calls], STREAM_WAIT_EVENT.search)]])

    # A collective's own waits are for its producer: those inside its op, or with no op the one just before it.
    ops = gpu.op[gpu.communication & (gpu.op >= 0) & ~gpu.in_graph]
    own = Intervals.union(host.start[ops], host.end[ops]).overlap(waits, waits + 1) > 0
    slot = submissions.issued_by(waits)
    following = np.append(submissions.order, NONE)[slot]
    own |= lookup(gpu.communication & (gpu.op < 0), following, False) & (np.diff(slot, append=NONE) != 0)

    slot = np.unique(slot[~own])
    target = submissions.next_issued(slot, ~gpu.communication)
    return [
        StreamEdges.of(source=found, target=target) for found in submissions.finished(slot, lookup(gpu.start, target))
    ]


def _late_start_edges(submissions: Submissions, known: StreamEdges) -> StreamEdges:
    """Infer that an event which started late for no known reason waited for whatever ended just before it."""
    gpu = submissions.view.gpu
    ready = np.maximum(submissions.issued + submissions.latency, submissions.stream_free + submissions.gap)
    np.maximum.at(ready, known.target, gpu.end[known.source])
    target = np.flatnonzero(gpu.start > ready + UNEXPLAINED_DELAY_NS)
    slot, start = submissions.slot[target], gpu.start[target]
    nearly = submissions.last_finished(slot, start, CLOCK_SKEW_NS)
    source = np.where(_has_ended(submissions, nearly, start), nearly, submissions.last_finished(slot, start))
    return StreamEdges.of(source=np.where(lookup(gpu.end, source) > ready[target], source, NONE), target=target)


def _has_ended(submissions: Submissions, events: Ints, time: Ints) -> Mask:
    """Tell whether each event has ended by each time, but for a slight overlap."""
    view = submissions.view
    slack = np.minimum(_SLIGHT_OVERLAP_SHARE * lookup(view.durations, events), CLOCK_SKEW_NS)
    ended: Mask = lookup(view.gpu.end, events) <= time + slack
    return (events >= 0) & ended


def _feasible_edges(submissions: Submissions, edges: StreamEdges) -> StreamEdges:
    """Keep the edges that the recording allows, without repeats: a stream need wait for an event only once."""
    gpu = submissions.view.gpu
    edges = edges.take((edges.source >= 0) & (edges.target >= 0))
    source, target = edges.source, edges.target
    allowed = (gpu.stream[source] != gpu.stream[target]) & (submissions.run[source] == submissions.run[target])
    allowed &= (submissions.slot[source] < submissions.slot[target]) & (
        ~edges.inferred | _has_ended(submissions, source, gpu.start[target])
    )
    edges = edges.take(allowed)
    edges = edges.take(np.lexsort((edges.inferred, submissions.slot[edges.target])))
    return edges.take(Groups.by(edges.source, gpu.stream[edges.target]).first)


def _launch_points(submissions: Submissions, queue: LaunchQueue, blocked: Intervals) -> HostPoints:
    """Make a point for each launch. Its source is the event that had to end before the launch could go through."""
    launches = submissions.launches
    linked = np.flatnonzero(launches.of_event >= 0)
    first_event = linked[Groups.by(launches.of_event[linked]).first]
    slot = submissions.issued_by(launches.issued - 1)
    source = np.where(lookup(submissions.slot, queue.makes_room) < slot, queue.makes_room, NONE)
    # Held by a full queue, or made by a second thread while the first is blocked: either moves with the GPU.
    held = blocked.overlap(launches.issued - 1, launches.issued) > 0
    source[held] = submissions.last_finished(slot[held], launches.issued[held])
    return HostPoints.of(
        time=launches.issued,
        slot=slot,
        run=submissions.run[first_event],
        source=source,
        launch=np.arange(len(slot)),
        inferred=held,
    )


def _step_points(submissions: Submissions, blocked: Intervals) -> HostPoints:
    """Make a point for each edge of a step. One that is passed while another thread is blocked moves with the GPU."""
    steps = submissions.steps
    time = np.column_stack([steps.entered, steps.left]).ravel()
    slot = submissions.issued_by(time)
    source = np.where(blocked.overlap(time, time + 1) > 0, submissions.last_finished(slot, time), NONE)
    return HostPoints.of(time=time, slot=slot, run=steps.run.repeat(2), source=source, edge=np.arange(len(time)))


def _delaying_calls(submissions: Submissions) -> tuple[Ints, Ints]:
    """Return the rows and kinds of the blocking calls that can delay a launch or the end of a step in scope."""
    trace, launches = submissions.view.trace, submissions.launches
    host, calls = trace.host, blocking_calls(trace)
    start, end, issued = host.start[calls.row], host.end[calls.row], np.sort(launches.issued)
    others = np.searchsorted(issued, end) - np.searchsorted(issued, start, side="right")
    others -= np.isin(calls.row, launches.row, kind="table")
    driving = driving_threads(submissions.view)
    # A helper thread's wait stops nothing while the others go on launching.
    kept = (others <= 0) | np.isin(host.thread[calls.row], driving)
    kept &= end > submissions.steps.entered.min(initial=issued[0])
    kept &= start < submissions.steps.left.max(initial=issued[-1])
    return calls.row[kept], calls.kind[kept]


def _return_points(submissions: Submissions, rows: Ints, kinds: Ints) -> list[HostPoints]:
    """Make a point for each event that a blocking call waited for, or one point if it waited for none in scope."""
    host, launches = submissions.view.trace.host, submissions.launches
    end, own_launch = host.end[rows], first_match(launches.row, rows)
    before = submissions.issued_by(np.where(own_launch >= 0, launches.issued[own_launch], host.start[rows]))
    slot = submissions.issued_by(end - 1).clip(min=before)
    run = submissions.run[submissions.order[np.maximum(before - 1, 0)]]
    whole_device = (kinds == WaitKind.DEVICE) | (kinds == WaitKind.FREE)

    stated = _recorded_sync_sources(submissions, rows, before)
    last = submissions.last_finished(before, end, CLOCK_SKEW_NS)
    last_end = lookup(submissions.view.gpu.end, last)
    prompt = end - last_end <= WAKE_UP_NS
    if len(submissions.view.trace.busy_by_device()) > 1:  # a call that went on waiting was waiting for another device
        last = np.where(prompt | (own_launch >= 0) | (last_end < host.start[rows]), last, NONE)
    one_stream = (kinds == WaitKind.STREAM) & (len(submissions.streams) == 1)
    certain = (stated >= 0) | whole_device | (own_launch >= 0) | one_stream
    source = np.where(stated >= 0, stated, last)
    main = HostPoints.of(time=end, slot=slot, run=run, source=source, sync=rows, inferred=~certain)

    # The stream that a call names may itself be waiting for another.
    relayed = prompt & (last_end > host.start[rows]) & (end - lookup(submissions.view.gpu.end, source) > WAKE_UP_NS)
    drains = main.take(whole_device & (source >= 0))
    each_stream = submissions.finished(before[whole_device & (source >= 0)], drains.time, CLOCK_SKEW_NS)
    return [
        main,
        main.replace(source=last, inferred=True).take(relayed),
        *(drains.replace(source=found).take((found >= 0) & (found != drains.source)) for found in each_stream),
    ]


def _recorded_sync_sources(submissions: Submissions, rows: Ints, before: Ints) -> Ints:
    """Find the event that the profiler says each stream or event sync waited for, or NONE."""
    trace = submissions.view.trace
    syncs = trace.recording.syncs
    records = syncs.take(np.isin(syncs.kind, (SyncKind.STREAM, SyncKind.EVENT)) & (syncs.correlation > 0))
    record = first_match(records.correlation, trace.host.correlation[rows])
    source, known = np.full(len(rows), NONE, np.int64), record >= 0
    if known.any():
        records = records.take(record[known])
        on_stream = _last_on_stream(submissions, records.stream, before[known])
        found = np.where(records.kind == SyncKind.STREAM, on_stream, _recorded_event_sources(submissions, records))
        here = (records.device == submissions.view.device_id) & (lookup(submissions.slot, found) < before[known])
        source[known] = np.where(here, found, NONE)
    return source
