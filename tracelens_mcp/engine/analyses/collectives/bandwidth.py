"""The rows by collective and group, or by size: latency, skew and bandwidth."""

from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.collectives.kinds import ALL_TO_ALL, SEND_RECV, bus_factor
from tracelens_mcp.engine.analyses.collectives.study import Study
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.results.base import Page
from tracelens_mcp.engine.results.collective_report import CollectiveRow, Reach
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask
from tracelens_mcp.engine.trace.tables import Interner


@dataclass(frozen=True)
class _Rates:
    """In GB/s, which is bytes per nanosecond."""

    algorithm: float | None = None
    bus: float | None = None


class CollectiveTable:
    """Arrays have one value per instance."""

    def __init__(self, study: Study, chosen: Mask, arch: Arch | None) -> None:
        """`chosen` are the calls whose times count; an instance counts if it has one."""
        self._study, self._arch = study, arch
        self._meetings = meetings = study.meetings
        self._instances = instances = meetings.instances
        each = Groups.by(meetings.instance)
        self._rank = np.full(len(each), np.iinfo(np.int64).max)
        np.minimum.at(self._rank, meetings.instance[chosen], meetings.calls.rank[chosen])
        # An unpaired row names one rank, so the other ranks that were found stay out of its times.
        chosen = chosen & (
            instances.complete[meetings.instance] | (meetings.calls.rank == self._rank[meetings.instance])
        )
        self._chosen = each.sum(chosen)
        self._time, self._exposed, self._wait = (
            each.sum(values * chosen) / np.maximum(self._chosen, 1)
            for values in (meetings.duration, meetings.exposed, meetings.wait)
        )
        self._sized = each.sum(meetings.bytes < 0) == 0
        self._all_bytes = each.sum(meetings.bytes)
        self._bytes = self._all_bytes // np.maximum(instances.seen, 1)
        self._largest = np.zeros(len(each), np.int64)
        np.maximum.at(self._largest, meetings.instance, meetings.bytes)
        self._uneven = each.sum(meetings.where(lambda message: message.uneven)) > 0
        self._uneven |= (self._largest > self._bytes) & meetings.of_kind({ALL_TO_ALL})[instances.call]

    def rows(self, page: Page, by_size: bool) -> tuple[list[CollectiveRow], int]:
        meetings, instances = self._meetings, self._instances
        counted = np.flatnonzero(self._chosen)
        first = instances.call[counted]
        alike = Groups.by(meetings.calls.message[first], self._uneven[counted], instances.complete[counted])
        labels = Interner[tuple[str, str | None]]()
        label = [
            labels[meetings.collective(instance), meetings.message(call).dtype if by_size else ""]
            for instance, call in zip(counted[alike.first].tolist(), first[alike.first].tolist(), strict=True)
        ]
        sizes = np.where(self._uneven[counted], NONE, self._bytes[counted] * by_size * self._sized[counted])
        keys = np.array(label, np.int64)[alike.of_row], meetings.group[first], instances.complete[counted], sizes
        parts = [self._of_one_rank_unless_paired(counted[part]) for part in Groups.by(*keys).members()]
        parts.sort(key=lambda part: -self._time[part].sum())
        return [self._row(part, by_size) for part in page.of(parts)], len(parts)

    def _of_one_rank_unless_paired(self, part: Ints) -> Ints:
        """Unpaired calls of several ranks would count each collective several times."""
        return part if self._instances.complete[part[0]] else part[self._rank[part] == self._rank[part].min()]

    def _row(self, part: Ints, by_size: bool) -> CollectiveRow:
        instances, call = self._instances.take(part), int(self._instances.call[part[0]])
        message, kind = self._meetings.message(call), self._meetings.collective(int(part[0]))
        paired, sized = bool(instances.complete[0]), bool(self._sized[part].all())
        ranks = int(instances.seen[0]) if paired and not message.group else message.group_size
        rates, reach = self._rates(part, kind, ranks) if sized else _Rates(), self._reach(part, kind, paired)
        link = self._arch.link_gb_per_s(2 if kind == SEND_RECV else ranks or 0) if self._arch else None
        link = link if reach == "intra_node" else None
        start_skew = (instances.last_start - instances.first_start) / 1000
        uneven = bool(self._uneven[part[0]])
        return CollectiveRow(
            collective=kind,
            uneven=uneven if kind == ALL_TO_ALL else None,
            group=message.group.label if message.group else None,
            group_size=ranks,
            reach=reach,
            dtype=message.dtype if by_size else None,
            size_bytes=int(self._bytes[part[0]]) if by_size and sized and not uneven else None,
            paired=paired,
            rank=None if paired or not self._study.job.ranks else int(self._rank[part[0]]),
            count=len(part),
            bytes=int(self._bytes[part].sum()) if sized else None,
            time_us=self._time[part].sum() / 1000,
            exposed_us=self._exposed[part].sum() / 1000,
            wait_us=self._wait[part].sum() / 1000 if paired else None,
            latency_us=instances.latency.sum() / 1000 if paired else None,
            start_skew_us=start_skew.mean() if paired else None,
            max_start_skew_us=start_skew.max() if paired else None,
            end_skew_us=(instances.last_end - instances.first_end).mean() / 1000 if paired else None,
            algbw_gb_per_s=rates.algorithm if paired else None,
            busbw_gb_per_s=rates.bus if paired else None,
            min_algbw_gb_per_s=None if paired else rates.algorithm,
            min_busbw_gb_per_s=None if paired else rates.bus,
            link_gb_per_s=link,
            pct_of_link=100 * rates.bus / link if paired and link and rates.bus is not None else None,
            imbalance=self._largest[part].sum() / max(self._bytes[part].sum(), 1)
            if uneven and paired and sized
            else None,
        )

    def _rates(self, part: Ints, kind: str, ranks: int | None) -> _Rates:
        instances, sent = self._instances.take(part), float(self._bytes[part].sum())
        if self._uneven[part[0]]:
            spans = instances.last_end - instances.first_start
            return _Rates(_rate(float(self._all_bytes[part].sum()), spans) if instances.complete[0] else None)
        if kind == SEND_RECV and (instances.complete & (instances.last_start < instances.first_end)).all():
            rate = _rate(sent, instances.last_end - instances.last_start)
            return _Rates(rate, rate)
        if kind in ("all_reduce", "reduce_scatter", ALL_TO_ALL) and ranks is None:
            return _Rates(_rate(sent, instances.latency))
        if (factor := bus_factor(kind, ranks)) is None or not ranks:
            return _Rates()
        rate = _rate(sent * ranks if kind == "all_gather" else sent, instances.latency)
        return _Rates(rate, None if rate is None else rate * factor)

    def _reach(self, part: Ints, kind: str, paired: bool) -> Reach | None:
        meetings, nodes = self._meetings, self._study.nodes
        call = int(self._instances.call[part[0]])
        if kind == SEND_RECV and paired:
            senders = self._instances.call[part]
            routes = {(int(meetings.calls.rank[each]), meetings.message(each).peer or 0) for each in senders.tolist()}
            reaches = {nodes.reach(route) for route in routes}
            return reaches.pop() if len(reaches) == 1 else "inter_node"
        return self._study.reach(int(meetings.group[call]))


def _rate(sent_bytes: float, times_ns: Ints) -> float | None:
    return sent_bytes / total if (total := int(times_ns.sum())) > 0 else None
