"""Idle time that is worth knowing about, though nothing in the trace says how much of it a fix would remove."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tracelens_mcp.engine.analyses.idle_gaps.causes import next_events
from tracelens_mcp.engine.analyses.idle_gaps.summary import how_to_record_launches
from tracelens_mcp.engine.findings.finding import Case, Evidence, Finding
from tracelens_mcp.engine.findings.system.shared import gap_lengths, metrics, of_total, unclaimed_idle
from tracelens_mcp.engine.results.idle_gaps import MEANINGS, Cause
from tracelens_mcp.engine.text import duration, plural
from tracelens_mcp.engine.trace.naming import brief_kernel


class _Advice(NamedTuple):
    kind: str
    title: str
    action: str
    reasoning: str


_ADVICE: dict[Cause, _Advice] = {
    "micro_gap": _Advice(
        "kernel_gaps",
        "Many kernels, each with a gap",
        "Run fewer kernels, as each one brings a gap: fuse those that `fusion_candidates` lists{graph}.",
        "The GPU needs a moment between dependent kernels, which adds up when they are short.",
    ),
    "dependency": _Advice(
        "stream_wait",
        "Launched work waits to start",
        "Find what {kernel} waits for: an event of another stream or GPU, a host callback, or a process that shares "
        "this GPU. PyTorch records the first with enable_cuda_sync_events.",
        "The host had launched the work in time, yet the GPU did not start it.",
    ),
    "unknown": _Advice(
        "unexplained_idle",
        "The GPU is idle for an unknown reason",
        "The launch of {kernel} would show what holds it up. {record}",
        "Without launch calls, a slow host cannot be told from start-up or from a wait on the GPU's side.",
    ),
}


def unscored_idle(case: Case) -> Iterator[Finding]:
    view = case.view
    graph = "" if view.gpu.in_graph.mean() > 0.5 else ", or replay the launches as a graph, whose gaps are shorter"
    for cause, advice in _ADVICE.items():
        if not (idle := unclaimed_idle(case, cause)):
            continue
        time_us, lengths = idle.total / 1000, gap_lengths(case, idle)
        name = np.bincount(view.gpu.name[next_events(view, idle.end)], idle.end - idle.start).argmax()
        kernel = brief_kernel(view.trace.names[name])
        yield Finding(
            tier="system",
            kind=advice.kind,
            category=None,
            title=advice.title,
            insight=f"The GPU is idle for {of_total(case, time_us)} in {plural(len(lengths), 'gap')} "
            f"({MEANINGS[cause]}), the most before {kernel}.",
            action=advice.action.format(kernel=kernel, graph=graph, record=how_to_record_launches(view)),
            time_us=time_us,
            saving=None,
            evidence=[Evidence("idle_gaps", {"cause": cause})],
            identification=f"Idle time of cause {cause}.",
            data=metrics(
                ("Idle", of_total(case, time_us)),
                ("Gaps", len(lengths)),
                ("Median gap", duration(float(np.median(lengths)) / 1000)),
                ("Longest gap", duration(int(lengths.max()) / 1000)),
            ),
            reasoning=advice.reasoning,
            resolution=f"In a new trace, idle_gaps should show less time of cause {cause}.",
            idle=idle,
        )
