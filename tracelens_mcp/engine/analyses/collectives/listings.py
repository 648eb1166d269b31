"""The rows of the report's other views. `chosen` are the calls in scope, of the rank asked for if there is one."""

import statistics

import numpy as np

from tracelens_mcp.engine.analyses.collectives.meetings import Meetings
from tracelens_mcp.engine.analyses.collectives.study import Study
from tracelens_mcp.engine.analyses.collectives.traffic import Traffic
from tracelens_mcp.engine.results.base import Page
from tracelens_mcp.engine.results.collective_report import (
    ClockRow,
    FsdpRow,
    GroupRow,
    InstanceRow,
    RankRow,
    TrafficRow,
)
from tracelens_mcp.engine.text import runs, shorten
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints, Mask


def rank_rows(study: Study, only: int | None) -> list[RankRow]:
    """Those that waited least come first: the others wait for them."""
    meetings, instances = study.meetings, study.meetings.instances
    was_last = np.zeros(len(meetings.calls), np.bool_)
    was_last[instances.last_call[instances.complete & (instances.last_start > instances.first_start)]] = True
    rows = []
    for rank in meetings.surveys if only is None else [only]:
        own = meetings.calls_of(rank)
        own = own[meetings.calls.in_scope[own]]
        together, known = own[meetings.synchronising[own]], _any_paired(meetings, own)
        rows.append(
            RankRow(
                rank=rank,
                node=study.nodes.node(rank),
                stage=study.blame.stages.get(rank),
                count=int(meetings.calls.lead[own].sum()),
                time_us=_us(meetings.duration, own),
                exposed_us=_us(meetings.exposed, own),
                computation_us=meetings.surveys[rank].breakdown.computation_us,
                wait_us=_us(meetings.wait, together) if known else None,
                other_wait_us=_us(meetings.wait, own[~meetings.synchronising[own]]) if known else None,
                exposed_wait_us=_us(meetings.exposed_wait, own) if known else None,
                times_last=int(was_last[together].sum()) if known else None,
            )
        )
    return sorted(rows, key=lambda row: (row.wait_us is None, row.wait_us or 0, row.rank))


def group_rows(study: Study, chosen: Mask) -> list[GroupRow]:
    meetings, calls, rows = study.meetings, np.flatnonzero(chosen), []
    for part in Groups.by(meetings.group[calls]).members():
        own = calls[part]
        index, ranks = int(meetings.group[own[0]]), len(np.unique(meetings.calls.rank[own]))
        group, role, verdict = meetings.groups[index], study.roles.get(index), study.blame.verdicts.get(index)
        rows.append(
            GroupRow(
                group=group.label if group else None,
                members=group.members if group else None,
                group_size=group.size if group else None,
                reach=study.reach(index),
                parallelism=role.parallelism if role else None,
                basis=role.basis if role else None,
                count=round(meetings.calls.lead[own].sum() / ranks),
                time_us=_us(meetings.duration, own) / ranks,
                exposed_us=_us(meetings.exposed, own) / ranks,
                wait_us=_us(meetings.wait, own) / ranks if _any_paired(meetings, own) else None,
                last_rank=verdict.last_rank if verdict else None,
                straggler_rank=verdict.straggler if verdict else None,
                straggler_node=verdict.node if verdict else None,
            )
        )
    return sorted(rows, key=lambda row: -row.time_us)


def worst_rows(meetings: Meetings, chosen: Mask, page: Page) -> tuple[list[InstanceRow], int]:
    calls, instances = meetings.calls, meetings.instances
    longest = np.full(len(instances), -1)
    np.maximum.at(longest, meetings.instance[chosen], (calls.end - calls.start)[chosen])
    order = np.argsort(-longest, kind="stable")[: int((longest >= 0).sum())]

    def row(instance: int) -> InstanceRow:
        one, last = instances.take(np.array([instance])), int(instances.last_call[instance])
        message, paired = meetings.message(last), bool(one.complete[0])
        return InstanceRow(
            id=meetings.event_id(last),
            collective=meetings.collective(instance),
            group=message.group.label if message.group else None,
            step=int(calls.step[last]) if calls.step[last] >= 0 else None,
            bytes=message.bytes,
            longest_us=longest[instance] / 1000,
            latency_us=one.latency[0] / 1000 if paired else None,
            start_skew_us=(one.last_start - one.first_start)[0] / 1000 if paired else None,
            end_skew_us=(one.last_end - one.first_end)[0] / 1000 if paired else None,
            last_rank=int(calls.rank[last]) if paired else None,
        )

    return [row(instance) for instance in order[page.rows].tolist()], len(order)


def late_prefetch_ns(meetings: Meetings, calls: Ints) -> Ints:
    """The exposed transfer time that an earlier start would have hidden."""
    late: Ints = np.clip(meetings.exposed[calls] - meetings.exposed_wait[calls], 0, meetings.calls.slack[calls])
    return late


def fsdp_rows(meetings: Meetings, rank: int) -> list[FsdpRow]:
    calls, own, rows = meetings.calls, meetings.calls_of(rank), []
    own = own[(calls.unit[own] >= 0) & calls.in_scope[own]]
    kind = np.unique([meetings.message(call).collective for call in own.tolist()], return_inverse=True)[1]
    for members in Groups.by(calls.unit[own], calls.backward[own], kind).members():
        part, first = own[members], int(own[members[0]])
        rows.append(
            FsdpRow(
                rank=rank,
                unit=shorten(meetings.surveys[rank].units[int(calls.unit[first])], 80),
                direction="backward" if calls.backward[first] else "forward",
                collective=meetings.message(first).collective,
                count=len(part),
                prefetched=int(calls.prefetched[part].sum()),
                bytes=int(meetings.bytes[part].sum()) if (meetings.bytes[part] >= 0).all() else None,
                time_us=_us(meetings.duration, part),
                exposed_us=_us(meetings.exposed, part),
                exposed_wait_us=_us(meetings.exposed_wait, part) if _any_paired(meetings, part) else None,
                late_prefetch_us=int(late_prefetch_ns(meetings, part).sum()) / 1000,
            )
        )
    return sorted(rows, key=lambda row: (-row.exposed_us, -row.time_us))


def traffic_rows(traffic: Traffic, page: Page) -> tuple[list[TrafficRow], int]:
    senders = Groups.by(traffic.sender)
    sent = senders.sum(traffic.bytes)[senders.of_row]
    rows = [
        TrafficRow(
            sender=int(traffic.sender[pair]),
            receiver=int(traffic.receiver[pair]),
            bytes=int(traffic.bytes[pair]),
            pct=100 * traffic.bytes[pair] / sent[pair] if sent[pair] else None,
        )
        for pair in np.argsort(-traffic.bytes, kind="stable")[page.rows].tolist()
    ]
    return rows, len(traffic.bytes)


def clock_rows(study: Study) -> list[ClockRow]:
    """By node; by rank where the nodes are unknown."""
    clocks, places = study.meetings.clocks, dict[int, list[int]]()
    for rank in sorted(clocks):
        places.setdefault(rank // (study.nodes.gpus or 1), []).append(rank)
    rows = [
        ClockRow(
            node=study.nodes.node(ranks[0]),
            ranks=shorten(runs(ranks), 40),
            offset_us=statistics.median(clocks[rank].estimate_ns for rank in ranks) / 1000,
            corrected=any(clocks[rank].correction_ns for rank in ranks),
            samples=sum(clocks[rank].samples for rank in ranks),
        )
        for ranks in places.values()
    ]
    return sorted(rows, key=lambda row: -abs(row.offset_us))


def _any_paired(meetings: Meetings, calls: Ints) -> bool:
    return bool(meetings.instances.complete[meetings.instance[calls]].any())


def _us(values: Ints, calls: Ints) -> float:
    return int(values[calls].sum()) / 1000
