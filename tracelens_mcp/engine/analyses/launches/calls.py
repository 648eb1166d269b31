"""The host's API calls, and those among them that wait for the GPU."""

import dataclasses
from typing import Any

import numpy as np

from tracelens_mcp.engine.analyses.host_time import site_of
from tracelens_mcp.engine.analyses.host_time.sites import source_frames
from tracelens_mcp.engine.analyses.host_time.threads import waits_of
from tracelens_mcp.engine.analyses.host_time.waits import WaitKind, api_rows, blocking_calls
from tracelens_mcp.engine.analyses.idle_gaps import idle_by_cause
from tracelens_mcp.engine.analyses.launches.listing import Listing, listed
from tracelens_mcp.engine.analyses.timeline import timeline_of
from tracelens_mcp.engine.analyses.whole_device import whole_device
from tracelens_mcp.engine.results.base import ALL_ROWS, Page
from tracelens_mcp.engine.results.launches import ApiRow, SyncRow
from tracelens_mcp.engine.text import NAME_WIDTH, shorten
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints, lookup
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.view import View

REAL_WAIT_NS = 100_000  # a call that waits for less GPU work than this found the queue as good as drained


def api_listing(view: View, page: Page = ALL_ROWS) -> Listing[ApiRow]:
    trace, host = view.trace, view.trace.host
    calls = trace.layer(HostKind.API).rows
    calls = calls[view.reaches(calls) & ~host.captured[calls]]
    nested, time = ~np.isin(calls, api_rows(trace)), _time_ns(view, calls)

    def row(members: Ints) -> ApiRow:
        longest = int(calls[members[np.argmax(time[members])]])
        return ApiRow(
            name=shorten(trace.host_name(longest), NAME_WIDTH),
            count=len(members),
            time_us=int(time[members].sum()) / 1000,
            mean_us=float(time[members].mean()) / 1000,
            max_us=int(time[members].max()) / 1000,
            nested=bool(nested[members[0]]),
            example_id=trace.host_id(longest),
        )

    listing = listed(calls, Groups.by(host.name[calls], nested), time, page, row)
    return dataclasses.replace(listing, time_ns=int(time[~nested].sum()))


def sync_listing(view: View, page: Page = ALL_ROWS) -> Listing[SyncRow]:
    trace, host, waits = view.trace, view.trace.host, blocking_calls(view.trace)
    idle = idle_after_waits_ns(view)
    chosen = view.reaches(waits.row) | (idle > 0)
    waits, idle = waits.take(chosen), idle[chosen]
    time = _time_ns(view, waits.row)

    def row(members: Ints) -> SyncRow:
        longest = int(members[np.argmax(time[members])])
        call = int(waits.row[longest])
        kind: Any = "profiler" if waits.by_profiler[longest] else WaitKind(int(waits.kind[longest])).name.lower()
        return SyncRow(
            name=shorten(trace.host_name(call)),
            kind=kind,
            count=len(members),
            time_us=int(time[members].sum()) / 1000,
            idle_us=int(idle[members].sum()) / 1000,
            host=site_of(trace, call).describe(),
            example_id=trace.host_id(call),
        )

    places = (source_frames(trace).around(waits.row), trace.layer(HostKind.OP).around(waits.row), waits.row)
    groups = Groups.by(*(lookup(host.name, rows) for rows in places), waits.kind, waits.by_profiler)
    return listed(waits.row, groups, time, page, row)


@memoised
def idle_after_waits_ns(view: View) -> Ints:
    """For each blocking call, the idle time of cause `sync` that it is the latest cause of.

    A call that found the GPU drained is the cause only of the time inside it.
    """
    trace, host, rows = view.trace, view.trace.host, blocking_calls(view.trace).row
    blamed, idle = np.zeros(len(rows), np.int64), idle_by_cause(view).get("sync")
    if idle is None:
        return blamed
    calls = waits_of(trace).row[~waits_of(trace).by_profiler]
    calls = calls[np.argsort(host.start[calls], kind="stable")]
    start, end = host.start[calls], host.end[calls]
    until = np.append(start[1:], max(idle.end[-1], start[-1]))
    inside = idle.overlap(start, np.minimum(end, until))
    held = timeline_of(whole_device(view)).busy.overlap(start, end) >= REAL_WAIT_NS
    cause = np.maximum.accumulate(np.where(held, np.arange(len(calls)), -1))
    cause = np.where(cause >= 0, cause, np.arange(len(calls)))
    np.add.at(blamed, np.searchsorted(rows, calls), inside)
    np.add.at(blamed, np.searchsorted(rows, calls[cause]), idle.overlap(start, until) - inside)
    return blamed


def _time_ns(view: View, rows: Ints) -> Ints:
    return view.host_time.overlap(view.trace.host.start[rows], view.trace.host.end[rows])
