"""The GPU idles between a server's steps, while the host samples, schedules and prepares the next one."""

from collections.abc import Iterator

import numpy as np

from tracelens_mcp.engine.analyses.host_time import busiest_sites
from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.findings.finding import Case, Evidence, Finding, Saving
from tracelens_mcp.engine.findings.serving.served import host_idle, served
from tracelens_mcp.engine.findings.system.shared import metrics, of_total, overhead_caveat
from tracelens_mcp.engine.text import duration, percent, plural
from tracelens_mcp.engine.trace.columns import Ints, Mask
from tracelens_mcp.engine.trace.intervals import Intervals

HIDDEN_SHARE = 0.8  # of the gap, what overlapped scheduling is taken to hide; the launch itself stays
LULL_FACTOR = 10  # before a prefill, a gap this many times the usual one is a wait for requests
LULL_NS = 50_000_000  # or, with no decode step to show the usual one, a gap this long
_LEAST_LULL_NS = 1_000_000


def gaps_between_steps(case: Case) -> Iterator[Finding]:
    if (steps := served(case.view)) is None:
        return
    later = np.flatnonzero(steps.present[1:] & steps.present[:-1]) + 1
    start = steps.end[later - 1]
    end = np.maximum(steps.model_start[later], start)
    by_host = host_idle(case, "host_bound", "sync")
    gap_ns = by_host.overlap(start, end)
    if (lull := _lulls(gap_ns, steps.prefill[later])).any():
        case.unclaimed_idle -= by_host & Intervals.union(start[lull], end[lull])
        case.remarks.append(
            f"The server seems to have waited for requests for {duration(int(gap_ns[lull].sum()) / 1000)}, in "
            f"{plural(int(lull.sum()), 'long gap')} before a prefill. That claims no saving: profile under load."
        )
    if idle := by_host & Intervals.union(start[~lull], end[~lull]):
        yield _finding(case, idle, gap_ns[~lull])


def _lulls(gap_ns: Ints, before_prefill: Mask) -> Mask:
    """Requests that are decoding are always ready to run, so only the gap before a prefill can be a lack of work."""
    usual = gap_ns[~before_prefill]
    threshold = max(LULL_FACTOR * float(np.median(usual)), _LEAST_LULL_NS) if len(usual) else LULL_NS
    return before_prefill & (gap_ns >= threshold)


def _finding(case: Case, idle: Intervals, gap_ns: Ints) -> Finding:
    time_us, median_us = idle.total / 1000, float(np.median(gap_ns)) / 1000
    sites = busiest_sites(case.view.trace, idle)
    where = f" The host is mostly in {sites[0][0]} ({percent(sites[0][1])} of that time)." if sites else ""
    rows: list[tuple[str, object]] = [
        ("Gaps between steps", len(gap_ns)),
        ("Median gap", duration(median_us)),
        ("Longest gap", duration(int(gap_ns.max()) / 1000)),
        *((f"Host in {name}", percent(share)) for name, share in sites),
    ]
    return Finding(
        tier="system",
        kind="step_gaps",
        category=None,
        title="The GPU waits for the scheduler and sampler between steps",
        insight=f"Between one step's last kernel and the next step's forward pass the GPU idles for a median of "
        f"{duration(median_us)}: {duration(time_us)} in {plural(len(gap_ns), 'gap')}, "
        f"{percent(case.share_pct(time_us))} of the timeline.{where}",
        action="Overlap scheduling with the forward pass: --async-scheduling in vLLM; in SGLang, do not pass "
        "--disable-overlap-schedule. Then cut per-step host work: logprobs, penalties, structured output, and "
        "detokenising every token (raise the stream interval).",
        time_us=time_us,
        saving=Saving(HIDDEN_SHARE * time_us, time_us),
        evidence=[Evidence("idle_gaps"), Evidence("steps")],
        identification="Idle time that the host caused, from the end of a step's GPU work to the next step's first "
        "graph, or first kernel if it has none.",
        data=metrics(("Idle between steps", of_total(case, time_us)), *rows),
        reasoning="The host waits for the sampled tokens, updates its requests, picks the next batch and builds its "
        "inputs. Nothing is queued meanwhile, and every token of every request pays for it.",
        resolution="With overlapped scheduling the host prepares a step while the one before it runs. In a new trace, "
        "idle_gaps should show no host_bound or sync gap between steps.",
        remedy=Remedy(host=idle, host_factor=1 - HIDDEN_SHARE),
        idle=idle,
        caveat=overhead_caveat(case),
    )
