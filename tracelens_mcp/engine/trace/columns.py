"""A table as a dataclass of equally long numpy arrays."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

NONE = -1
"""In a column of ids, rows or sizes: there is none, or it was not recorded."""


def column(dtype: DTypeLike, absent: int = NONE, narrow: DTypeLike | None = None) -> Any:
    """Declare a column, with the value it takes where `Table.of` is not given it.

    A column that is only ever compared may name a `narrow` type, which `Table.narrowed` gives it if its values fit.
    """
    return dataclasses.field(metadata={"dtype": np.dtype(dtype), "absent": absent, "narrow": narrow})


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """The base of every table. Each field of a subclass is a column, and all columns are equally long."""

    @classmethod
    def of(cls, **given: ArrayLike) -> Self:
        """Build a table from some of its columns. A scalar fills its column."""
        fields = {field.name: field.metadata for field in dataclasses.fields(cls)}
        arrays = {name: _as_column(values, fields[name]) for name, values in given.items()}
        lengths = {len(array) for array in arrays.values() if array.ndim}
        if len(lengths) > 1:
            raise ValueError(f"columns of {cls.__name__} differ in length: {sorted(lengths)}")
        length = lengths.pop() if lengths else 0
        for name, field in fields.items():
            if name not in arrays or not arrays[name].ndim:
                arrays[name] = _uniform(np.asarray(arrays.get(name, field["absent"]), field["dtype"]), length)
        return cls(**arrays)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Join tables end to end."""
        if not parts:
            return cls.of()
        joined = {}
        for name in parts[0].columns():
            arrays = [getattr(part, name) for part in parts if len(part)] or [getattr(parts[0], name)]
            uniform = all(_is_uniform(array) and array[0] == arrays[0][0] for array in arrays)
            length = sum(map(len, arrays))
            joined[name] = _uniform(arrays[0][0], length) if uniform else np.concatenate(arrays)
        return cls(**joined)

    def columns(self) -> dict[str, NDArray[Any]]:
        """Give the columns by name."""
        return dict(vars(self))

    def take(self, rows: Ints | Mask) -> Self:
        """Select rows, by position or by mask."""
        return self.moved_from(self.columns(), np.flatnonzero(rows) if rows.dtype == np.bool_ else rows)

    @classmethod
    def moved_from(cls, columns: dict[str, NDArray[Any]], rows: NDArray[Any]) -> Self:
        """Build a table from some rows of these columns. Each is replaced in turn, so that its memory can be freed."""
        for name, array in columns.items():
            columns[name] = _uniform(array[0], len(rows)) if _is_uniform(array) else array[rows]
        return cls(**columns)

    def replace(self, **changed: ArrayLike) -> Self:
        """Copy the table with some columns changed.

        Columns are shared and may be read-only, so never write into one.
        """
        return self.of(**{**self.columns(), **changed})

    def narrowed(self) -> Self:
        """Give each column that has a narrow type that type, if its values fit."""
        narrowed = {}
        for field in dataclasses.fields(self):
            values, narrow = getattr(self, field.name), field.metadata["narrow"]
            if narrow and len(values) and np.iinfo(narrow).min <= values.min() and values.max() <= np.iinfo(narrow).max:
                narrowed[field.name] = values if _is_uniform(values) else values.astype(narrow)
        return self.replace(**narrowed)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a column that holds one value as that value, so that it stays small."""
        columns = {name: array[:1] if _is_uniform(array) else array for name, array in self.columns().items()}
        return _unpickled, (type(self), len(self), columns)

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    @property
    def nbytes(self) -> int:
        """The memory that the columns take. One that holds a single value takes none."""
        return sum(array.nbytes for array in self.columns().values() if not _is_uniform(array))


def _as_column(values: ArrayLike, declared: Mapping[str, Any]) -> NDArray[Any]:
    is_narrow = declared["narrow"] and isinstance(values, np.ndarray) and values.dtype == declared["narrow"]
    return np.asarray(values, None if is_narrow else declared["dtype"])


def _unpickled(table: type[Table], length: int, columns: dict[str, NDArray[Any]]) -> Table:
    return table(
        **{name: array if len(array) == length else _uniform(array[0], length) for name, array in columns.items()}
    )


def _uniform(value: NDArray[Any], length: int) -> NDArray[Any]:
    """Repeat one value in a read-only column that takes no memory. `np.broadcast_to` does so ten times more slowly."""
    return np.ndarray(length, value.dtype, value.tobytes(), strides=(0,))


def _is_uniform(array: NDArray[Any]) -> bool:
    return len(array) > 0 and array.strides == (0,)


def lookup(values: NDArray[Any], rows: Ints, absent: int = NONE) -> NDArray[Any]:
    """Give `values[rows]`, with `absent` where a row is NONE."""
    if not len(values):
        return np.full(len(rows), absent, values.dtype)
    found: NDArray[Any] = values[rows]
    np.putmask(found, rows < 0, np.asarray(absent, values.dtype))
    return found
