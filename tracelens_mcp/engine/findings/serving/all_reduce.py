"""Tensor parallelism puts two all-reduces in each layer, and the next op needs their result."""

from collections.abc import Iterator

import numpy as np

from tracelens_mcp.engine.analyses.collectives.table import collectives_of
from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.findings.finding import Case, Evidence, Finding, Saving
from tracelens_mcp.engine.findings.serving.served import Served, served
from tracelens_mcp.engine.findings.system.shared import metrics, of_total
from tracelens_mcp.engine.text import duration, percent, shorten
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Floats, Ints
from tracelens_mcp.engine.trace.view import View

QUICK_QUANTILE = 0.1  # a call this quick among its like waited for no other rank
WAITING_SHARE = 0.25  # with less of the time spent waiting, the transfer itself is what matters
RECOVERED_SHARE = 0.75


def exposed_all_reduce(case: Case) -> Iterator[Finding]:
    view = case.view
    if (steps := served(view)) is None or not view.gpu.communication.any():
        return
    collectives = collectives_of(view.trace)
    reduces = np.array([message.collective == "all_reduce" for message in collectives.messages], np.bool_)
    events = np.flatnonzero(np.isin(view.rows, collectives.rows[reduces[collectives.message]]) & (view.gpu.step >= 0))
    if not case.is_worth_scoring(time_us := case.unclaimed_us(events)):
        return
    message = collectives.message[np.searchsorted(collectives.rows, view.rows[events])]
    finding = _finding(case, steps, events, _waiting_share(view, steps, events, message))
    if finding.saving or case.is_worth_listing(time_us):
        yield finding
    else:  # a later rule would advise overlapping them, which a forward pass cannot do
        case.unclaimed_ns[events] = 0
        case.remarks.append(finding.insight)


def _waiting_share(view: View, steps: Served, events: Ints, message: Ints) -> Floats:
    """Of each call, the time beyond that of a quick call with the same kernel, message and tokens."""
    durations, waiting = view.durations[events], np.zeros(len(events))
    step = view.gpu.step[events]
    size = np.where(steps.tokens[step] > 0, steps.tokens[step], -1 - step)
    for members in Groups.by(view.gpu.name[events], message, size).members():
        quick = np.quantile(durations[members], QUICK_QUANTILE, method="lower")
        waiting[members] = np.maximum(1 - quick / np.maximum(durations[members], 1), 0)
    return waiting


def _finding(case: Case, steps: Served, events: Ints, waiting: Floats) -> Finding:
    view, time_us = case.view, case.unclaimed_us(events)
    waiting_us = float((waiting * case.unclaimed_ns[events]).sum()) / 1000
    mostly_waits = waiting_us >= WAITING_SHARE * time_us and case.is_worth_scoring(RECOVERED_SHARE * waiting_us)
    per_step, median_us = len(events) / int(steps.present.sum()), float(np.median(view.durations[events])) / 1000
    longest = int(view.rows[events[np.argmax(view.durations[events])]])
    waits = f" {duration(waiting_us)} of it is beyond a quick call of the same size, so waiting for other ranks."
    first_step = "Find the late rank with collective_report on all ranks' traces. " if mostly_waits else ""
    return Finding(
        tier="system",
        kind="exposed_all_reduce",
        category="communication",
        title="Tensor-parallel all-reduces hold up every layer",
        insight=f"Each step runs about {per_step:,.0f} all-reduces (median {duration(median_us)}), with no computation "
        f"beside them for {duration(time_us)}, {percent(case.share_pct(time_us))} of the timeline."
        + (waits if mostly_waits else ""),
        action=f"{first_step}If the model fits, lower the tensor-parallel size and add replicas. Otherwise keep the "
        "engine's custom all-reduce on (no --disable-custom-all-reduce), fuse it with the norm, or quantise it.",
        time_us=time_us,
        saving=Saving(RECOVERED_SHARE * waiting_us, waiting_us) if mostly_waits else None,
        evidence=[Evidence("timeline_breakdown"), Evidence("top_ops", {"by": "kernel", "category": "communication"})],
        identification="All-reduce kernels launched in serving steps, for the time in which no computation ran.",
        data=metrics(
            ("Exposed all-reduce", of_total(case, time_us)),
            ("Beyond a quick call of the same size", duration(waiting_us)),
            ("Calls per step", round(per_step)),
            ("Median call", duration(median_us)),
            ("Kernel of the longest call", shorten(view.trace.gpu_name(longest), 75)),
        ),
        reasoning="The next op reads the reduced result, so a forward pass has nothing to overlap it with. Decode's "
        "messages are small, and their time is mostly latency.",
        resolution="Compare tokens per second per GPU at each tensor-parallel size; timeline_breakdown's "
        "exposed_comm_us should fall.",
        remedy=Remedy(events, 1 - RECOVERED_SHARE * waiting) if mostly_waits else None,
        events=events,
        caveat="The saving is the waiting alone."
        if mostly_waits
        else "What another layout or all-reduce would take is not in this trace, so no saving is given.",
    )
