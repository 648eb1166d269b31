"""A statement's rows as plain JSON values of bounded size."""

import json
import math
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.text import NAME_WIDTH, shorten

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

MOST_COLUMNS = 40
HEADING_WIDTH = 60
TEXT_CHARS = 4_000  # shared by a page's text cells, each of which gets at least NAME_WIDTH
UNPAGED_WIDTH = 2**20
MOST_COUNTED = 50_000_000  # a runaway join's first rows come at once, but its count may never

_NESTED = ("list", "array", "struct", "map", "union")
_NUMBERS = ("boolean", "float", "double", "decimal", "integer", "uinteger")


@dataclass(frozen=True)
class Reply:
    columns: list[str]
    rows: list[list[Any]]
    total_rows: int
    notices: list[Notice]


def fetch(relation: "DuckDBPyRelation", limit: int | None, offset: int) -> Reply:
    """Without a limit, all rows and columns come back."""
    types = relation.types[: MOST_COLUMNS if limit else None]
    is_json = [kind.id in _NESTED or str(kind) == "JSON" for kind in types]
    is_text = [kind.id not in _NUMBERS and not kind.id.endswith("int") for kind in types]
    widest = TEXT_CHARS if limit else UNPAGED_WIDTH
    # Long values are cut before they leave the engine.
    shown = (
        f"left(CAST({f'to_json(#{n})' if nested else f'#{n}'} AS VARCHAR), {widest + 1})" if text else f"#{n}"
        for n, (nested, text) in enumerate(zip(is_json, is_text, strict=True), 1)
    )
    found = relation.project(", ".join(shown)).limit(limit + 1 if limit else 2**61, min(offset, 2**61)).fetchall()
    complete = (not limit or len(found) <= limit) and (found or not offset)
    total = offset + len(found) if complete else relation.limit(MOST_COUNTED).aggregate("count(*)").fetchall()[0][0]

    found = found[:limit]
    width = max(widest // max(len(found) * sum(is_text), 1), NAME_WIDTH) if limit else widest
    rows = [[_cell(value, nested, width) for value, nested in zip(row, is_json, strict=True)] for row in found]
    notices = [Notice("rows_uncounted", f"Counting stopped at {total:,} rows.")] if total == MOST_COUNTED else []
    if any(isinstance(value, str) and len(value) > width for row in found for value in row):
        notices.append(Notice("cells_cut", f"Text is cut at {width:,} characters. Fewer rows or columns leave more."))
    if any(isinstance(value, float) and not math.isfinite(value) for row in found for value in row):
        notices.append(Notice("not_finite", "NaN and infinite values are given as null."))
    if len(types) < len(relation.types):
        notices.append(
            Notice("columns_cut", f"Only the first {len(types)} of {len(relation.types)} columns are given.")
        )
    return Reply(_distinct(relation.columns[: len(types)]), rows, total, notices)


def _cell(value: Any, is_json: bool, width: int) -> Any:
    if isinstance(value, float | Decimal):
        return _real(value)
    if not isinstance(value, str):
        return value
    if is_json and len(value) <= width and value.count("[") + value.count("{") <= 100:  # bounds the depth
        return json.loads(value, parse_float=_real, parse_constant=lambda _: None)
    return shorten(value, width)


def _real(value: float | Decimal | str) -> float | None:
    """Without the last digits, which sums of floats fill with noise."""
    return float(f"{real:.14g}") if math.isfinite(real := float(value)) else None


def _distinct(names: list[str]) -> list[str]:
    """A repeated name gets a number, since a row is an object."""
    taken: dict[str, None] = {}
    for name in (shorten(name, HEADING_WIDTH) for name in names):
        candidates = (f"{name}_{number}" if number else name for number in range(len(names) + 1))
        taken[next(each for each in candidates if each not in taken)] = None
    return list(taken)
