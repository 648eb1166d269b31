"""How a SQL view is declared: each column's name, type, meaning and values, in one place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tracelens_mcp.engine.analyses.query.transfer import ColumnData, Kind, TableData, Values
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.text import Markup, table
from tracelens_mcp.engine.trace.view import View

RowsT = TypeVar("RowsT")


@dataclass(frozen=True)
class Source:
    view: View
    arch: Arch | None


@dataclass(frozen=True)
class Column(Generic[RowsT]):
    name: str
    kind: Kind
    meaning: str
    """Empty where the name says it all."""
    values: Callable[[RowsT], Values]


@dataclass(frozen=True)
class SqlView(Generic[RowsT]):
    name: str
    holds: str
    rows: Callable[[Source], RowsT]
    """Whatever the columns take their values from."""
    columns: Sequence[Column[RowsT]]
    if_empty: str = ""
    """How to record what it holds."""

    def table(self, source: Source) -> TableData:
        rows = self.rows(source)
        return TableData(self.name, [ColumnData.of(each.name, each.kind, each.values(rows)) for each in self.columns])

    def summary(self) -> str:
        return ", ".join(f"{each.name} ({each.meaning})" if each.meaning else each.name for each in self.columns)

    def manual(self) -> str:
        """Its section of docs/query.md."""
        columns = ((Markup(f"`{each.name}`"), each.kind.sql_type, each.meaning) for each in self.columns)
        return f"### {self.name}\n\n{self.holds}\n\n{table(('column', 'type', 'note'), columns)}\n"


AnyView = SqlView[Any]
