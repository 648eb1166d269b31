"""GPU events gathered into the calls of a sheet's rows, and the columns that those sheets share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tracelens_mcp.engine.analyses.recompute import recomputed
from tracelens_mcp.engine.outputs.chrome_trace.tracks import plain
from tracelens_mcp.engine.outputs.workbook.sheet import Row
from tracelens_mcp.engine.outputs.workbook.statistics import Statistics
from tracelens_mcp.engine.text import shorten
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Floats, Ints, Mask
from tracelens_mcp.engine.trace.tables import Interner
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View

INPUT_KEYS = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")
_KERNELS_LISTED = 12  # more might not fit a cell
_KERNEL_NAME_WIDTH = 2_000
_SHORT_NAME_WIDTH = 64
_KERNEL_FIGURES = {"total": "sum", "mean": "mean", "median": "median", "std_dev": "std", "min": "min", "max": "max"}


class Calls:
    """`keys` and `call` have a value for each event of the view. Recomputed work gets rows of its own."""

    def __init__(self, view: View, events: Ints, keys: Sequence[Ints | Mask], call: Ints) -> None:
        self.view, self.events = view, events
        self.rows = Groups.by(*(key[events] for key in (*keys, recomputed(view))))
        calls = Groups.by(self.rows.of_row, call[events])
        self.call_event: Ints = events[calls.first]
        """One event of each call."""
        self.row_of_call = Groups.by(self.rows.of_row[calls.first])
        self.call_us: Floats = calls.sum(view.durations[events]) / 1000
        self.times = Statistics(self.row_of_call, self.call_us)
        self._splits_recompute = bool(recomputed(view).any())

    def __iter__(self) -> "enumerate[int]":
        """Each row's number and first event."""
        return enumerate(self.events[self.rows.first].tolist())

    def recompute_column(self, event: int) -> Row:
        return {"is_recompute": bool(recomputed(self.view)[event])} if self._splits_recompute else {}

    def thread_column(self, event: int) -> Row:
        trace, launch = self.view.trace, int(self.view.gpu.launch[event])
        return {"thread_name": trace.metadata.threads[trace.host.thread[launch]].name if launch >= 0 else None}

    def kernel_columns(self) -> list[Row]:
        """For each row, its kernels with their statistics, longest first."""
        view, gpu = self.view, self.view.gpu.take(self.events)
        kernels = Groups.by(self.rows.of_row, gpu.name, gpu.stream)
        times = Statistics(kernels, view.durations[self.events] / 1000)
        found: list[list[Row]] = [[] for _ in range(len(self.rows))]
        order = np.argsort(-kernels.sum(view.durations[self.events]), kind="stable")
        columns = (column[kernels.first[order]].tolist() for column in (self.rows.of_row, gpu.name, gpu.stream))
        for kernel, row, title, stream in zip(order.tolist(), *columns, strict=True):
            if len(own := found[row]) < _KERNELS_LISTED:
                own.append(
                    {
                        "name": shorten(view.trace.names[title], _KERNEL_NAME_WIDTH),
                        "stream": stream_label(view.trace, stream),
                        "count": times.count[kernel],
                        **{f"{name}_duration_us": times.figure(kernel, of) for name, of in _KERNEL_FIGURES.items()},
                    }
                )
        return [{"kernel_details_summary": own, "trunc_kernel_details": list(map(_briefly, own))} for own in found]


def inputs_of(args: Mapping[str, Any]) -> Row:
    """As tuples, which is how TraceLens's sheets spell them."""
    return {key: _tuples(args.get(key)) for key in INPUT_KEYS}


def input_numbers(trace: Trace, blobs: Ints) -> Ints:
    """Equal where the inputs are, whatever else the blobs hold."""
    distinct, which = np.unique(blobs, return_inverse=True)
    numbers = Interner[str]()
    inputs = (repr(list(map(trace.blob(blob).get, INPUT_KEYS))) for blob in distinct.tolist())
    return np.array([numbers[each] for each in inputs], np.int64)[which]


def stream_label(trace: Trace, stream: int) -> int | str | None:
    return plain(trace.metadata.streams[stream]) if stream >= 0 else None


def _briefly(kernel: Row) -> Row:
    name, mean_us = shorten(kernel["name"], _SHORT_NAME_WIDTH), round(kernel["mean_duration_us"], 2)
    return {"name": name, "stream": kernel["stream"], "mean_duration_us": mean_us}


def _tuples(value: object) -> object:
    if not isinstance(value, list):
        return value
    return tuple([_tuples(item) if isinstance(item, list) else item for item in value])
