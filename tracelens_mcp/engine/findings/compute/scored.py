"""Modelled work that is slower than good kernels would be: one finding for each category and cause."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracelens_mcp.engine.analyses.estimate import predict
from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.analyses.timeline import credited_ns
from tracelens_mcp.engine.analyses.workload import workload_of
from tracelens_mcp.engine.findings.compute.card import card
from tracelens_mcp.engine.findings.compute.causes import diagnose, general, layouts, precision
from tracelens_mcp.engine.findings.compute.diagnosis import Diagnosis
from tracelens_mcp.engine.findings.compute.targets import Target, is_tiny, launch_floor_us, target_for
from tracelens_mcp.engine.findings.compute.work import Work, open_work, summed_by_unit
from tracelens_mcp.engine.findings.finding import Case, Finding, Saving
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.text import duration

MAX_DIAGNOSED = 200  # shapes of one category; the rest are its long tail
_BELOW_ROOFLINE = "below_roofline"
_OUT_OF_REACH = 1.3  # a predicted time this far above the target is worth a caveat


@dataclass(frozen=True)
class _Gap:
    """How far a work is from its target, as factors on its time."""

    work: Work
    target: Target
    good: float
    best: float
    kind: str = _BELOW_ROOFLINE

    @property
    def saving_us(self) -> float:
        return self.work.time_us * (1 - self.good)


def scored_findings(case: Case) -> Iterator[Finding]:
    if case.arch is None:
        return
    by_category: dict[tuple[str, str], list[_Gap]] = {}
    for gap in _gaps(case, case.arch):
        by_category.setdefault((gap.work.unit.category, gap.kind), []).append(gap)
    for gaps in by_category.values():
        if case.is_worth_scoring(_saving_us(gaps)):
            for diagnosis, alike in _by_cause(gaps):
                if case.is_worth_scoring(_saving_us(alike)):
                    yield _finding(alike, diagnosis, case.arch)


def _saving_us(gaps: Sequence[_Gap]) -> float:
    return sum(gap.saving_us for gap in gaps)


def _gaps(case: Case, arch: Arch) -> Iterator[_Gap]:
    """Against credited time: two kernels that share the GPU at 45% each leave nothing to gain."""
    unit_ns = summed_by_unit(case, credited_ns(case.view))
    credited = dict(zip(workload_of(case.view).units, unit_ns.tolist(), strict=True))
    for work in open_work(case):
        cost, limit = work.unit.cost, work.limit
        if cost is None or limit is None or cost.model == "generic" or (work.efficiency or 0) > 1:
            continue
        as_tf32 = precision.as_tf32(work)
        target = target_for(work, *(as_tf32 or (cost, limit)), arch)
        call_us = credited[work.unit] / work.unit.count / 1000
        if target.good_us < call_us and not is_tiny(work):
            kind = precision.KIND if as_tf32 else _BELOW_ROOFLINE
            yield _Gap(work, target, target.good_us / call_us, target.best_us / call_us, kind)


def _by_cause(gaps: list[_Gap]) -> list[tuple[Diagnosis, list[_Gap]]]:
    """Each cause with its gaps, the largest first; the diagnosis is that of the first."""
    gaps = sorted(gaps, key=lambda gap: -gap.saving_us)
    if gaps[0].kind == precision.KIND:
        return [(precision.fp32_math(gaps[0].work), gaps)]
    diagnosed = [pair for gap in gaps[:MAX_DIAGNOSED] for pair in _diagnosed(gap)]
    causes: dict[str, tuple[Diagnosis, list[_Gap]]] = {}
    for diagnosis, gap in sorted(diagnosed, key=lambda pair: -pair[1].saving_us):
        causes.setdefault(diagnosis.cause, (diagnosis, []))[1].append(gap)
    tail = gaps[MAX_DIAGNOSED:]
    return [*causes.values(), *([(general.long_tail(len(gaps)), tail)] if tail else [])]


def _diagnosed(gap: _Gap) -> Iterator[tuple[Diagnosis, _Gap]]:
    """Layout conversions are a gap of their own, as their fix removes them and speeds up nothing else."""
    work = gap.work
    if conversions := layouts.conversions(work):
        converting = work.launching(layouts.CONVERSION_KERNELS)
        helpers, rest = work.part(converting), work.part(~converting)
        if helpers.time_us > 0 and rest.time_us > 0:
            good_us, best_us = gap.good * work.time_us, gap.best * work.time_us
            good, best = (max(target_us - rest.time_us, 0) / helpers.time_us for target_us in (good_us, best_us))
            yield conversions, _Gap(helpers, gap.target, good, best)
            if good_us >= rest.time_us:
                return
            gap = _Gap(rest, gap.target, good_us / rest.time_us, best_us / rest.time_us)
    yield diagnose(gap.work) or general.no_evident_cause(gap.work), gap


def _finding(gaps: list[_Gap], diagnosis: Diagnosis, arch: Arch) -> Finding:
    works, lead = [gap.work for gap in gaps], gaps[0]
    factors = np.repeat([gap.good for gap in gaps], [len(work.events) for work in works])
    roofline = "the TF32 roofline" if lead.kind == precision.KIND else "the roofline"
    return card(
        lead.kind,
        works,
        replace(diagnosis, caveat=diagnosis.caveat or _caveat(lead, diagnosis, arch)),
        method=f"The saving takes each call to {lead.target.share:.0%} of {roofline}, which good kernels of this "
        f"family attain, and the high end to all of it; no call goes under {duration(launch_floor_us(arch))}.",
        saving=Saving(_saving_us(gaps), sum(gap.work.time_us * (1 - gap.best) for gap in gaps)),
        remedy=Remedy(np.concatenate([work.events for work in works]), factors),
        resolution=f"{_goal(lead)} {precision.further_gain(lead.work)}".rstrip(),
    )


def _goal(gap: _Gap) -> str:
    work = gap.work
    before_us = work.time_us / work.calls if work.is_part else work.call_us
    after_us = gap.good * before_us if work.is_part else gap.target.good_us
    what = f"these kernels of {work.name}" if work.is_part else work.name
    return (
        f"The goal is to take {what} from {duration(before_us)} to {duration(after_us)} a call. Record again after "
        "the change, and run `compare` with this trace as the reference."
    )


def _caveat(gap: _Gap, diagnosis: Diagnosis, arch: Arch) -> str | None:
    cost = gap.work.unit.cost
    if cost is None or gap.kind == precision.KIND:
        return None
    predicted_us = None if diagnosis.changes_shape or gap.work.is_part else predict(cost, arch)
    if predicted_us and _OUT_OF_REACH * gap.target.good_us < predicted_us:
        usual = "no less than it does now" if predicted_us >= gap.work.call_us else duration(predicted_us)
        return (
            f"The saving assumes {duration(gap.target.good_us)} a call. At this exact shape a typical library kernel "
            f"is predicted to take {usual}, so tuning alone will give less."
        )
    return cost.assumptions[0] if cost.assumptions else None
