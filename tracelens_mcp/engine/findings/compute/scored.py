"""Modelled work that is slower than good kernels would be: one finding for each category and cause."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracelens_mcp.engine.analyses.estimate import predict
from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.analyses.timeline import credited_ns
from tracelens_mcp.engine.findings.compute.card import card
from tracelens_mcp.engine.findings.compute.causes import diagnose, general, layouts, precision
from tracelens_mcp.engine.findings.compute.diagnosis import Diagnosis
from tracelens_mcp.engine.findings.compute.open_work import OpenWork, Works, total
from tracelens_mcp.engine.findings.compute.targets import attainable_share, attainable_shares, is_tiny, launch_floor_us
from tracelens_mcp.engine.findings.compute.work import Work
from tracelens_mcp.engine.findings.finding import Case, Finding, Saving
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.text import duration
from tracelens_mcp.engine.trace.columns import Floats, Ints

MAX_DIAGNOSED = 200  # shapes of one category; the rest are its long tail
_BELOW_ROOFLINE = "below_roofline"
_OUT_OF_REACH = 1.3  # a predicted time this far above the target is worth a caveat


@dataclass(frozen=True)
class _Gap:
    """How far a work is from its target, as factors on its time."""

    work: Work
    share: float
    """Of the roofline, what a good kernel attains."""
    good_us: float
    """What one whole call then takes."""
    good: float
    best: float

    @property
    def saving_us(self) -> float:
        return self.work.time_us * (1 - self.good)


class _Gaps:
    """The same for all open work. Against credited time: two kernels that share the GPU at 45% each gain nothing."""

    def __init__(self, case: Case, arch: Arch) -> None:
        self.open = open_work = OpenWork(case)
        judged = (open_work.efficiency <= 1) & ~open_work.is_generic & ~is_tiny(open_work)
        roofline_us, self._share = open_work.limit_us.copy(), np.ones(len(open_work))
        self._share[judged] = attainable_shares(open_work, np.flatnonzero(judged), arch)
        self.as_tf32 = np.zeros(len(open_work), np.bool_)
        for row in precision.held_by_fp32(open_work).tolist():
            if faster := precision.as_tf32(work := open_work.work(row)):
                self._share[row] = attainable_share(work.unit.category, *faster, arch)
                roofline_us[row], self.as_tf32[row] = faster[1].time_ns / 1000, True
        call_us, floor_us = open_work.summed(credited_ns(case.view)) / open_work.count / 1000, launch_floor_us(arch)
        self._good_us = np.maximum(roofline_us / self._share, floor_us)
        self.good, self.best = self._good_us / call_us, np.maximum(roofline_us, floor_us) / call_us
        self.saving_us = open_work.time_us * (1 - self.good)
        self.slow = np.flatnonzero(judged & (self._good_us < call_us))

    def at(self, row: int) -> _Gap:
        columns = (self._share, self._good_us, self.good, self.best)
        return _Gap(self.open.work(row), *(column.item(row) for column in columns))

    def together(self, rows: Ints, diagnosis: Diagnosis) -> "_Cause":
        saving = Saving(total(self.saving_us[rows]), total(self.open.time_us[rows] * (1 - self.best[rows])))
        return _Cause(diagnosis, self.at(rows.item(0)), self.open.works(rows), self.good[rows], saving)


@dataclass(frozen=True, eq=False)
class _Cause:
    """Gaps with one cause, the largest first."""

    diagnosis: Diagnosis
    """Of the first."""
    lead: _Gap
    works: Works
    good: Floats
    saving: Saving

    @classmethod
    def of(cls, diagnosis: Diagnosis, gaps: Sequence[_Gap]) -> "_Cause":
        saving = Saving(sum(gap.saving_us for gap in gaps), sum(gap.work.time_us * (1 - gap.best) for gap in gaps))
        works = Works.of([gap.work for gap in gaps])
        return cls(diagnosis, gaps[0], works, np.array([gap.good for gap in gaps]), saving)


def scored_findings(case: Case) -> Iterator[Finding]:
    if case.arch is None:
        return
    gaps = _Gaps(case, case.arch)
    for rows in gaps.open.by_category(gaps.slow, gaps.as_tf32):
        if case.is_worth_scoring(total(gaps.saving_us[rows])):
            kind = precision.KIND if gaps.as_tf32[rows[0]] else _BELOW_ROOFLINE
            for cause in _by_cause(gaps, rows[np.argsort(-gaps.saving_us[rows], kind="stable")], kind):
                if case.is_worth_scoring(cause.saving.mid_us):
                    yield _finding(cause, kind, case.arch)


def _by_cause(gaps: _Gaps, rows: Ints, kind: str) -> list[_Cause]:
    if kind == precision.KIND:
        return [gaps.together(rows, precision.fp32_math(gaps.open.work(rows.item(0))))]
    diagnosed = [pair for row in rows[:MAX_DIAGNOSED].tolist() for pair in _diagnosed(gaps.at(row))]
    alike: dict[str, tuple[Diagnosis, list[_Gap]]] = {}
    for diagnosis, gap in sorted(diagnosed, key=lambda pair: -pair[1].saving_us):
        alike.setdefault(diagnosis.cause, (diagnosis, []))[1].append(gap)
    causes = [_Cause.of(*pair) for pair in alike.values()]
    tail = rows[MAX_DIAGNOSED:]
    return [*causes, gaps.together(tail, general.long_tail(len(rows)))] if len(tail) else causes


def _diagnosed(gap: _Gap) -> Iterator[tuple[Diagnosis, _Gap]]:
    """Layout conversions are a gap of their own, as their fix removes them and speeds up nothing else."""
    work = gap.work
    if conversions := layouts.conversions(work):
        converting = work.launching(layouts.CONVERSION_KERNELS)
        helpers, rest = work.part(converting), work.part(~converting)
        if helpers.time_us > 0 and rest.time_us > 0:
            good_us, best_us = gap.good * work.time_us, gap.best * work.time_us
            good, best = (max(target_us - rest.time_us, 0) / helpers.time_us for target_us in (good_us, best_us))
            yield conversions, replace(gap, work=helpers, good=good, best=best)
            if good_us >= rest.time_us:
                return
            gap = replace(gap, work=rest, good=good_us / rest.time_us, best=best_us / rest.time_us)
    yield diagnose(gap.work) or general.no_evident_cause(gap.work), gap


def _finding(cause: _Cause, kind: str, arch: Arch) -> Finding:
    works, lead, diagnosis = cause.works, cause.lead, cause.diagnosis
    if kind == precision.KIND:
        roofline, caveat, further = "the TF32 roofline", None, ""
    else:
        roofline, caveat, further = "the roofline", _caveat(lead, diagnosis, arch), precision.further_gain(lead.work)
    return card(
        kind,
        works,
        replace(diagnosis, caveat=diagnosis.caveat or caveat),
        method=f"The saving takes each call to {lead.share:.0%} of {roofline}, which good kernels of this "
        f"family attain, and the high end to all of it; no call goes under {duration(launch_floor_us(arch))}.",
        saving=cause.saving,
        remedy=Remedy(works.events, np.repeat(cause.good, works.sizes)),
        resolution=f"{_goal(lead)} {further}".rstrip(),
    )


def _goal(gap: _Gap) -> str:
    work = gap.work
    before_us = work.time_us / work.calls if work.is_part else work.call_us
    after_us = gap.good * before_us if work.is_part else gap.good_us
    what = f"these kernels of {work.name}" if work.is_part else work.name
    return (
        f"The goal is to take {what} from {duration(before_us)} to {duration(after_us)} a call. Record again after "
        "the change, and run `compare` with this trace as the reference."
    )


def _caveat(gap: _Gap, diagnosis: Diagnosis, arch: Arch) -> str | None:
    cost = gap.work.unit.cost
    if cost is None:
        return None
    predicted_us = None if diagnosis.changes_shape or gap.work.is_part else predict(cost, arch)
    if predicted_us and _OUT_OF_REACH * gap.good_us < predicted_us:
        usual = "no less than it does now" if predicted_us >= gap.work.call_us else duration(predicted_us)
        return (
            f"The saving assumes {duration(gap.good_us)} a call. At this exact shape a typical library kernel "
            f"is predicted to take {usual}, so tuning alone will give less."
        )
    return cost.assumptions[0] if cost.assumptions else None
