"""A job's collectives: paired across ranks, on one clock, with every rank's waits."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence

import numpy as np

from tracelens_mcp.engine.analyses.collectives.clocks import Clock, estimate_clocks
from tracelens_mcp.engine.analyses.collectives.instances import awaited_calls, instances_of
from tracelens_mcp.engine.analyses.collectives.kinds import POINT_TO_POINT, RECV, ROOTED, SEND, SEND_RECV
from tracelens_mcp.engine.analyses.collectives.messages import Group, Message
from tracelens_mcp.engine.analyses.collectives.pairing import Pairing, pair_calls
from tracelens_mcp.engine.analyses.collectives.survey import Calls, Survey, shared_scope, survey_rank
from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.scope import Scope
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints, Mask
from tracelens_mcp.engine.trace.tables import Interner

DOUBTED_SHARE = 0.2  # with more of a channel's collectives out of step than this, their order did not pair them


class Meetings:
    """`calls` holds every rank's, in rank order. Other arrays have one value per call unless they say otherwise."""

    def __init__(self, surveys: Sequence[Survey], world_size: int | None, failures: dict[int, TraceLensError]) -> None:
        self.surveys = {survey.rank: survey for survey in surveys}
        self.failures = failures
        counts = itertools.accumulate((len(survey.calls) for survey in surveys), initial=0)
        self._first_call = dict(zip(self.surveys, counts, strict=False))
        self._origin_ns = min(survey.base_ns for survey in surveys)
        self.clocks: dict[int, Clock] = {}
        self.messages, self._message = _pooled(surveys)
        groups = Interner[Group | None]()
        self.group: Ints = np.array([groups[each.group] for each in self.messages], np.int64)[self._message]
        self.groups = list(groups)
        self.world_size = world_size or _least_world_size(self.surveys, self.groups)

        self.point_to_point, self.rooted = self.of_kind(POINT_TO_POINT), self.of_kind(ROOTED)
        self.synchronising: Mask = ~self.point_to_point & ~self.rooted
        recorded = self._on_one_clock()
        self._settle(recorded, pair_calls(recorded, self.messages, self.surveys, self.world_size))
        self.doubted = self._out_of_step()
        if self.doubted.any():
            self._settle(recorded, self.pairing.without(self.doubted))

        self.awaited = awaited_calls(self.calls, self.instance)
        self.wait: Ints = self.calls.start[self.awaited] - self.calls.start
        self.exposed_wait = self.exposed_between(self.calls.start, self.calls.start + self.wait)

    @property
    def instance(self) -> Ints:
        return self.pairing.instance

    @property
    def has_every_rank(self) -> bool:
        return self.world_size is not None and len(self.surveys) >= self.world_size

    @functools.cached_property
    def duration(self) -> Ints:
        """A kernel that several operations share counts once, here and in `exposed`."""
        return (self.calls.end - self.calls.start) * self.calls.lead

    @functools.cached_property
    def exposed(self) -> Ints:
        return self.calls.exposed * self.calls.lead

    @functools.cached_property
    def bytes(self) -> Ints:
        """Of the input; negative where unknown."""
        return np.array([-1 if each.bytes is None else each.bytes for each in self.messages], np.int64)[self._message]

    def message(self, call: int) -> Message:
        return self.messages[int(self._message[call])]

    def collective(self, instance: int) -> str:
        """As every result names it: a send with its receive is one `send_recv`."""
        kind = self.message(int(self.instances.call[instance])).collective
        return SEND_RECV if kind in POINT_TO_POINT and self.instances.complete[instance] else kind

    def event_id(self, call: int) -> str:
        return f"{self.surveys[int(self.calls.rank[call])].id_prefix}g{self.calls.row[call]}"

    def of_kind(self, kinds: Collection[str]) -> Mask:
        return self.where(lambda message: message.collective in kinds)

    def where(self, holds: Callable[[Message], bool]) -> Mask:
        return np.array([holds(message) for message in self.messages], np.bool_)[self._message]

    def members(self, group: int) -> Sequence[int]:
        """Its recorded ranks, else those seen in it."""
        recorded = self.groups[group]
        return (
            recorded.ranks if recorded and recorded.ranks else np.unique(self.calls.rank[self.group == group]).tolist()
        )

    def calls_of(self, rank: int) -> Ints:
        first = self._first_call[rank]
        return np.arange(first, first + len(self.surveys[rank].calls))

    def shift_ns(self, rank: int) -> int:
        """Add it to a time of this rank's trace to get the job's clock."""
        return self.surveys[rank].base_ns - self._origin_ns - self.clocks.get(rank, Clock()).correction_ns

    def exposed_between(self, start: Ints, end: Ints) -> Ints:
        """The part of each kernel's credited time that lies between these instants of its run."""
        found, calls = np.zeros(len(self.calls), np.int64), self.calls
        for rank, survey in self.surveys.items():
            own, shift = self.calls_of(rank), self.shift_ns(rank)
            whole = survey.exposure.overlap(calls.start[own] - shift, calls.end[own] - shift)
            part = survey.exposure.overlap(start[own] - shift, end[own] - shift)
            found[own] = np.rint(calls.exposed[own] * (part / np.maximum(whole, 1)))
        return found

    def _on_one_clock(self) -> Calls:
        parts = []
        for rank, survey in self.surveys.items():
            calls, shift = survey.calls, self.shift_ns(rank)
            issued = np.where(calls.issued >= 0, calls.issued + survey.base_ns - self._origin_ns, calls.issued)
            parts.append(calls.replace(start=calls.start + shift, end=calls.end + shift, issued=issued))
        return Calls.concat(parts).replace(message=self._message)

    def _settle(self, recorded: Calls, pairing: Pairing) -> None:
        self.pairing = pairing
        sends, receives = self.of_kind({SEND}), self.of_kind({RECV})
        self.clocks = estimate_clocks(recorded, pairing.instance, self.synchronising, sends, receives)
        self.calls = self._on_one_clock()
        self.instances = instances_of(self.calls, pairing)

    def _out_of_step(self) -> Mask:
        """The calls of channels that were paired by order, and whose collectives do not run at the same time."""
        channels = Groups.by(self.pairing.channel)
        judged = self.synchronising & self.pairing.by_order & (self.instances.seen[self.instance] > 1)
        apart = channels.sum(judged & ~self.instances.together[self.instance])
        doubted: Mask = (apart > DOUBTED_SHARE * channels.sum(judged))[channels.of_row]
        return doubted


def meetings_of(job: Job, scope: Scope) -> Meetings:
    """The scope's rank is ignored: one rank's waits depend on all the others."""
    shared = shared_scope(scope)
    meetings = job.store.job_table((job.id, Meetings, shared), lambda: _meet(job, shared))
    wanted = meetings.surveys.values()
    if scope.rank is not None:
        rank = job.part(scope.rank).rank or 0
        if rank in meetings.failures:
            raise meetings.failures[rank]
        wanted = {rank: meetings.surveys[rank]}.values()
    if len(refusals := [survey.refusal for survey in wanted if survey.refusal]) == len(wanted):
        raise refusals[0]
    return meetings


def _meet(job: Job, scope: Scope) -> Meetings:
    outcomes = dict(zip((part.rank or 0 for part in job.parts), job.map_ranks(survey_rank, scope), strict=True))
    failures = {rank: outcome for rank, outcome in outcomes.items() if isinstance(outcome, TraceLensError)}
    for error in failures.values():
        if error.code == "internal" or len(failures) == len(outcomes):
            raise error
    surveys = [outcome for outcome in outcomes.values() if isinstance(outcome, Survey)]
    return Meetings(surveys, job.world_size or (len(outcomes) if failures else None), failures)


def _pooled(surveys: Sequence[Survey]) -> tuple[list[Message], Ints]:
    messages = Interner[Message]()
    numbers = [np.array([messages[each] for each in one.messages], np.int64)[one.calls.message] for one in surveys]
    return list(messages), np.concatenate(numbers)


def _least_world_size(ranks: Collection[int], groups: Sequence[Group | None]) -> int | None:
    """For traces that do not say, as merged ones and those of other profilers do not."""
    sizes = [max(group.ranks, default=(group.size or 0) - 1) + 1 for group in groups if group]
    return max(max(ranks) + 1, *sizes, 0) if sizes or len(ranks) > 1 else None
