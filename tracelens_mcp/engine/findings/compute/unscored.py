"""Large shares of time that no saving can be put on: each says why, and what would help."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tracelens_mcp.engine.analyses.roofline import why_unmodelled
from tracelens_mcp.engine.findings.compute.card import card
from tracelens_mcp.engine.findings.compute.causes import diagnose, general, layouts, precision
from tracelens_mcp.engine.findings.compute.diagnosis import Diagnosis
from tracelens_mcp.engine.findings.compute.open_work import OpenWork
from tracelens_mcp.engine.findings.compute.targets import is_tiny
from tracelens_mcp.engine.findings.compute.work import Work
from tracelens_mcp.engine.findings.finding import Case, Finding
from tracelens_mcp.engine.text import duration, percent
from tracelens_mcp.engine.trace.columns import NONE, Ints

_DIAGNOSED = 20  # works of one finding in which a cause is looked for
_TELLING_SHARE = 0.25  # of a finding's time, for a cause to head it
_STREAMS_WELL = 0.7
_AT_THE_CEILING = 1.1  # a measured ceiling is one shape on one GPU, which good kernels pass by this much
_MEASURE_THE_CHANGE = "Record again after the change, and run `compare` with this trace as the reference."
_MEASURE_THE_KERNEL = "Counters show how near the kernel is to the GPU's limits, and need no cost model."


def unscored_findings(case: Case) -> Iterator[Finding]:
    open_work = OpenWork(case)
    efficiency = open_work.efficiency
    is_fastest = open_work.is_within_peak & (efficiency > 1) & (efficiency <= _AT_THE_CEILING)
    if case.is_worth_listing(open_work.total_us(fastest := np.flatnonzero(is_fastest))):
        case.remarks.append(_at_the_ceiling(open_work, fastest))
    builder = _builders(open_work)
    for rows in open_work.by_category(np.flatnonzero(~is_fastest & (builder != NONE)), builder):
        if case.is_worth_listing(open_work.total_us(rows)):
            yield _BUILDERS[builder.item(rows[0])](open_work, rows)


def _at_the_ceiling(open_work: OpenWork, rows: Ints) -> str:
    """Good news, so it is a remark and no finding."""
    time_us, best, lead = open_work.total_us(rows), open_work.efficiency[rows].max(), open_work.work(rows.item(0))
    return (
        f"{duration(time_us)} ({percent(open_work.case.share_pct(time_us))}), led by {lead.name}, runs at up to "
        f"{percent(100 * best)} of a measured ceiling and within the published peak: there is nothing to tune."
    )


def _builders(open_work: OpenWork) -> Ints:
    """For each row, an index into `_BUILDERS`, or NONE. The first test that holds decides."""
    efficiency = open_work.efficiency
    tests = (
        (efficiency > 1, _above_roofline),
        (open_work.is_bare_kernel(layouts.CONVERSION_KERNELS), _unmodelled),
        (is_tiny(open_work), _tiny_launches),
        (np.isnan(efficiency) | (open_work.is_generic & (efficiency < _STREAMS_WELL)), _unmodelled),
        (np.isin(np.arange(len(open_work)), precision.held_by_fp32(open_work)), _full_precision),
    )
    return np.select([holds for holds, _ in tests], [_BUILDERS.index(build) for _, build in tests], NONE)


def _tiny_launches(open_work: OpenWork, rows: Ints) -> Finding:
    works = open_work.works(rows)
    method = "These kernels are too short for a faster kernel to help, so no saving is claimed for them."
    resolution = "In a new trace, `launches` with view=short_kernels should count fewer of them."
    return card("tiny_launches", works, general.tiny_launches(works), method=method, resolution=resolution)


def _full_precision(open_work: OpenWork, rows: Ints) -> Finding:
    works = open_work.works(rows)
    method = "They are near their FP32 roofline. What another type would save depends on the casts that it adds."
    resolution = "In a new trace, `roofline` should hold these ops to a higher ceiling, and show less time."
    return card(precision.KIND, works, precision.fp32_math(works.lead), method=method, resolution=resolution)


def _above_roofline(open_work: OpenWork, rows: Ints) -> Finding:
    works = open_work.works(rows)
    method = "They ran faster than their roofline, so no saving can be read from it."
    resolution = "`inspect` on a row of `roofline` gives the FLOPs, the bytes and what was assumed, to check by hand."
    return card("above_roofline", works, general.above_roofline(works.lead), method=method, resolution=resolution)


def _unmodelled(open_work: OpenWork, rows: Ints) -> Finding:
    """Kernel names and grids often show a cause, though they cannot say what its fix is worth."""
    causes: dict[str, tuple[Diagnosis, list[int]]] = {}
    for row in rows[:_DIAGNOSED].tolist():
        work = open_work.work(row)
        if diagnosis := layouts.conversions(work) or precision.fp32_kernel(work) or diagnose(work):
            causes.setdefault(diagnosis.cause, (diagnosis, []))[1].append(row)
    found = [(diagnosis, np.array(alike)) for diagnosis, alike in causes.values()]
    for diagnosis, alike in sorted(found, key=lambda pair: -open_work.total_us(pair[1])):
        if (share := open_work.total_us(alike) / open_work.total_us(rows)) >= _TELLING_SHARE:
            works = open_work.works(np.append(alike, rows[~np.isin(rows, alike)]))
            method = f"No saving is estimated: {_why_no_roofline(works.lead)}"
            extent = f" Work with this cause is {percent(100 * share)} of the finding's time." if share < 0.99 else ""
            diagnosis = replace(diagnosis, caveat=method + extent)
            return card("unmodelled", works, diagnosis, method=method, resolution=_MEASURE_THE_CHANGE)
    works = open_work.works(rows)
    reason = _why_no_roofline(works.lead)
    diagnosis, method = general.no_roofline(works.lead, reason), f"No saving is estimated: {reason}"
    return card("unmodelled", works, diagnosis, method=method, resolution=_MEASURE_THE_KERNEL)


_BUILDERS = (_above_roofline, _unmodelled, _tiny_launches, _full_precision)


def _why_no_roofline(work: Work) -> str:
    cost, arch = work.unit.cost, work.case.arch
    if work.is_bare_replay:
        view = work.case.view
        how = view.trace.how_to_see_into_graph(int(view.rows[work.typical_event]))
        return f"these kernels were replayed from a graph. To see their ops, {how}."
    if work.unit.call is None:
        return (
            "these kernels have no op, so no shapes. For a PyTorch program, record with torch.profiler, CPU "
            "activity and record_shapes=True."
        )
    if cost is None:
        return why_unmodelled(work.unit)
    if cost.unrated:
        return cost.unrated
    if arch is None:
        return "the GPU's model is not known. Pass `arch`."
    if work.limit is None:
        return f"{arch.name} has no known {cost.math} rate. Pass an arch file that gives one as `arch`."
    return "only the bytes of this op's arguments are known. Add a cost model, as docs/cost-models.md shows."
