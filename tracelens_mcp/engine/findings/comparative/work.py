"""A gap in GPU work as a finding."""

from tracelens_mcp.engine.analyses.compare.describe import place_name
from tracelens_mcp.engine.analyses.compare.matches import leading
from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.analyses.workload import COMMUNICATION, MEMCPY
from tracelens_mcp.engine.costs.categories import library_of
from tracelens_mcp.engine.findings.comparative.contest import Contest
from tracelens_mcp.engine.findings.comparative.efficiency import ceiling_caveat, efficiency_sentence
from tracelens_mcp.engine.findings.comparative.gaps import Gap, summed_us
from tracelens_mcp.engine.findings.comparative.straggler import with_straggler
from tracelens_mcp.engine.findings.comparative.tables import compute_table, fusion_table, source_of
from tracelens_mcp.engine.findings.comparative.wording import words_for
from tracelens_mcp.engine.findings.finding import DataTable, Evidence, Finding
from tracelens_mcp.engine.results.findings import Tier
from tracelens_mcp.engine.text import duration, plural

_OFFSET = "These are the slower ops of a category that, as a whole, is no slower than in the reference."
_NOTICEABLE_OVERLAP = 0.02
_CAUSES_WITH_A_ROOFLINE = ("kernels", "speed", "shapes")


def finding_of(contest: Contest, gap: Gap) -> Finding:
    words, tier = words_for(gap), _tier(gap)
    events = contest.run.events([leaf for _, leaf in gap.ours])
    roofline = efficiency_sentence(gap) if tier == "compute" and gap.cause in _CAUSES_WITH_A_ROOFLINE else ""
    source = source_of(contest, gap.main.ours) if gap.cause != "whole_gpu" else None
    exposed = "Exposed, it takes" if gap.category in (COMMUNICATION, MEMCPY) else "This work takes"
    finding = Finding(
        tier=tier,
        kind=_kind(gap),
        category=gap.category,
        title=words.title,
        insight=f"{exposed} {contest.against(gap.time_us, gap.reference_us)}. {words.cause} {roofline}".strip(),
        action=words.action + (f" Source: {source}." if source else ""),
        time_us=contest.whole_us(gap.time_us),
        saving=contest.saving(gap.time_us - gap.reference_us),
        evidence=_evidence(gap),
        identification=_identification(gap),
        data=fusion_table(gap)
        if tier == "fusion"
        else compute_table(contest, gap)
        if tier == "compute"
        else _system(gap),
        reasoning=f"{words.reasoning} {roofline}".strip(),
        resolution=f"{words.action} Then record again, and compare with the same reference.",
        remedy=Remedy(events, gap.reference_us / gap.time_us),
        events=events,
        caveat=contest.unlike or _unrecorded_caveat(gap) or (_OFFSET if gap.offset_by_gains else ceiling_caveat(gap)),
        library=library_of(leading(gap.main.ours, lambda leaf: leaf.kernel) or "") if tier == "compute" else None,
        confidence=("high" if gap.main.place else "medium") if tier == "fusion" else None,
    )
    return with_straggler(contest, finding) if gap.category == COMMUNICATION else finding


def _unrecorded_caveat(gap: Gap) -> str | None:
    """Kernels that the reference's profiler lost look like kernels that the trace added."""
    trace, reference = gap.pair.sides
    ours, theirs = (sum(leaf.launches for _, leaf in items) for items in (gap.ours, gap.theirs))
    lost = reference.facts.unrecorded_launches
    if gap.cause not in ("new", "calls") or not 0 < trace.count(ours) - reference.count(theirs) <= reference.count(
        lost
    ):
        return None
    return (
        f"This may be no change at all: the reference has {plural(lost, 'launch call')} with no GPU record, enough "
        "for every extra call. Record it again, and synchronise before the profiler stops."
    )


def _tier(gap: Gap) -> Tier:
    if gap.category in (COMMUNICATION, MEMCPY) or gap.cause in ("whole_gpu", "overlap"):
        return "system"
    return "fusion" if gap.cause == "unfused" else "compute"


def _kind(gap: Gap) -> str:
    if gap.category == COMMUNICATION:
        return "exposed_communication"
    return "unfused_attention" if gap.cause == "unfused" and gap.category.startswith("sdpa") else "regression"


def _evidence(gap: Gap) -> list[Evidence]:
    if gap.main.replaced:
        return [Evidence("compare", {"by": "tree", "name": place_name(gap.main.place, 2).removesuffix(" > backward")})]
    if gap.cause in ("whole_gpu", "recompute"):
        return [Evidence("compare", {"by": "category"})]
    groupings = ("tree",) if gap.offset_by_gains else ("category", "tree")
    return [Evidence("compare", {"by": by, "category": gap.category}) for by in groupings]


def _identification(gap: Gap) -> str:
    pair = gap.pair
    basis = "call trees" if pair.have_ops else "ranges and kernel categories"
    text = f"Aligning the two runs' {basis} pairs this work at {plural(len(gap.matches), 'place')}."
    summed = summed_us(pair.trace, gap.ours), summed_us(pair.reference, gap.theirs)
    if sum(summed) > (1 + _NOTICEABLE_OVERLAP) * (gap.time_us + gap.reference_us):
        text += (
            " Its times are shares of the timeline; the kernels overlap other work, and their durations sum to "
            f"{duration(summed[0])} and {duration(summed[1])}."
        )
    return text


def _system(gap: Gap) -> DataTable:
    pair = gap.pair
    rows = [
        ("On the timeline, trace 1", duration(gap.time_us), "yes"),
        ("On the timeline, trace 2", duration(gap.reference_us), "no"),
        ("Summed durations, trace 1", duration(summed_us(pair.trace, gap.ours)), None),
        ("Summed durations, trace 2", duration(summed_us(pair.reference, gap.theirs)), None),
    ]
    return DataTable(("Metric", "Value", "Flagged"), rows)
