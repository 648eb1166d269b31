"""GPU time by kernel, and the kernels too short to be worth a launch."""

from collections.abc import Iterator

import numpy as np

from tracelens_mcp.engine.analyses.groupings import by_category
from tracelens_mcp.engine.analyses.launches.kernels import SHORT_KERNEL_NS, short_kernels
from tracelens_mcp.engine.analyses.owners import by_kernel, by_op, owner_rows
from tracelens_mcp.engine.costs.categories import display_name
from tracelens_mcp.engine.outputs.workbook.calls import input_numbers, inputs_of, stream_label
from tracelens_mcp.engine.outputs.workbook.sheet import Row, Sheet, Subject, percentage
from tracelens_mcp.engine.outputs.workbook.statistics import Statistics
from tracelens_mcp.engine.text import duration
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints, lookup
from tracelens_mcp.engine.trace.view import View

_BINS = 100


def kernel_sheets(subject: Subject) -> Iterator[Sheet]:
    view, short, limit = subject.view, short_kernels(subject.view), duration(SHORT_KERNEL_NS / 1000)
    yield Sheet("kernel_summary", "GPU time by op, kernel and stream, with copies and memsets.", _kernels(view))
    none = f"no kernel is under {limit}"
    yield Sheet("short_kernel_histogram", f"Kernels under {limit} by duration, in µs.", _histogram(view, short), none)
    yield Sheet("short_kernels_summary", f"Kernels under {limit} by op and arguments.", _short(view, short), none)


def _kernels(view: View) -> list[Row]:
    ops, categories, total_ns = by_op(view), by_category(view), int(view.durations.sum())
    groups = Groups.by(categories.of_event, ops.of_event, view.gpu.name, view.gpu.stream)
    times = Statistics(groups, view.durations / 1000)
    return [
        {
            "Parent op category": display_name(categories.label(event)),
            "Parent cpu_op": _parent(view, event),
            "Kernel name": by_kernel(view).label(event),
            "Kernel stream": stream_label(view.trace, int(view.gpu.stream[event])),
            **times.columns(group, "Kernel duration (µs)", ["sum"]),
            "Kernel duration (µs)_count": times.count[group],
            **times.columns(group, "Kernel duration (µs)", ["mean", "min", "max"]),
            "Percent of kernels time (%)": percentage(time_ns, total_ns),
            "Percent of total time (%)": percentage(time_ns, view.span.total),
            "ex_UID": view.event_id(event),
        }
        for group, event, time_ns in _longest_first(view, np.arange(len(view)), groups)
    ]


def _histogram(view: View, events: Ints) -> list[Row]:
    width = SHORT_KERNEL_NS // _BINS
    counts = np.bincount(view.durations[events] // width).tolist()
    return [
        {"bin_start": index * width / 1000, "bin_end": (index + 1) * width / 1000, "count": count}
        for index, count in enumerate(counts)
    ]


def _short(view: View, events: Ints) -> list[Row]:
    blobs = lookup(view.trace.host.args, owner_rows(view))
    groups = Groups.by(by_op(view).of_event[events], input_numbers(view.trace, blobs[events]), view.gpu.name[events])
    counts = groups.sizes().tolist()
    return [
        {
            "Parent cpu_op": _parent(view, event),
            "Input dims": (inputs := inputs_of(view.trace.blob(int(blobs[event]))))["Input Dims"],
            "Input strides": inputs["Input Strides"],
            "Concrete Inputs": inputs["Concrete Inputs"],
            "Kernel name": by_kernel(view).label(event),
            "Short Kernel duration (µs) sum": time_ns / 1000,
            "Short Kernel count": counts[group],
            "Short Kernel duration (µs) mean": round(time_ns / counts[group]) / 1000,
            "Short Kernel duration (µs) percent of total time": percentage(time_ns, view.span.total),
            "ex_UID": view.event_id(event),
        }
        for group, event, time_ns in _longest_first(view, events, groups)
    ]


def _parent(view: View, event: int) -> str | None:
    return by_op(view).label(event) if owner_rows(view)[event] >= 0 else None


def _longest_first(view: View, events: Ints, groups: Groups) -> Iterator[tuple[int, int, int]]:
    """Each group with its first event and its time."""
    times = groups.sum(view.durations[events])
    order = np.argsort(-times, kind="stable")
    return zip(order.tolist(), events[groups.first[order]].tolist(), times[order].tolist(), strict=True)
