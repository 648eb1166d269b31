"""Large shares of time that no saving can be put on: each says why, and what would help."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tracelens_mcp.engine.analyses.roofline import why_unmodelled
from tracelens_mcp.engine.findings.compute.card import card
from tracelens_mcp.engine.findings.compute.causes import diagnose, general, layouts, precision
from tracelens_mcp.engine.findings.compute.diagnosis import Diagnosis
from tracelens_mcp.engine.findings.compute.targets import is_tiny
from tracelens_mcp.engine.findings.compute.work import Work, open_work
from tracelens_mcp.engine.findings.finding import Case, Finding
from tracelens_mcp.engine.text import percent

_DIAGNOSED = 20  # works of one finding in which a cause is looked for
_TELLING_SHARE = 0.25  # of a finding's time, for a cause to head it
_STREAMS_WELL = 0.7


def unscored_findings(case: Case) -> Iterator[Finding]:
    groups: dict[tuple[Callable[[list[Work]], Finding], str], list[Work]] = {}
    for work in open_work(case):
        if build := _builder(work):
            groups.setdefault((build, work.unit.category), []).append(work)
    for (build, _), works in groups.items():
        if case.is_worth_listing(sum(work.time_us for work in works)):
            yield build(works)


def _builder(work: Work) -> Callable[[list[Work]], Finding] | None:
    efficiency = work.efficiency
    if efficiency is not None and efficiency > 1:
        return _above_roofline
    if work.unit.call is None and work.runs(layouts.CONVERSION_KERNELS):
        return _unmodelled
    if is_tiny(work):
        return _tiny_launches
    if efficiency is None or (work.model == "generic" and efficiency < _STREAMS_WELL):
        return _unmodelled
    return _full_precision if precision.is_held_by_fp32(work) else None


def _tiny_launches(works: list[Work]) -> Finding:
    method = "These kernels are too short for a faster kernel to help, so no saving is claimed for them."
    return card("tiny_launches", works, general.tiny_launches(works), method=method)


def _full_precision(works: list[Work]) -> Finding:
    method = "They are near their FP32 roofline. What another type would save depends on the casts that it adds."
    return card(precision.KIND, works, precision.fp32_math(works[0]), method=method)


def _above_roofline(works: list[Work]) -> Finding:
    method = "They ran faster than their roofline, so no saving can be read from it."
    return card("above_roofline", works, general.above_roofline(works[0]), method=method)


def _unmodelled(works: list[Work]) -> Finding:
    """Kernel names and grids often show a cause, though they cannot say what its fix is worth."""
    causes: dict[str, tuple[Diagnosis, list[Work]]] = {}
    for work in works[:_DIAGNOSED]:
        if diagnosis := layouts.conversions(work) or precision.fp32_kernel(work) or diagnose(work):
            causes.setdefault(diagnosis.cause, (diagnosis, []))[1].append(work)
    total_us = sum(work.time_us for work in works)
    for diagnosis, alike in sorted(causes.values(), key=lambda pair: -sum(work.time_us for work in pair[1])):
        if (share := sum(work.time_us for work in alike) / total_us) >= _TELLING_SHARE:
            method = f"No saving is estimated: {_why_no_roofline(alike[0])}"
            extent = f" Work with this cause is {percent(100 * share)} of the finding's time." if share < 0.99 else ""
            ordered = alike + [work for work in works if work not in alike]
            return card("unmodelled", ordered, replace(diagnosis, caveat=method + extent), method=method)
    reason = _why_no_roofline(works[0])
    return card("unmodelled", works, general.no_roofline(works[0], reason), method=f"No saving is estimated: {reason}")


def _why_no_roofline(work: Work) -> str:
    cost, arch = work.unit.cost, work.case.arch
    if work.is_bare_replay:
        return "these kernels were replayed from a graph. Profile the graph's capture, and pass it as `capture`."
    if work.unit.call is None:
        return (
            "these kernels have no op, so no shapes. Record with torch.profiler, CPU activity and record_shapes=True."
        )
    if cost is None:
        return why_unmodelled(work.unit)
    if arch is None:
        return "the GPU's model is not known. Pass `arch`."
    if work.limit is None:
        return f"{arch.name} has no known {cost.math} rate. Pass an arch file that gives one as `arch`."
    return "only the bytes of this op's arguments are known. docs/cost-models.md shows how to add a model."
