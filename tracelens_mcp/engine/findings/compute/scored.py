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
from tracelens_mcp.engine.findings.compute.work import Work, open_work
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
    by_category: dict[str, list[_Gap]] = {}
    for gap in _gaps(case, case.arch):
        by_category.setdefault(gap.work.unit.category, []).append(gap)
    for gaps in by_category.values():
        if _matters(case, gaps):
            for diagnosis, alike in _by_cause(gaps):
                if _matters(case, alike):
                    yield _finding(alike, diagnosis, case.arch)


def _matters(case: Case, gaps: Sequence[_Gap]) -> bool:
    return case.is_worth_scoring(sum(gap.saving_us for gap in gaps))


def _gaps(case: Case, arch: Arch) -> Iterator[_Gap]:
    """Against credited time: two kernels that share the GPU at 45% each leave nothing to gain."""
    workload = workload_of(case.view)
    computing = workload.unit_of_event >= 0
    unit_ns = np.bincount(workload.unit_of_event[computing], credited_ns(case.view)[computing], len(workload.units))
    credited = dict(zip(workload.units, unit_ns.tolist(), strict=True))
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
    diagnosed = [pair for gap in gaps[:MAX_DIAGNOSED] for pair in _diagnosed(gap)]
    causes: dict[tuple[str, str], tuple[Diagnosis, list[_Gap]]] = {}
    for diagnosis, gap in sorted(diagnosed, key=lambda pair: -pair[1].saving_us):
        causes.setdefault((gap.kind, diagnosis.cause), (diagnosis, []))[1].append(gap)
    for gap in gaps[MAX_DIAGNOSED:]:
        # A change of ceiling needs no diagnosis, so it has no tail.
        tail = precision.fp32_math(gap.work) if gap.kind == precision.KIND else general.long_tail(len(gaps))
        causes.setdefault((gap.kind, tail.cause), (tail, []))[1].append(gap)
    return list(causes.values())


def _diagnosed(gap: _Gap) -> Iterator[tuple[Diagnosis, _Gap]]:
    """Layout conversions are a gap of their own, as their fix removes them and speeds up nothing else."""
    work = gap.work
    if gap.kind == precision.KIND:
        yield precision.fp32_math(work), gap
        return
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
        replace(diagnosis, caveat=diagnosis.caveat or _caveat(lead, arch)),
        method=f"The saving takes each call to {lead.target.share:.0%} of {roofline}, which good kernels of this "
        f"family attain, and the high end to all of it; no call goes under {duration(launch_floor_us(arch))}.",
        saving=Saving(sum(gap.saving_us for gap in gaps), sum(gap.work.time_us * (1 - gap.best) for gap in gaps)),
        remedy=Remedy(np.concatenate([work.events for work in works]), factors),
        more_advice=precision.further_gain(lead.work),
    )


def _caveat(gap: _Gap, arch: Arch) -> str | None:
    cost = gap.work.unit.cost
    if cost is None or gap.kind == precision.KIND or gap.work.is_part:
        return None
    predicted_us = predict(cost, arch)
    if predicted_us and _OUT_OF_REACH * gap.target.good_us < predicted_us:
        return (
            f"The saving assumes {duration(gap.target.good_us)} a call. Library kernels are predicted to take "
            f"{duration(predicted_us)} at this exact shape, so tuning alone will give less."
        )
    return cost.assumptions[0] if cost.assumptions else None
