"""Time that a pipeline stage spends waiting for its neighbours."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tracelens_mcp.engine.analyses.collectives.kinds import RECV, SEND
from tracelens_mcp.engine.findings.finding import Case, Evidence, Finding
from tracelens_mcp.engine.findings.job.claims import Own, claim, own_calls
from tracelens_mcp.engine.findings.system.shared import metrics, of_total
from tracelens_mcp.engine.text import duration
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints

ATTAINABLE = 0.5  # twice the micro-batches, or two virtual stages a rank, about halves a bubble
UNEVEN_STAGES = 1.15  # the busiest stage's computation over the mean

_SCHEDULE = "Use more micro-batches per step, or an interleaved or zero-bubble schedule."


def pipeline_bubble(case: Case) -> Iterator[Finding]:
    if not (own := own_calls(case)):
        return
    meetings, kept = own.study.meetings, own.study.blame.structural[own.calls]
    calls = own.calls[kept]
    alone = ~meetings.instances.complete[meetings.instance[calls]] & meetings.of_kind({SEND, RECV})[calls]
    waits = meetings.exposed_wait[calls]
    waits[alone] = _beyond_quickest(own, calls[alone])
    if not (taken := claim(case, own.events[kept], waits, ATTAINABLE * waits)):
        return
    stage, work_us = own.study.blame.stages.get(own.rank), _work_by_stage(own)
    place = f"Rank {own.rank}" + ("" if stage is None else f" (stage {stage})")
    insight, action = f"{place} waits {of_total(case, taken.time_us)} for other pipeline stages.", _SCHEDULE
    busiest = max(work_us, key=work_us.__getitem__, default=None)
    if busiest is not None and work_us[busiest] > UNEVEN_STAGES * (mean_us := statistics.mean(work_us.values())):
        insight += f" Stage {busiest} computes for {duration(work_us[busiest])}, against a mean of {duration(mean_us)}."
        action = f"Move layers off stage {busiest}, which sets the pace. Then: {_SCHEDULE.lower()}"
    if case.whole_job:
        case.headlines.append(insight)
    yield Finding(
        tier="system",
        kind="pipeline_bubble",
        category=None,
        title="Pipeline stages wait for each other",
        insight=f"{insight} The network is not at fault.",
        action=action,
        time_us=taken.time_us,
        saving=taken.saving,
        evidence=[Evidence("collective_report", {"view": "ranks"}), Evidence("collective_report", {"view": "groups"})],
        identification="Time in sends, receives and collectives that span stages, before the other side had started, "
        "that no computation hides.",
        data=metrics(
            ("Waiting for other stages", of_total(case, taken.time_us)),
            *((f"Computation of stage {each}", duration(us)) for each, us in sorted(work_us.items())[:8]),
        ),
        reasoning="A stage has nothing to do while the pipeline fills and drains, and whenever a neighbour is slower. "
        "The estimate halves that.",
        resolution="Change the schedule or the split. In a new trace, collective_report's ranks view should show "
        "less other_wait_us.",
        remedy=taken.remedy,
        caveat="Without the other side's trace, the quickest transfer of each size is taken to have had no wait."
        if waits[alone].any()
        else None,
    )


def _beyond_quickest(own: Own, calls: Ints) -> Ints:
    """The exposed time by which each send or receive outlasts the quickest one of its size."""
    meetings = own.study.meetings
    sizes, duration_ns = Groups.by(meetings.bytes[calls]), (meetings.calls.end - meetings.calls.start)[calls]
    quickest = np.full(len(sizes), np.iinfo(np.int64).max)
    np.minimum.at(quickest, sizes.of_row, duration_ns)
    beyond: Ints = np.maximum(meetings.exposed[calls] - quickest[sizes.of_row], 0) * (meetings.bytes[calls] >= 0)
    return beyond


def _work_by_stage(own: Own) -> dict[int, float]:
    """The median computation of each stage's ranks."""
    times = defaultdict(list)
    for rank, stage in own.study.blame.stages.items():
        times[stage].append(own.study.meetings.surveys[rank].breakdown.computation_us)
    return {stage: statistics.median(each) for stage, each in times.items()}
