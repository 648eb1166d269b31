"""Joins and group-bys over integer columns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, AnyStr, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask

T = TypeVar("T")

# While keys span at most this many values per row, a table with a slot for each value replaces a sort.
# The factor is a judgement that balances the table's memory against the sort's time.
_DENSE_FACTOR = 4
_MAX_CODES = 2**62  # combined keys must fit in an int64


def first_match(keys: Ints, wanted: Ints) -> Ints:
    """Find the first position in `keys` that holds each wanted value, or NONE."""
    if not len(keys):
        return np.full(len(wanted), NONE, np.int64)
    order = np.argsort(keys, kind="stable")
    found = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    return np.where(keys[found] == wanted, found, NONE)


def occurrence(keys: Ints) -> Ints:
    """Count, for each position, the earlier ones that hold the same key."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    counts = np.empty(len(keys), np.int64)
    counts[order] = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    return counts


@dataclass(frozen=True, eq=False)
class Groups:
    """Rows grouped by equal keys. Groups are numbered in key order."""

    of_row: Ints
    first: Ints
    """Each group's first row."""

    @classmethod
    def by(cls, *keys: NDArray[Any]) -> Self:
        """Group the rows that are equal in every key."""
        combined: Ints = np.zeros(len(keys[0]), np.int64)
        if not len(combined):
            return cls(combined, combined)
        capacity = 1
        for key in keys:
            if (key == key[0]).all():  # as many keys are, and it splits no group
                continue
            codes, width = _compact(key)
            if capacity * width >= _MAX_CODES:
                combined, capacity = _compact(combined)
            combined *= width
            combined += codes
            capacity *= width
        if capacity == 1:
            return cls(combined, np.zeros(1, np.int64))
        if capacity > _DENSE_FACTOR * len(combined):
            combined, capacity = _compact(combined)
        first = np.full(capacity, len(combined))
        np.minimum.at(first, combined, np.arange(len(combined)))
        present = first < len(combined)
        if present.all():
            return cls(combined, first)
        return cls((np.cumsum(present) - 1)[combined], first[present])

    def __len__(self) -> int:
        return len(self.first)

    def sizes(self) -> Ints:
        """Count each group's rows."""
        return np.bincount(self.of_row, minlength=len(self))

    def sum(self, values: NDArray[Any]) -> NDArray[Any]:
        """Add up the values of each group. Integers stay exact, where `np.bincount` would turn them into floats."""
        totals = np.zeros(len(self), np.result_type(values.dtype, np.int64))
        np.add.at(totals, self.of_row, values.astype(totals.dtype, copy=False))
        return totals

    def count_distinct(self, values: Ints) -> Ints:
        """Count the distinct values in each group."""
        return np.bincount(self.of_row[Groups.by(self.of_row, values).first], minlength=len(self))

    def heaviest(self, values: Ints, weights: NDArray[Any]) -> Ints:
        """Find in each group the first row of the value with the largest summed weight, the earliest on a tie."""
        pairs = Groups.by(self.of_row, values)
        group = self.of_row[pairs.first]
        order = np.lexsort((pairs.first, -pairs.sum(weights), group))
        return pairs.first[order[np.searchsorted(group[order], np.arange(len(self)))]]

    def reordered(self, order: Ints) -> Self:
        """Number the same groups in this order."""
        return type(self)(np.argsort(order)[self.of_row], self.first[order])

    def members(self) -> list[Ints]:
        """List each group's rows, in order."""
        order: Ints = _stable_order(self.of_row, len(self))
        return list(np.split(order, np.cumsum(self.sizes())))[:-1]


@dataclass(frozen=True, eq=False)
class Ragged:
    """Lists of integers, laid end to end."""

    values: Ints
    bounds: Ints
    """Where each list starts, and where the last ends."""

    @classmethod
    def of(cls, values: Ints, list_of_value: Ints, lists: int) -> Self:
        """Sort values into their lists. The values of one list keep their order."""
        bounds = np.append(0, np.cumsum(np.bincount(list_of_value, minlength=lists)))
        return cls(values[_stable_order(list_of_value, lists)], bounds)

    def __getitem__(self, index: int) -> Ints:
        return self.values[self.bounds.item(index) : self.bounds.item(index + 1)]

    def sizes(self) -> Ints:
        """Count each list's values."""
        return np.diff(self.bounds)

    def firsts(self) -> Ints:
        """Give each list's first value. No list may be empty."""
        return self.values[self.bounds[:-1]]

    def maxima(self, of_value: NDArray[Any], empty: int) -> NDArray[Any]:
        """Give each list's largest entry in an array that its values index, or `empty` for a list with none."""
        largest, filled = np.full(len(self.bounds) - 1, empty, of_value.dtype), self.sizes() > 0
        largest[filled] = np.maximum.reduceat(of_value[self.values], self.bounds[:-1][filled])
        return largest

    def joined(self, chosen: Ints) -> Ints:
        """Concatenate the chosen lists."""
        return self.values[consecutive(self.bounds[:-1][chosen], self.bounds[1:][chosen])]


def _stable_order(codes: Ints, count: int) -> Ints:
    """Sort rows by codes below `count`. In 16 bits or fewer, numpy uses a radix sort, which is far quicker."""
    return np.argsort(codes.astype(np.min_scalar_type(count)), kind="stable")


def _compact(key: NDArray[Any]) -> tuple[Ints, int]:
    """Turn a key into small codes from 0 in the same order, and say how many codes there can be."""
    low, high = int(key.min()), int(key.max())
    if key.dtype != np.uint64 and high - low <= _DENSE_FACTOR * len(key):
        return np.subtract(key, low, dtype=np.int64), high - low + 1
    distinct, codes = np.unique(key, return_inverse=True)
    return codes, len(distinct)


def consecutive(starts: Ints, stops: Ints) -> Ints:
    """List the integers from each start up to its stop, one range after another."""
    sizes = stops - starts
    joined: Ints = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
    return joined


def as_slice(rising: Ints) -> Ints | slice:
    """Turn rising positions into a slice if they are consecutive, so that selecting them copies nothing."""
    return slice(rising[0], rising[-1] + 1) if len(rising) and rising[-1] - rising[0] == len(rising) - 1 else rising


def distinct(ids: Ints) -> Ints:
    """List in order the values of a column that indexes a pool or a table, without NONE. It needs no sort."""
    seen = np.zeros(int(ids.max()) + 2 if len(ids) else 1, np.bool_)  # NONE marks the spare last place
    seen[ids] = True
    return np.flatnonzero(seen[:-1])


def at_ids(pool: Sequence[T], ids: Ints) -> Iterator[T]:
    """Yield a pool's values at these ids, without making a list of the ids."""
    return map(pool.__getitem__, ids.data)


def named(names: Sequence[AnyStr], ids: Ints, test: Callable[[AnyStr], object]) -> Mask:
    """Mark the ids whose name passes the test. The test runs once for each distinct name."""
    passing = np.zeros(len(names), np.bool_)
    passing[ids] = True
    used = np.flatnonzero(passing)
    passing[used] = np.fromiter(map(bool, map(test, at_ids(names, used))), np.bool_, len(used))
    return passing[ids]
