"""One row for each idle gap."""

from dataclasses import dataclass
from typing import get_args

import numpy as np

from tracelens_mcp.engine.analyses.host_time.sites import spans_during
from tracelens_mcp.engine.analyses.idle_gaps.causes import idle_by_cause, next_events
from tracelens_mcp.engine.analyses.timeline import timeline_of
from tracelens_mcp.engine.results.idle_gaps import Cause
from tracelens_mcp.engine.trace.columns import NONE, Ints, Table, lookup
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.view import View

CAUSES: tuple[Cause, ...] = get_args(Cause)


@dataclass(frozen=True, eq=False)
class Gaps(Table):
    """In time order."""

    start: Ints
    end: Ints
    cause: Ints  # index into CAUSES of the cause that most of the gap has
    host: Ints  # row of the innermost span in which the host spent most of the gap; NONE for a micro-gap
    next_event: Ints  # the view's event that ends the gap


@memoised
def gaps_of(view: View) -> Gaps:
    trace, idle = view.trace, timeline_of(view).idle
    cause, most = np.zeros(len(idle), np.int64), np.zeros(len(idle), np.int64)
    for name, time in time_per_gap(view).items():
        cause[time > most] = CAUSES.index(name)
        most = np.maximum(most, time)
    following = next_events(view, idle.end)
    long = np.flatnonzero(cause != CAUSES.index("micro_gap"))
    thread = lookup(trace.host.thread, view.gpu.launch[following[long]])
    host = np.full(len(idle), NONE, np.int64)
    host[long] = spans_during(trace, thread, idle.start[long], idle.end[long])
    return Gaps(idle.start, idle.end, cause, host, following)


@memoised
def time_per_gap(view: View) -> dict[Cause, Ints]:
    """How much of each gap each cause takes."""
    idle = timeline_of(view).idle
    return {cause: part.overlap(idle.start, idle.end) for cause, part in idle_by_cause(view).items()}
