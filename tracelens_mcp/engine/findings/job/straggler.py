"""Time lost waiting for a late rank."""

from collections.abc import Iterator

import numpy as np

from tracelens_mcp.engine.analyses.collectives.caveats import pairing_notices
from tracelens_mcp.engine.analyses.collectives.listings import rank_rows
from tracelens_mcp.engine.analyses.collectives.study import HOST_BOUND_PCT
from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.analyses.replay import predict_totals
from tracelens_mcp.engine.findings.finding import Case, Evidence, Finding, Saving
from tracelens_mcp.engine.findings.job.claims import Claim, Own, claim, own_calls
from tracelens_mcp.engine.findings.system.shared import metrics, of_total
from tracelens_mcp.engine.results.collective_report import LateCause, Straggler
from tracelens_mcp.engine.text import duration, plural, runs, shorten
from tracelens_mcp.engine.trace.intervals import Intervals

LISTED_SHARE = 0.05  # of the largest excess
LATE_START_SHARE = 0.25  # of the waiting
HELD_BACK_SHARE = 0.25  # of the saving

_ACTIONS: dict[LateCause | None, str] = {
    "input": "Fix rank {rank}'s input: look for a slower shard or disk, larger samples, or too few DataLoader workers.",
    "host": "Find what slows rank {rank}'s process: CPU affinity and NUMA binding, other processes on its cores, "
    "garbage collection, or logging and checkpoints that only it does.",
    "slower_kernels": "Check rank {rank}'s GPU for low clocks, a power cap, heat or another process, then swap it "
    "with another GPU to see whether the delay follows.",
    "more_work": "Give rank {rank} the same work as its peers: balance sequence lengths, shards or experts, and move "
    "work that only it does off the critical path.",
    "copies": "Check rank {rank}'s copies: its PCIe link, NUMA node and pinned memory.",
    None: "Record more steps, with stacks, and compare rank {rank} with a peer.",
}
_TURNS_ACTION = (
    "Look for what varies from step to step on every rank: data loading, garbage collection, uneven sequence lengths "
    "or expert loads. Synchronising less often also averages it out."
)


def straggler(case: Case) -> Iterator[Finding]:
    if len(case.job.parts) < 2 or not (own := own_calls(case)):
        return
    case.notices += pairing_notices(own.study.meetings)
    culprit = own.study.blame.straggler
    late = None if culprit is None else own.study.straggler(culprit)
    taken, idle = _waiting(case, own), None
    if late and late.rank == own.rank:  # it does not wait, so the job's loss shows as its own excess
        taken, idle = _own_excess(case, own, late) if case.whole_job else (None, None)
    gain_us = _gain_if_held_back(case, own, late, taken)
    if late:
        case.headlines.append(_headline(own, late, gain_us))
    if taken:
        yield _finding(case, own, late, taken, idle, held_back=gain_us is not None)


def _gain_if_held_back(case: Case, own: Own, late: Straggler | None, taken: Claim | None) -> float | None:
    """What is left end to end, where that is little because the waiting rank's host is nearly as slow."""
    lateness = own.study.lateness(late.rank) if late and late.cause == "host" and late.rank != own.rank else None
    if not taken or not lateness or lateness.peer_idle_pct < HOST_BOUND_PCT:
        return None
    totals = predict_totals(case.view, [[taken.remedy]])
    gain_us = max(0.0, case.total_us - totals[0]) if totals else taken.saving.mid_us
    return gain_us if gain_us < HELD_BACK_SHARE * taken.saving.mid_us else None


def _headline(own: Own, late: Straggler, gain_us: float | None) -> str:
    if gain_us is None:
        return f"The job waits for rank {late.rank}: {_why(late)}."
    return (
        f"The job waits for its hosts. Rank {late.rank} is furthest behind, and {_holds_up(late)}, but rank "
        f"{own.rank}'s host is nearly as slow: fixing rank {late.rank} alone would save {duration(gain_us)}."
    )


def _waiting(case: Case, own: Own) -> Claim | None:
    """What is saved is the wait from when the median rank had arrived."""
    meetings, kept = own.study.meetings, ~own.study.blame.structural[own.calls]
    released = meetings.calls.start + meetings.wait
    usual = np.clip(meetings.instances.median_start[meetings.instance], meetings.calls.start, released)
    calls = own.calls[kept]
    return claim(case, own.events[kept], meetings.exposed_wait[calls], meetings.exposed_between(usual, released)[calls])


def _own_excess(case: Case, own: Own, late: Straggler) -> tuple[Claim | None, Intervals | None]:
    lateness = own.study.lateness(late.rank)
    if not lateness or not late.cause:
        return None, None
    excess_ns = min(lateness.extra_ns[late.cause], 1000 * (late.peer_exposed_wait_us or 0))
    if late.cause in lateness.idle:
        idle = lateness.idle[late.cause] & case.unclaimed_idle
        kept = np.rint((idle.end - idle.start) * min(1, excess_ns / max(idle.total, 1))).astype(np.int64)
        idle = Intervals.union(idle.start, idle.start + kept)
        time_us = idle.total / 1000
        return Claim(time_us, Saving(time_us, time_us), Remedy(host=idle, host_factor=0)), idle
    events = np.flatnonzero(case.view.copies if late.cause == "copies" else case.view.computation)
    shares = case.unclaimed_ns[events] * (excess_ns / max(case.unclaimed_ns[events].sum(), 1))
    return claim(case, events, shares, shares), None


def _finding(
    case: Case, own: Own, late: Straggler | None, taken: Claim, idle: Intervals | None, *, held_back: bool
) -> Finding:
    lost = of_total(case, taken.time_us)
    if late:
        cost = f"That costs the job {lost}" if late.rank == own.rank else f"Rank {own.rank} loses {lost} to waiting"
        title, action = f"Rank {late.rank} holds the job up", _ACTIONS[late.cause].format(rank=late.rank)
        if held_back:
            first = f"Speed up the host on every rank first. If rank {late.rank} still lags,"
            action = f"{first} {action[0].lower()}{action[1:]}"
        insight = f"Rank {late.rank} is late: {_why(late)}. {cost}; the network is not at fault.{_others(own, late)}"
    else:
        title, reason, action = _without_one_straggler(own)
        insight = f"Rank {own.rank} loses {lost} inside collectives, waiting for other ranks to arrive. {reason}"
        case.headlines.append(insight)
    transfer_ns = (own.study.meetings.exposed - own.study.meetings.exposed_wait)[own.calls].sum()
    return Finding(
        tier="system",
        kind="straggler",
        category=None,
        title=title,
        insight=insight,
        action=action,
        time_us=taken.time_us,
        saving=taken.saving,
        evidence=[Evidence("collective_report", {"view": "ranks"}), *_evidence_of(late)],
        identification="Each collective was paired across ranks. A rank waits from its own kernel's start to that of "
        "the last rank; only waiting that no computation hides is counted.",
        data=metrics(
            (f"Lost on rank {own.rank}", lost),
            (f"Exposed transfer on rank {own.rank}", duration(max(0, int(transfer_ns)) / 1000)),
            ("Least waiting", _least_waiting(own)),
            *_excess_metrics(late),
        ),
        reasoning="A collective cannot finish before its last rank joins, so every other rank sits in the kernel. "
        "The estimate has the late ranks arrive with the median one; at best all arrive together.",
        resolution="Fix the late rank rather than the links. In a new trace, collective_report should show less "
        "wait_us, with times_last spread evenly over the ranks.",
        remedy=taken.remedy,
        idle=idle,
        caveat=_late_start(own, late, taken) if late else None,
    )


def _late_start(own: Own, late: Straggler, taken: Claim) -> str | None:
    """Waiting for a rank that was not yet recording may be nothing but the profiler's start."""
    meetings = own.study.meetings
    head_start_us = (meetings.shift_ns(late.rank) - meetings.shift_ns(own.rank)) / 1000
    first = own.calls[0]
    if min(head_start_us, meetings.exposed_wait[first] / 1000) < LATE_START_SHARE * taken.time_us:
        return None
    return (
        f"Rank {late.rank} began recording {duration(head_start_us)} after rank {own.rank}, whose first collective "
        "waits for it. That part may be the profiler's start: record more steps to see whether it recurs."
    )


def _why(late: Straggler) -> str:
    return f"it {_holds_up(late)}, and {late.explanation}"


def _holds_up(late: Straggler) -> str:
    return f"holds up {late.times_last:,} of {plural(late.out_of, 'synchronising collective')}"


def _others(own: Own, late: Straggler) -> str:
    others = sorted(set(own.study.blame.stragglers()) - {late.rank})
    return f" Other groups wait for rank {shorten(runs(others), 40)}." if others else ""


def _without_one_straggler(own: Own) -> tuple[str, str, str]:
    """A title, a reason and an action."""
    blame = own.study.blame
    if not own.study.meetings.has_every_rank:
        within = shorten(runs(sorted(blame.stragglers())), 40)
        complete = f" Groups that are complete wait for rank {within}." if blame.stragglers() else ""
        reason = f"With ranks missing that is a lower bound, and the cause may be one of them.{complete}"
        return "Ranks wait for each other", reason, "Analyse the traces of all ranks to find the late one."
    if (node := next((each.node for each in blame.verdicts.values() if each.node is not None), None)) is not None:
        action = f"Check what node {node}'s ranks share: its CPUs, storage, power and cooling."
        return f"Node {node} holds the job up", f"The late ranks are mostly those of node {node}.", action
    return "Ranks take turns being late", "No one rank is to blame, and nor is the network.", _TURNS_ACTION


def _evidence_of(late: Straggler | None) -> list[Evidence]:
    if late is None:
        return [Evidence("collective_report", {"view": "worst"})]
    if late.cause in ("input", "host"):
        return [Evidence("idle_gaps", {"rank": late.rank})]
    return [Evidence("timeline_breakdown", {"all_ranks": True}), Evidence("top_ops", {"rank": late.rank})]


def _least_waiting(own: Own) -> str:
    return ", ".join(f"rank {row.rank} ({duration(row.wait_us)})" for row in rank_rows(own.study, None)[:3])


def _excess_metrics(late: Straggler | None) -> list[tuple[str, object]]:
    return [
        (f"Rank {late.rank} less rank {late.peer_rank}: {cause.replace('_', ' ')}", duration(us))
        for cause, us in (late.extra_us.items() if late else ())
        if late and abs(us) >= LISTED_SHARE * max(late.extra_us.values()) > 0
    ]
