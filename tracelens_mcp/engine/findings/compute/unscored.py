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
from tracelens_mcp.engine.text import duration, percent

_DIAGNOSED = 20  # works of one finding in which a cause is looked for
_TELLING_SHARE = 0.25  # of a finding's time, for a cause to head it
_STREAMS_WELL = 0.7
_AT_THE_CEILING = 1.1  # a measured ceiling is one shape on one GPU, which good kernels pass by this much
_MEASURE_THE_CHANGE = "Record again after the change, and run `compare` with this trace as the reference."
_MEASURE_THE_KERNEL = "Counters show how near the kernel is to the GPU's limits, and need no cost model."


def unscored_findings(case: Case) -> Iterator[Finding]:
    groups: dict[tuple[Callable[[list[Work]], Finding], str], list[Work]] = {}
    fastest = []
    for work in open_work(case):
        if work.is_within_peak and 1 < (work.efficiency or 0) <= _AT_THE_CEILING:
            fastest.append(work)
        elif build := _builder(work):
            groups.setdefault((build, work.unit.category), []).append(work)
    if case.is_worth_listing(sum(work.time_us for work in fastest)):
        case.remarks.append(_at_the_ceiling(case, fastest))
    for (build, _), works in groups.items():
        if case.is_worth_listing(sum(work.time_us for work in works)):
            yield build(works)


def _at_the_ceiling(case: Case, works: list[Work]) -> str:
    """Good news, so it is a remark and no finding."""
    time_us, best = sum(work.time_us for work in works), max(work.efficiency or 0 for work in works)
    return (
        f"{duration(time_us)} ({percent(case.share_pct(time_us))}), led by {works[0].name}, runs at up to "
        f"{percent(100 * best)} of a measured ceiling and within the published peak: there is nothing to tune."
    )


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
    resolution = "In a new trace, `launches` with view=short_kernels should count fewer of them."
    return card("tiny_launches", works, general.tiny_launches(works), method=method, resolution=resolution)


def _full_precision(works: list[Work]) -> Finding:
    method = "They are near their FP32 roofline. What another type would save depends on the casts that it adds."
    resolution = "In a new trace, `roofline` should hold these ops to a higher ceiling, and show less time."
    return card(precision.KIND, works, precision.fp32_math(works[0]), method=method, resolution=resolution)


def _above_roofline(works: list[Work]) -> Finding:
    method = "They ran faster than their roofline, so no saving can be read from it."
    resolution = "`inspect` on a row of `roofline` gives the FLOPs, the bytes and what was assumed, to check by hand."
    return card("above_roofline", works, general.above_roofline(works[0]), method=method, resolution=resolution)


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
            diagnosis = replace(diagnosis, caveat=method + extent)
            return card("unmodelled", ordered, diagnosis, method=method, resolution=_MEASURE_THE_CHANGE)
    reason = _why_no_roofline(works[0])
    diagnosis, method = general.no_roofline(works[0], reason), f"No saving is estimated: {reason}"
    return card("unmodelled", works, diagnosis, method=method, resolution=_MEASURE_THE_KERNEL)


def _why_no_roofline(work: Work) -> str:
    cost, arch = work.unit.cost, work.case.arch
    if work.is_bare_replay:
        return "these kernels were replayed from a graph. Profile the graph's capture, and pass it as `capture`."
    if work.unit.call is None:
        return (
            "these kernels have no op, so no shapes. For a PyTorch program, record with torch.profiler, CPU "
            "activity and record_shapes=True."
        )
    if cost is None:
        return why_unmodelled(work.unit)
    if arch is None:
        return "the GPU's model is not known. Pass `arch`."
    if work.limit is None:
        return f"{arch.name} has no known {cost.math} rate. Pass an arch file that gives one as `arch`."
    return "only the bytes of this op's arguments are known. docs/cost-models.md shows how to add a model."
