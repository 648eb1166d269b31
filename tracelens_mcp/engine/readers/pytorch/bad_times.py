"""Events whose times the profiler did not get."""

import heapq

import numpy as np

from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.readers.pytorch.times import NO_TIME
from tracelens_mcp.engine.text import plural
from tracelens_mcp.engine.trace.columns import Ints, Mask
from tracelens_mcp.engine.trace.tables import GpuEvents, HostSpans

_FAR_NS = 60 * 10**9


def earliest_usable(host: HostSpans, gpu: GpuEvents) -> int:
    """Tracers write 0 for a time that they lack. It is a real time only in a trace that starts near it."""
    nothing = np.iinfo(np.int64).max
    first = min(int(table.start.min(where=table.start > 0, initial=nothing)) for table in (host, gpu))
    return 1 if _FAR_NS < first < nothing else NO_TIME + 1


def usable_gpu_events(gpu: GpuEvents, host: HostSpans, earliest: int, notices: list[Notice]) -> GpuEvents:
    untimed = (gpu.start < earliest) | ((gpu.start == 0) & (gpu.end == 0)) | _strays(gpu, host, earliest)
    endless = ~untimed & (gpu.end < gpu.start)
    for rows, fault in ((untimed, "no valid time"), (endless, "a negative or missing duration")):
        if count := int(rows.sum()):
            message = f"Left out {plural(count, 'GPU event')} with {fault}; that work is missing from every figure."
            notices.append(Notice("invalid_gpu_times", message))
    return gpu.take(~untimed & ~endless) if untimed.any() or endless.any() else gpu


def _strays(gpu: GpuEvents, host: HostSpans, earliest: int) -> Mask:
    """A few starts far from all host activity are wrong stamps. If most are, the two clocks merely differ."""
    timed = host.start >= earliest
    if not timed.any():
        return np.zeros(len(gpu), np.bool_)
    first = int(host.start.min(where=timed, initial=np.iinfo(np.int64).max))
    last = int(max(host.start.max(), host.end.max()))
    far: Mask = (gpu.start < first - _FAR_NS) | (gpu.start > last + _FAR_NS)
    return far & (2 * int(far.sum()) < len(gpu))


def usable_host_spans(host: HostSpans, gpu: GpuEvents, earliest: int, notices: list[Notice]) -> HostSpans:
    untimed = host.start < earliest
    if count := int(untimed.sum()):
        notices.append(Notice("invalid_host_times", f"Left out {plural(count, 'host event')} with no valid time."))
        host = host.take(~untimed)
    unfinished = host.end < host.start
    if count := int(unfinished.sum()):
        message = (
            f"Closed {plural(count, 'unfinished host event')}, still open when profiling stopped, "
            "at the end of the enclosing span or of the recording."
        )
        notices.append(Notice("unfinished_host_events", message))
        last = int(max(host.start.max(), host.end.max(), gpu.end.max(initial=NO_TIME)))
        host = host.replace(end=_closed(host, unfinished, last))
    return host


def _closed(host: HostSpans, unfinished: Mask, last: int) -> Ints:
    end = host.end.copy()
    by_thread = np.argsort(host.thread, kind="stable")
    for rows in np.split(by_thread, np.flatnonzero(np.diff(host.thread[by_thread])) + 1):
        waiting, finished = rows[unfinished[rows]], rows[~unfinished[rows]]
        if len(waiting):
            waiting = waiting[np.argsort(host.start[waiting])]
            end[waiting] = _enclosing_ends(host.start[waiting], host.start[finished], host.end[finished], last)
    return end


def _enclosing_ends(times: Ints, start: Ints, end: Ints, otherwise: int) -> list[int]:
    """For each of the sorted times, the earliest end of a span around it."""
    encloses = np.searchsorted(times, start, "right") < np.searchsorted(times, end, "left")
    upcoming = sorted(zip(start[encloses].tolist(), end[encloses].tolist(), strict=True), reverse=True)
    open_ends: list[int] = []
    found = []
    for time in times.tolist():
        while upcoming and upcoming[-1][0] < time:
            heapq.heappush(open_ends, upcoming.pop()[1])
        while open_ends and open_ends[0] <= time:
            heapq.heappop(open_ends)
        found.append(open_ends[0] if open_ends else otherwise)
    return found
