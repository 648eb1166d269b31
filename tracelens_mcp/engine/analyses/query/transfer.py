"""Columns as they cross to the query's process, and the SQL that gives them their public form."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tracelens_mcp.engine.trace.arrays import Groups


class Kind(Enum):
    """A column's SQL type, and the expression that makes it from what is sent."""

    HOST_ID = ("VARCHAR", "'{prefix}h' || nullif({column}, -1)")
    GPU_ID = ("VARCHAR", "'{prefix}g' || nullif({column}, -1)")
    TEXT = ("VARCHAR", "nullif({column}, '')")
    JSON = ("JSON", "try_cast(nullif({column}, '') AS JSON)")
    COUNT = ("BIGINT", "nullif({column}, -1)")
    SIGNED = ("BIGINT", "{column}")
    NANOSECONDS = ("DOUBLE", "nullif({column}, 'nan'::DOUBLE) / 1000")
    REAL = ("DOUBLE", "nullif({column}, 'nan'::DOUBLE)")
    FLAG = ("BOOLEAN", "{column} <> 0")

    @property
    def sql_type(self) -> str:
        return self.value[0]

    def expression(self, column: str, id_prefix: str) -> str:
        return self.value[1].format(column=f'"{column}"', prefix=id_prefix)


@dataclass(frozen=True, eq=False)
class Texts:
    """`pool[codes]`; a code of NONE, or an empty text, is NULL."""

    pool: Sequence[str]
    codes: NDArray[Any]


Values = Texts | NDArray[Any] | Sequence[Any]
"""In an array, NULL is NONE for ids and counts and NaN for reals. In a list it is None."""


@dataclass(frozen=True, eq=False)
class ColumnData:
    name: str
    kind: Kind
    numbers: NDArray[Any]
    pool: list[str] | None
    """Of a text column, whose numbers index it."""

    @classmethod
    def of(cls, name: str, kind: Kind, values: Values) -> Self:
        if kind in (Kind.TEXT, Kind.JSON) and not isinstance(values, Texts):
            values = Texts([text or "" for text in values], np.arange(len(values)))
        if isinstance(values, Texts):
            used = Groups.by(values.codes)
            pool = [values.pool[code] if code >= 0 else "" for code in values.codes[used.first].tolist()]
            return cls(name, kind, used.of_row.astype(np.int32), pool)
        is_real = kind.sql_type == "DOUBLE"
        if not isinstance(values, np.ndarray):
            values = [(np.nan if is_real else -1) if value is None else value for value in values]
        return cls(name, kind, np.ascontiguousarray(values, np.float64 if is_real else np.int64), None)


@dataclass(frozen=True, eq=False)
class TableData:
    name: str
    columns: list[ColumnData]

    @property
    def length(self) -> int:
        return len(self.columns[0].numbers)
