"""Runs Python once per distinct row of some columns, instead of once per event."""

from collections.abc import Callable

import numpy as np

from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints


def map_distinct(function: Callable[..., int], *columns: Ints) -> Ints:
    """`function(*row)` for every row."""
    groups = Groups.by(*columns)
    results = map(function, *(values[groups.first].tolist() for values in columns))
    return np.fromiter(results, np.int64, len(groups))[groups.of_row]
