"""What weakens a report on collectives."""

from collections.abc import Iterator

import numpy as np

from tracelens_mcp.engine.analyses.collectives.meetings import Meetings
from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.text import duration, plural, runs, shorten
from tracelens_mcp.engine.trace.columns import Mask


def pairing_notices(meetings: Meetings) -> Iterator[Notice]:
    """Of who waited for whom."""
    in_scope, instance = meetings.calls.in_scope & meetings.calls.lead, meetings.instance
    complete = meetings.instances.complete[instance]
    if meetings.failures:
        message = f"Ranks {shorten(runs(meetings.failures))} were left out: {next(iter(meetings.failures.values()))}"
        yield Notice("rank_left_out", shorten(message, 400))
    if (unpaired := in_scope & ~complete & ~meetings.doubted).any():
        yield _unpaired(meetings, int(unpaired.sum()))
    if meetings.doubted.any():
        yield Notice(
            "pairing_rejected",
            f"{plural(int(meetings.doubted.sum()), 'kernel')} do not run at the same time as those in the same place "
            "on other ranks, so they were left unpaired. They may belong to subgroups, or to different runs.",
        )
    if (apart := in_scope & meetings.synchronising & ~meetings.instances.together[instance]).any():
        yield Notice(
            "clock_mismatch",
            f"In {plural(len(np.unique(instance[apart])), 'collective')} one rank ends before another starts: the "
            "clocks drift, or the files are from different runs. Their skews are wrong, and they name no straggler.",
        )
    if (in_scope & complete & meetings.where(lambda message: message.group is None)).any():
        yield Notice(
            "groups_assumed",
            "Some collectives name no process group. They were paired in order as collectives of all ranks, which "
            "their times bear out.",
        )
    corrected = {rank: clock.correction_ns for rank, clock in sorted(meetings.clocks.items()) if clock.correction_ns}
    if corrected:
        yield Notice(
            "clock_offset",
            f"The clocks of ranks {shorten(runs(corrected))} are up to "
            f"{duration(max(map(abs, corrected.values())) / 1000)} off; skews and waits are corrected for it.",
        )


def content_notices(meetings: Meetings, chosen: Mask) -> Iterator[Notice]:
    if refused := {rank: survey.refusal for rank, survey in meetings.surveys.items() if survey.refusal}:
        message = f"The scope holds nothing of ranks {shorten(runs(refused))}: {next(iter(refused.values())).message}"
        yield Notice("scope_not_on_every_rank", message)
    if not chosen.any():
        yield Notice("no_collectives", f"No collective kernel ran in this scope.{_why_none(meetings)}")
    if unsized := int((chosen & (meetings.bytes < 0)).sum()):
        yield Notice(
            "size_unknown",
            f"No size is recorded for {plural(unsized, 'kernel')}, so their bytes and bandwidth are null. "
            "torch.profiler gives sizes with record_shapes=True, for calls made while it records and outside graphs.",
        )


def recording_notices(meetings: Meetings, only: int | None) -> Iterator[Notice]:
    """The ranks' own warnings: each kind once, in the words of the first rank that has it."""
    by_code: dict[str, dict[int, Notice]] = {}
    for rank in meetings.surveys if only is None else [only]:
        for notice in meetings.surveys[rank].notices:
            by_code.setdefault(notice.code, {}).setdefault(rank, notice)
    for code, by_rank in by_code.items():
        (first, notice), *others = by_rank.items()
        likewise = f" Likewise rank {shorten(runs(rank for rank, _ in others), 60)}." if others else ""
        yield Notice(code, f"Rank {first}: {notice.message}{likewise}") if len(meetings.surveys) > 1 else notice


def _why_none(meetings: Meetings) -> str:
    if any(survey.uses_gloo for survey in meetings.surveys.values()):
        return " The job communicates through Gloo, on the host, which this report does not cover."
    return " A job of one rank has none." if meetings.world_size == 1 else ""


def _unpaired(meetings: Meetings, count: int) -> Notice:
    if len(meetings.surveys) == 1:
        message = (
            "One rank alone cannot tell waiting from transfer, nor name a straggler: times include both, and "
            "bandwidth is a lower bound. Pass the folder with every rank's trace."
        )
        return Notice("one_rank", message)
    cut = [rank for rank, survey in meetings.surveys.items() if any(n.code == "truncated" for n in survey.notices)]
    if not meetings.has_every_rank:
        cause = (
            f"only {len(meetings.surveys)} of {meetings.world_size} ranks are here, so the job has no named straggler"
        )
    elif cut:
        cause = f"the file of rank {shorten(runs(cut), 60)} is truncated"
    else:
        cause = "the recordings cover different calls, or the kernels do not say who takes part"
    return Notice("unpaired", f"{plural(count, 'kernel')} could not be paired with all their peers: {cause}.")
