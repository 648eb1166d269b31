"""The moments at which the host issued work or came back from waiting for it.

All threads share one sequence, which is exact where they take turns, as the main and autograd threads do.
"""

from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.host_time.threads import driving_threads
from tracelens_mcp.engine.analyses.host_time.waits import WaitKind, blocking_calls
from tracelens_mcp.engine.analyses.replay.launch_queue import LaunchQueue
from tracelens_mcp.engine.analyses.replay.program import Program
from tracelens_mcp.engine.analyses.replay.stream_edges import last_on_stream, recorded_sources
from tracelens_mcp.engine.trace.arrays import Groups, first_match
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, Table, column, lookup
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.tables import SyncKind

CLOCK_SKEW_NS = 20_000
WAKE_UP_NS = 50_000  # a blocked call returns within this of the end of what it waits for


@dataclass(frozen=True, eq=False)
class HostPoints(Table):
    time: Ints = column(np.int64)
    slot: Ints = column(np.int64)  # it comes before the event in this slot
    run: Ints = column(np.int64)
    source: Ints = column(np.int64)  # the event that it waits for
    launch: Ints = column(np.int64)  # index into the program's launches
    sync: Ints = column(np.int64)  # the host row of a blocking call
    inferred: Mask = column(np.bool_, absent=False)


def host_points(program: Program, queue: LaunchQueue) -> tuple[HostPoints, Intervals]:
    """The points by run and time, and when the host was blocked rather than working."""
    launches, gpu, host = program.launches, program.view.gpu, program.view.trace.host
    if not len(launches.row):
        return HostPoints.of(), Intervals.between(0, 0)
    rows, kinds = _waits(program)
    own_cost = min(launches.cost, int((host.end[rows] - host.start[rows]).min(initial=launches.cost)))
    blocked = Intervals.union(
        np.concatenate([host.start[rows] + own_cost, host.start[launches.row[queue.held]] + launches.cost]),
        np.concatenate([host.end[rows], launches.issued[queue.held]]),
    )
    points = HostPoints.concat([_issues(program, queue, blocked), *_returns(program, rows, kinds)])
    source = np.where(lookup(program.run, points.source) == points.run, points.source, NONE)
    points = points.replace(source=source)
    # Of one call's several sources the last to end comes first, and takes the time spent waiting.
    return points.take(np.lexsort((-lookup(gpu.end, source), points.slot, points.time, points.run))), blocked


def _issues(program: Program, queue: LaunchQueue, blocked: Intervals) -> HostPoints:
    launches = program.launches
    linked = np.flatnonzero(launches.of_event >= 0)
    first_event = linked[Groups.by(launches.of_event[linked]).first]
    slot = program.issued_by(launches.issued - 1)
    source = np.where(lookup(program.slot, queue.makes_room) < slot, queue.makes_room, NONE)
    # Held by a full queue, or made by a second thread while the first is blocked: either moves with the GPU.
    held = blocked.overlap(launches.issued - 1, launches.issued) > 0
    source[held] = program.last_finished(slot[held], launches.issued[held])
    return HostPoints.of(
        time=launches.issued,
        slot=slot,
        run=program.run[first_event],
        source=source,
        launch=np.arange(len(slot)),
        inferred=held,
    )


def _waits(program: Program) -> tuple[Ints, Ints]:
    """The rows and kinds of the blocking calls that can delay a launch in scope."""
    trace, launches = program.view.trace, program.launches
    host, calls = trace.host, blocking_calls(trace)
    start, end, issued = host.start[calls.row], host.end[calls.row], np.sort(launches.issued)
    others = np.searchsorted(issued, end) - np.searchsorted(issued, start, side="right")
    others -= np.isin(calls.row, launches.row)
    driving = driving_threads(program.view)
    # A helper thread's wait stops nothing while the others go on launching.
    kept = (end > issued[0]) & (start < issued[-1]) & ((others <= 0) | np.isin(host.thread[calls.row], driving))
    return calls.row[kept], calls.kind[kept]


def _returns(program: Program, rows: Ints, kinds: Ints) -> list[HostPoints]:
    """A point for each event that a blocking call waited for, and one for a call that waited for none in scope."""
    host, launches = program.view.trace.host, program.launches
    end, own_launch = host.end[rows], first_match(launches.row, rows)
    before = program.issued_by(np.where(own_launch >= 0, launches.issued[own_launch], host.start[rows]))
    slot = program.issued_by(end - 1).clip(min=before)
    run = program.run[program.order[np.maximum(before - 1, 0)]]
    whole_device = (kinds == WaitKind.DEVICE) | (kinds == WaitKind.FREE)

    stated = _recorded(program, rows, before)
    last = program.last_finished(before, end, CLOCK_SKEW_NS)
    last_end = lookup(program.view.gpu.end, last)
    prompt = end - last_end <= WAKE_UP_NS
    if len(program.view.trace.busy_by_device()) > 1:  # a call that went on waiting was waiting for another device
        last = np.where(prompt | (own_launch >= 0) | (last_end < host.start[rows]), last, NONE)
    one_stream = (kinds == WaitKind.STREAM) & (len(program.streams) == 1)
    certain = (stated >= 0) | whole_device | (own_launch >= 0) | one_stream
    source = np.where(stated >= 0, stated, last)
    main = HostPoints.of(time=end, slot=slot, run=run, source=source, sync=rows, inferred=~certain)

    # The stream that a call names may itself be waiting for another.
    relayed = prompt & (last_end > host.start[rows]) & (end - lookup(program.view.gpu.end, source) > WAKE_UP_NS)
    drains = main.take(whole_device & (source >= 0))
    each_stream = program.finished(before[whole_device & (source >= 0)], drains.time, CLOCK_SKEW_NS)
    return [
        main,
        main.replace(source=last, inferred=True).take(relayed),
        *(drains.replace(source=found).take((found >= 0) & (found != drains.source)) for found in each_stream),
    ]


def _recorded(program: Program, rows: Ints, before: Ints) -> Ints:
    """What the profiler says that each stream or event sync waited for, else NONE."""
    trace = program.view.trace
    syncs = trace.recording.syncs
    records = syncs.take(np.isin(syncs.kind, (SyncKind.STREAM, SyncKind.EVENT)) & (syncs.correlation > 0))
    record = first_match(records.correlation, trace.host.correlation[rows])
    source, known = np.full(len(rows), NONE, np.int64), record >= 0
    if known.any():
        records = records.take(record[known])
        on_stream = last_on_stream(program, records.stream, before[known])
        found = np.where(records.kind == SyncKind.STREAM, on_stream, recorded_sources(program, records))
        here = (records.device == program.view.device_id) & (lookup(program.slot, found) < before[known])
        source[known] = np.where(here, found, NONE)
    return source
