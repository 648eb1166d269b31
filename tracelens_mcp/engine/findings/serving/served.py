"""The serving steps of a view, as columns."""

from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.idle_gaps import idle_by_cause
from tracelens_mcp.engine.findings.finding import Case
from tracelens_mcp.engine.results.idle_gaps import Cause
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.view import FOREVER, View


@dataclass(frozen=True, eq=False)
class Served:
    """One value for each step of the trace. Times and counts are of its GPU events in the view."""

    present: Mask
    decode: Mask
    prefill: Mask
    tokens: Ints
    start: Ints
    model_start: Ints
    """Of its first graph, else its first event. What comes before a graph prepares the inputs."""
    end: Ints
    graph_launches: Ints


@memoised
def served(view: View) -> Served | None:
    """None unless the view holds work of a server's steps."""
    steps, gpu = view.trace.serving_steps(), view.gpu
    owned = gpu.step >= 0
    if not owned.any() or not any(step and step.phase for step in steps):
        return None
    start, graph_start, end = np.full(len(steps), FOREVER), np.full(len(steps), FOREVER), np.zeros(len(steps), np.int64)
    graphed = np.flatnonzero(owned & gpu.in_graph)
    np.minimum.at(start, gpu.step[owned], gpu.start[owned])
    np.minimum.at(graph_start, gpu.step[graphed], gpu.start[graphed])
    np.maximum.at(end, gpu.step[owned], gpu.end[owned])
    launches = np.bincount(gpu.step[graphed[Groups.by(gpu.launch[graphed]).first]], minlength=len(steps))
    present, phases = start < FOREVER, np.array([step.phase if step else None for step in steps], object)
    return Served(
        present=present,
        decode=present & (phases == "decode"),
        prefill=present & (phases == "prefill"),
        tokens=np.array([(step and step.tokens) or NONE for step in steps], np.int64),
        start=start,
        model_start=np.where(launches > 0, graph_start, start),
        end=end,
        graph_launches=launches,
    )


def host_idle(case: Case, *causes: Cause) -> Intervals:
    found, by_cause = Intervals.between(0, 0), idle_by_cause(case.view)
    for cause in causes:
        found |= by_cause.get(cause, found)
    return found & case.unclaimed_idle
