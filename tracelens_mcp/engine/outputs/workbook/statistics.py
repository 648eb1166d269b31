"""The statistics that TraceLens gives for a set of times, for all sets at once."""

from collections.abc import Sequence
from math import isnan

import numpy as np

from tracelens_mcp.engine.outputs.workbook.sheet import Row
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Floats

SPREAD = ("mean", "median", "std", "min", "max")
_DIGITS = 9  # enough for nanoseconds, without the noise of binary fractions


class Statistics:
    """Of the finite values in each group. `std` is the sample's, so it needs two values."""

    def __init__(self, groups: Groups, values: Floats) -> None:
        finite = np.isfinite(values)
        group, values = groups.of_row[finite], values[finite]
        count = np.bincount(group, minlength=len(groups))
        total = np.bincount(group, values, len(groups))
        mean = total / np.maximum(count, 1)
        squares = np.bincount(group, (values - mean[group]) ** 2, len(groups))
        ordered, first = np.append(values[np.lexsort((values, group))], np.nan), np.cumsum(count) - count
        figures = {
            "sum": total,
            "mean": mean,
            "median": (ordered[first + (count - 1) // 2] + ordered[first + count // 2]) / 2,
            "std": np.where(count > 1, np.sqrt(squares / np.maximum(count - 1, 1)), np.nan),
            "min": ordered[first],
            "max": ordered[first + count - 1],
        }
        self.count: list[int] = count.tolist()
        known = {name: np.where(count > 0, each, np.nan).round(_DIGITS).tolist() for name, each in figures.items()}
        self._figures = {name: [None if isnan(value) else value for value in each] for name, each in known.items()}

    def figure(self, group: int, name: str) -> float | None:
        return self._figures[name][group]

    def columns(self, group: int, stem: str, names: Sequence[str] = (*SPREAD, "sum")) -> Row:
        return {f"{stem}_{name}": self._figures[name][group] for name in names}
