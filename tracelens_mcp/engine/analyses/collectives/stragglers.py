"""Who holds each group up. A rank that is late because it waited elsewhere passes the blame on."""

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.collectives.meetings import Meetings
from tracelens_mcp.engine.analyses.collectives.parallelism import between_stages
from tracelens_mcp.engine.analyses.collectives.topology import Nodes, pipeline_stages
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask

DOMINANT_SHARE = 0.6  # of a group's collectives or of its waiting; less is ranks taking turns
DOMINANT_SHARE_OF_TWO = 0.75
MATERIAL_SHARE = 0.01  # of the GPU span: a rank that makes its peers wait less is only last, not a straggler
INHERITED_SHARE = 0.5  # of the delay that a rank causes: with this much extra waiting of its own, it is a relay

_IN_COLLECTIVES = -2  # a class of waits; the others are waits on a pipeline stage, or on an unknown one (NONE)


@dataclass(frozen=True)
class Verdict:
    """Of one group's synchronising collectives."""

    last_rank: int | None
    """The one that usually arrives last."""
    straggler: int | None
    """The cause of that, which may be in another group."""
    node: int | None
    """With no one straggler, the node whose ranks are."""
    times_last: int
    """How often the straggler, or a rank that it delayed, was last."""
    out_of: int
    wait_ns: int
    """What the straggler costs each other member, on average."""


class Blame:
    def __init__(self, meetings: Meetings, nodes: Nodes) -> None:
        self._meetings, self._nodes = meetings, nodes
        self.stages = pipeline_stages(meetings)
        self.members = [meetings.members(group) for group in range(len(meetings.groups))]
        across = [len({self.stages.get(rank) for rank in ranks} - {None}) > 1 for ranks in self.members]
        self.structural: Mask = between_stages(meetings) | np.array(across, np.bool_)[meetings.group]
        """Calls whose waits come from the pipeline's schedule, since their ranks do different work."""
        self._waits: dict[int, Counter[tuple[int, int, int]]] = defaultdict(Counter)  # by class, group and late rank
        self._caused: dict[int, Counter[int]] = defaultdict(Counter)  # by late rank, then group
        self._tally()
        self.verdicts = self._verdicts()

    @property
    def straggler(self) -> int | None:
        """Of the groups' stragglers, the one that costs the most waiting. With ranks missing it may be one of them."""
        costs = self.stragglers()
        return max(costs, key=costs.__getitem__) if costs and self._meetings.has_every_rank else None

    def stragglers(self) -> dict[int, int]:
        """Each group's straggler, with the waiting that it causes in all, over all ranks."""
        costs: Counter[int] = Counter()
        for group, verdict in self.verdicts.items():
            if verdict.straggler is not None:
                costs[verdict.straggler] += verdict.wait_ns * (len(self.members[group]) - 1)
        return dict(costs.most_common())

    def culprits(self, group: Ints, late: Ints) -> Ints:
        """For each rank that was late in a group, the rank at the end of the chain of waits."""
        pairs = Groups.by(group, late)
        found = [self._follow(int(group[at]), int(late[at]), frozenset()) for at in pairs.first.tolist()]
        return np.array(found, np.int64)[pairs.of_row]

    def _tally(self) -> None:
        meetings, rank = self._meetings, self._meetings.calls.rank
        rows = np.flatnonzero(meetings.exposed_wait > 0)
        keys = rank[rows], meetings.group[rows], rank[meetings.awaited[rows]], self.structural[rows]
        edges = Groups.by(*keys)
        columns = (*(key[edges.first] for key in keys), edges.sum(meetings.exposed_wait[rows]))
        for waiter, group, late, structural, total in zip(*(column.tolist() for column in columns), strict=True):
            self._waits[waiter][self.stages.get(late, NONE) if structural else _IN_COLLECTIVES, group, late] += total
            if not structural:
                self._caused[late][group] += total

    def _follow(self, group: int, late: int, visited: frozenset[int]) -> int:
        peers = [rank for rank in self.members[group] if rank != late]
        own = self._waits_outside(late, group)
        if not own or not peers or late in visited:
            return late
        theirs = [self._waits_outside(peer, group) for peer in peers]
        excess = {kind: total - statistics.median(each[kind] for each in theirs) for kind, total in own.items()}
        kind = max(excess, key=excess.__getitem__)
        if excess[kind] <= INHERITED_SHARE * self._caused[late][group] / len(peers):
            return late
        edges = {edge: total for edge, total in self._waits[late].items() if edge[0] == kind and edge[1] != group}
        _, other_group, earlier = max(edges, key=edges.__getitem__)
        if kind != _IN_COLLECTIVES:  # a rank of another stage is judged among its own peers
            if not self._caused[earlier]:
                return earlier
            other_group = self._caused[earlier].most_common(1)[0][0]
        return self._follow(other_group, earlier, visited | {late})

    def _waits_outside(self, rank: int, group: int) -> Counter[int]:
        totals: Counter[int] = Counter()
        for (kind, in_group, _), total in self._waits[rank].items():
            if in_group != group:
                totals[kind] += total
        return totals

    def _verdicts(self) -> dict[int, Verdict]:
        meetings, instances = self._meetings, self._meetings.instances
        of_instance = Groups.by(meetings.instance)
        usable = (meetings.synchronising & ~self.structural)[instances.call] & instances.complete & instances.together
        rows = np.flatnonzero(usable & (instances.seen > 1) & (of_instance.sum(meetings.calls.in_scope) > 0))
        group, last = meetings.group[instances.call[rows]], meetings.calls.rank[instances.last_call[rows]]
        waits = of_instance.sum(meetings.wait)[rows] // (instances.seen[rows] - 1)
        culprits = self.culprits(group, last)
        span_ns = 1000 * statistics.median(survey.breakdown.total_us for survey in meetings.surveys.values())
        return {
            int(group[part[0]]): self._verdict(int(group[part[0]]), last[part], culprits[part], waits[part], span_ns)
            for part in Groups.by(group).members()
        }

    def _verdict(self, group: int, last: Ints, culprits: Ints, waits: Ints, span_ns: float) -> Verdict:
        ranks, floor_ns = self.members[group], MATERIAL_SHARE * span_ns
        straggler, node = _dominant(culprits, waits, len(ranks), floor_ns), None
        if straggler is None and self._nodes.gpus and self._nodes.reach(ranks) == "inter_node":
            nodes = len({self._nodes.node(rank) for rank in ranks})
            node = _dominant(culprits // self._nodes.gpus, waits, nodes, floor_ns)
        own = culprits == straggler
        last_rank = _dominant(last, waits, len(ranks), floor_ns)
        return Verdict(last_rank, straggler, node, int(own.sum()), len(last), int(waits[own].sum()))


def _dominant(who: Ints, waits: Ints, candidates: int, floor_ns: float) -> int | None:
    """Whoever causes most of the waiting even without their worst instance, or else is last most of the time."""
    share = DOMINANT_SHARE_OF_TWO if candidates == 2 else DOMINANT_SHARE
    each = Groups.by(who)
    caused, times = each.sum(waits), each.sizes()
    heaviest, commonest = int(caused.argmax()), int(times.argmax())
    worst = waits[each.of_row == heaviest].max()
    if caused[heaviest] - worst > max(floor_ns, share * (waits.sum() - worst)):
        return int(who[each.first[heaviest]])
    if times[commonest] >= share * len(who) and caused[commonest] > floor_ns:
        return int(who[each.first[commonest]])
    return None
