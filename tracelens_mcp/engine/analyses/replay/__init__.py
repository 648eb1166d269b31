"""What a change is worth end to end: the run's dependency graph, replayed with other durations.

`program` orders the work as the host issued it; `stream_edges` and `host_points` find what waited for what; `graph`
weighs the edges so that an unchanged replay gives the measured times; `weights` applies remedies; `solver` replays.
"""

from collections.abc import Sequence

from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.analyses.replay.graph import graph_of
from tracelens_mcp.engine.analyses.replay.solver import replays
from tracelens_mcp.engine.trace.view import View

__all__ = ["predict_totals"]


def predict_totals(view: View, scenarios: Sequence[Sequence[Remedy]]) -> list[float]:
    """The timeline's total in µs with each scenario's remedies applied together."""
    if not len(view) or not any(scenarios):
        return [view.span.total / 1000] * len(scenarios)
    return [replay.total_us for replay in replays(graph_of(view), scenarios)]
