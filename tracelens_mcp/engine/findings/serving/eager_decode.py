"""Decode steps that launch their kernels one by one, or graph by graph, and leave the GPU waiting."""

from collections.abc import Iterator

import numpy as np

from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.findings.finding import Case, Evidence, Finding, Saving
from tracelens_mcp.engine.findings.serving.served import Served, host_idle, served
from tracelens_mcp.engine.findings.system.shared import metrics, of_total, overhead_caveat
from tracelens_mcp.engine.text import duration, percent, plural, runs, shorten
from tracelens_mcp.engine.trace.columns import Mask, lookup
from tracelens_mcp.engine.trace.intervals import Intervals

GRAPHED_SHARE = 0.9  # of the launch gaps, what a graph is taken to remove
PIECEWISE_LAUNCHES = 4  # fewer in a step may be a full graph with a draft model's beside it


def decode_outside_graph(case: Case) -> Iterator[Finding]:
    if (steps := served(case.view)) is None:
        return
    eager = steps.decode & (steps.graph_launches == 0)
    piecewise = steps.decode & (steps.graph_launches >= PIECEWISE_LAUNCHES)
    for chosen, how in ((eager, "outside a graph"), (piecewise, "in piecewise graphs")):
        if not chosen.any():
            continue
        idle = host_idle(case, "host_bound") & Intervals.union(steps.start[chosen], steps.end[chosen])
        finding = _finding(case, steps, chosen, idle, how, _advice(steps, chosen))
        if not case.is_worth_scoring(GRAPHED_SHARE * finding.time_us):
            case.remarks.append(f"{_counted(steps, chosen)} ran {how}, but the host kept the GPU fed.")
        yield finding


def _counted(steps: Served, chosen: Mask) -> str:
    return f"{int(chosen.sum()):,} of {plural(int(steps.decode.sum()), 'decode step')}"


def _advice(steps: Served, chosen: Mask) -> str:
    if steps.graph_launches[chosen].any():
        return (
            "Capture decode as one graph: set vLLM's cudagraph_mode to FULL_AND_PIECEWISE in --compilation-config, "
            "with an attention backend that supports full graphs."
        )
    graphed, largest = steps.tokens[steps.decode & (steps.graph_launches > 0)], int(steps.tokens[chosen].max())
    if len(graphed) and largest > graphed.max():
        return (
            f"These steps have up to {largest:,} tokens, and the largest that replayed a graph has "
            f"{int(graphed.max()):,}. Capture graphs up to that size: cudagraph_capture_sizes in vLLM's "
            "--compilation-config, or SGLang's --cuda-graph-max-bs."
        )
    return (
        "Turn graphs on: drop vLLM's --enforce-eager or SGLang's --disable-cuda-graph. If neither is set, the "
        "start-up log says why capture was skipped."
    )


def _finding(case: Case, steps: Served, chosen: Mask, idle: Intervals, how: str, advice: str) -> Finding:
    view, time_us, count = case.view, idle.total / 1000, int(chosen.sum())
    launches = len(np.unique(view.gpu.launch[lookup(chosen, view.gpu.step, False)])) // count
    spans = view.trace.steps.span[chosen]
    host = Intervals.union(view.trace.host.start[spans], view.trace.host.end[spans])
    return Finding(
        tier="system",
        kind="decode_outside_graph",
        category=None,
        title=f"Decode steps run {how}",
        insight=f"{_counted(steps, chosen)} ran {how}, with about {launches:,} launches each. Inside them the GPU "
        f"waits {duration(time_us)} for the next launch, {percent(case.share_pct(time_us))} of the timeline.",
        action=advice,
        time_us=time_us,
        saving=Saving(GRAPHED_SHARE * time_us, time_us),
        evidence=[Evidence("idle_gaps", {"phase": "decode"}), Evidence("launches", {"phase": "decode"})],
        identification=f"Host-bound idle time between the first and last GPU event of the decode steps that ran {how}.",
        data=metrics(
            ("Idle inside these steps", of_total(case, time_us)),
            ("Steps", shorten(runs(view.trace.steps.number[chosen].tolist()))),
            ("Launches per step", launches),
            ("Idle per step", duration(time_us / count)),
        ),
        reasoning="A decode kernel lasts a few microseconds, less than Python takes to launch the next one.",
        resolution="A full graph queues the whole step with one call. In a new trace, launches with view=api should "
        "show one graph launch for each decode step.",
        remedy=Remedy(host=host, host_factor=1 - GRAPHED_SHARE, claim_ns=GRAPHED_SHARE * idle.total),
        idle=idle,
        caveat=overhead_caveat(case),
    )
