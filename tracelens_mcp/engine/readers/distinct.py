"""Runs Python once per distinct row of some columns, instead of once per event."""

from collections.abc import Callable

import numpy as np

from tracelens_mcp.engine.trace.columns import NONE, Ints


def map_distinct(function: Callable[..., int], *columns: Ints) -> Ints:
    """`function(*row)` for every row."""
    count = len(columns[0])
    if not count:
        return np.empty(0, np.int64)
    codes: Ints = np.zeros(count, np.int64)
    size = 1
    for values in columns:
        low, high = int(values.min()), int(values.max())
        if low == high:
            continue
        narrow = high - low < count
        more, width = (values - low, high - low + 1) if narrow else _numbered(values)
        codes, size = codes * width + more, size * width
        if size > 4 * count:
            codes, size = _numbered(codes)
    example = np.full(size, NONE)
    example[codes] = np.arange(count)
    used = np.flatnonzero(example != NONE)
    results = np.empty(size, np.int64)
    results[used] = list(map(function, *(values[example[used]].tolist() for values in columns)))
    return results[codes]


def _numbered(values: Ints) -> tuple[Ints, int]:
    distinct, codes = np.unique(values, return_inverse=True)
    return codes, len(distinct)
