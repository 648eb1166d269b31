"""Each unit of work against the GPU's ceilings."""

from dataclasses import dataclass

from tracelens_mcp.engine.analyses.filters import category_matches, name_matches, no_match_notice
from tracelens_mcp.engine.analyses.gpu_model import arch_for
from tracelens_mcp.engine.analyses.owners import example_id
from tracelens_mcp.engine.analyses.workload import Unit, workload_of
from tracelens_mcp.engine.costs.model import Cost
from tracelens_mcp.engine.costs.operands import describe_operands
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.results.base import ALL_ROWS, Page
from tracelens_mcp.engine.results.roofline import Bound, Roofline, RooflineRow
from tracelens_mcp.engine.text import NAME_WIDTH, shorten
from tracelens_mcp.engine.trace.view import View


@dataclass(frozen=True)
class Limit:
    """The least time that one call can take."""

    time_ns: float
    bound: Bound
    ceiling: str
    """Such as "708 TFLOPS" or "5.3 TB/s"."""
    peak_time_ns: float | None


def limit_of(cost: Cost | None, arch: Arch | None) -> Limit | None:
    """None without a cost, a GPU model, or a ceiling for the op's math."""
    if cost is None or arch is None:
        return None
    ceiling = arch.ceiling(cost.math) if cost.flops and cost.math else None
    if cost.flops and ceiling is None:
        return None
    memory_ns = cost.bytes / arch.bandwidth_gb_per_s
    if cost.flops and ceiling and (compute_ns := cost.flops / ceiling.tflops / 1000) >= memory_ns:
        peak_ns = cost.flops / ceiling.peak_tflops / 1000 if ceiling.peak_tflops else None
        return Limit(compute_ns, "compute", f"{ceiling.tflops:g} TFLOPS", peak_ns)
    peak_ns = cost.bytes / arch.peak_bandwidth_gb_per_s if arch.peak_bandwidth_gb_per_s else None
    return Limit(memory_ns, "memory", f"{arch.bandwidth_gb_per_s / 1000:g} TB/s", peak_ns)


def coverage_pct(view: View) -> float | None:
    units = workload_of(view).units
    total = sum(unit.time_ns for unit in units)
    return 100 * sum(unit.time_ns for unit in units if unit.cost) / total if total else None


def roofline(
    view: View, arch: Arch | None = None, page: Page = ALL_ROWS, *, category: str | None = None, name: str | None = None
) -> Roofline:
    arch, notices = arch_for(view, arch)
    units = everything = workload_of(view).units
    if category and not (units := [unit for unit in units if category_matches(category, unit.category)]):
        notices.append(no_match_notice("category", category, (unit.category for unit in everything)))
    if name and units:
        names = name_matches(name, (unit.name for unit in units))
        if not (units := [unit for unit in units if unit.name in names]):
            notices.append(no_match_notice("name", name, (unit.name for unit in everything)))
    flops = [unit.cost.flops * unit.count for unit in units if unit.cost and unit.cost.flops is not None]
    return Roofline(
        arch=arch.name if arch else None,
        coverage_pct=coverage_pct(view),
        total_flops=sum(flops) if flops else None,
        rows=[roofline_row(view, unit, arch) for unit in page.of(units)],
        **page.fields(len(units)),
        scope=view.covered(),
        warnings=[*view.notices, *notices],
        next="findings says why the slow rows are slow and what a fix is worth.",
    )


def roofline_row(view: View, unit: Unit, arch: Arch | None) -> RooflineRow:
    cost, limit, call_ns = unit.cost, limit_of(unit.cost, arch), unit.time_ns / unit.count
    flops = cost.flops if cost else None
    return RooflineRow(
        name=shorten(unit.name, NAME_WIDTH),
        category=unit.category,
        shapes=shorten(", ".join(describe_operands(unit.call.args)), NAME_WIDTH) or None if unit.call else None,
        count=unit.count,
        time_us=unit.time_ns / 1000,
        flops=flops,
        bytes=cost.bytes if cost else None,
        intensity=flops / cost.bytes if cost and cost.bytes and flops is not None else None,
        bound=limit.bound if limit else None,
        tflops=flops / call_ns / 1000 if flops is not None and call_ns else None,
        tb_per_s=cost.bytes / call_ns / 1000 if cost and call_ns else None,
        efficiency_pct=100 * limit.time_ns / call_ns if limit and call_ns else None,
        ceiling=limit.ceiling if limit else None,
        pct_of_peak=100 * limit.peak_time_ns / call_ns if limit and limit.peak_time_ns and call_ns else None,
        model=cost.model if cost else None,
        example_id=example_id(view, int(unit.events[0])),
    )
