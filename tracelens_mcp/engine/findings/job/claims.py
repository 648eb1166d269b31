"""The examined rank's collectives within its job, and taking parts of their time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracelens_mcp.engine.analyses.collectives.kinds import RECV, SEND
from tracelens_mcp.engine.analyses.collectives.study import Study, study_of
from tracelens_mcp.engine.analyses.collectives.table import collectives_of
from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.findings.finding import Case, Saving
from tracelens_mcp.engine.trace.arrays import Groups, first_match
from tracelens_mcp.engine.trace.columns import Ints

_TELLING_ALONE = {SEND, RECV, "all_gather"}  # what one rank's trace can show of a pipeline or of FSDP


@dataclass(frozen=True, eq=False)
class Own:
    """The examined rank's calls in scope, and the view's event for each."""

    study: Study
    rank: int
    calls: Ints
    events: Ints


@dataclass(frozen=True)
class Claim:
    time_us: float
    saving: Saving
    remedy: Remedy


def own_calls(case: Case) -> Own | None:
    """None where there is nothing for a job's rules to find."""
    messages = collectives_of(case.view.trace).messages
    if not messages or (
        len(case.job.parts) == 1 and not any(m.parts or m.collective in _TELLING_ALONE for m in messages)
    ):
        return None
    study, rank = study_of(case.job, case.view.scope), case.view.trace.metadata.rank or 0
    calls = study.meetings.calls_of(rank)
    events = first_match(case.view.rows, study.meetings.calls.row[calls])
    return Own(study, rank, calls[events >= 0], events[events >= 0])


def claim(case: Case, events: Ints, time_ns: NDArray[Any], saved_ns: NDArray[Any]) -> Claim | None:
    """Takes `time_ns` of each event from later rules, even if `saved_ns` of it is too little to report."""
    each = Groups.by(events)
    events = events[each.first]
    taken = np.minimum(each.sum(time_ns), case.unclaimed_ns[events])
    saved = np.minimum(each.sum(saved_ns), taken)
    case.unclaimed_ns[events] -= taken
    time_us, saving_us = float(taken.sum()) / 1000, float(saved.sum()) / 1000
    if not case.is_worth_scoring(saving_us):
        return None
    remedy = Remedy(events, 1 - saved / np.maximum(case.view.durations[events], 1))
    return Claim(time_us, Saving(saving_us, time_us), remedy)
