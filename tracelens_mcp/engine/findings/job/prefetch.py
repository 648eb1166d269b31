"""FSDP all-gathers that start too late to be hidden."""

from collections.abc import Iterator

from tracelens_mcp.engine.analyses.collectives.listings import fsdp_rows, late_prefetch_ns
from tracelens_mcp.engine.findings.finding import Case, Evidence, Finding
from tracelens_mcp.engine.findings.job.claims import claim, own_calls
from tracelens_mcp.engine.findings.system.shared import metrics, of_total
from tracelens_mcp.engine.text import duration, plural

ATTAINABLE = 0.8  # an overlapped all-gather slows the kernels beside it
UNITS_NAMED = 3

_FSDP1 = (
    "Set forward_prefetch=True and backward_prefetch=BackwardPrefetch.BACKWARD_PRE. If they are set, the host issues "
    "the all-gathers late: remove its synchronisations, or set limit_all_gathers=False if memory allows."
)
_FSDP2 = (
    "Prefetch further ahead with set_modules_to_forward_prefetch and set_modules_to_backward_prefetch, and remove host "
    "synchronisations between layers. If memory allows, set reshard_after_forward=False."
)


def late_prefetch(case: Case) -> Iterator[Finding]:
    if not (own := own_calls(case)):
        return
    meetings = own.study.meetings
    late_ns = late_prefetch_ns(meetings, own.calls)
    if not (taken := claim(case, own.events, late_ns, ATTAINABLE * late_ns)):
        return
    rows = sorted(fsdp_rows(meetings, own.rank), key=lambda row: -row.late_prefetch_us)
    worst = [row for row in rows[:UNITS_NAMED] if row.late_prefetch_us]
    named = ", ".join(f"{row.unit} {row.direction} ({duration(row.late_prefetch_us)})" for row in worst)
    paired = meetings.instances.complete[meetings.instance[own.calls[late_ns > 0]]].all()
    yield Finding(
        tier="system",
        kind="late_prefetch",
        category=None,
        title="FSDP gathers parameters too late",
        insight=f"The GPU waits {of_total(case, taken.time_us)} for {plural(int((late_ns > 0).sum()), 'all-gather')} "
        f"that could have run beside the computation before them. The worst units: {named}.",
        action=_FSDP1 if "fsdp1" in meetings.surveys[own.rank].frameworks else _FSDP2,
        time_us=taken.time_us,
        saving=taken.saving,
        evidence=[Evidence("collective_report", {"view": "fsdp", "rank": own.rank})],
        identification="The exposed transfer time of each FSDP all-gather, up to the computation that ran while its "
        "stream was free. The first of a forward pass is left out: it needs the optimizer's result.",
        data=metrics(
            ("Exposed by a late start", of_total(case, taken.time_us)),
            *((f"{row.unit}, {row.direction}", duration(row.late_prefetch_us)) for row in worst),
        ),
        reasoning="A unit cannot run until its parameters are gathered, and the gather began only when they were due.",
        resolution="Start each all-gather a unit earlier, at the cost of one more unit's parameters in memory. In a "
        "new trace, collective_report's fsdp view should show no late_prefetch_us.",
        remedy=taken.remedy,
        caveat=None if paired else "Without every rank's trace, some of this may be waiting for a slower rank.",
    )
