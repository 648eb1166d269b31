"""The data table of a compute finding, with the columns that the report's consumers read."""

from collections.abc import Sequence

from tracelens_mcp.engine.findings.compute.work import Work
from tracelens_mcp.engine.findings.finding import DataTable
from tracelens_mcp.engine.text import KERNEL_WIDTH, shorten

HEADINGS = (
    *("Operation", "Args", "Kernel Path", "Kernel Name", "Time (ms)"),
    *("%E2E", "Count", "FLOPS/Byte", "Efficiency", "Bound"),
)
MAX_ROWS = 10
_MAX_KERNELS = 4
_MAX_SHAPES = 6


def data_table(works: Sequence[Work]) -> DataTable:
    """A row for each of the first MAX_ROWS. For work of your own, make a `Work(case, unit, time_us)`."""
    return DataTable(HEADINGS, [_row(work) for work in works[:MAX_ROWS]])


def _row(work: Work) -> tuple[object, ...]:
    cost, limit, efficiency = work.unit.cost, work.limit, work.efficiency
    return (
        shorten(work.unit.name, KERNEL_WIDTH),
        tuple(work.shapes[:_MAX_SHAPES]) or None,
        work.source,
        _kernel_names(work.kernels),
        round(work.time_us / 1000, 3),
        round(work.case.share_pct(work.time_us), 2),
        work.calls,
        round(cost.flops / cost.bytes, 2) if cost and cost.flops is not None and cost.bytes else None,
        f"{100 * efficiency:.2f}% of {limit.ceiling}" if limit and efficiency is not None else None,
        f"{limit.bound}-bound" if limit else None,
    )


def _kernel_names(kernels: Sequence[str]) -> str | tuple[str, ...]:
    names = [shorten(kernel, KERNEL_WIDTH) for kernel in kernels[:_MAX_KERNELS]]
    return names[0] if len(names) == 1 else tuple(f"Kernel {n}: {name}" for n, name in enumerate(names, start=1))
