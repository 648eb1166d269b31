"""Which of rocprofv3's tables a CSV file is, and how it was saved. A spreadsheet may have saved it again."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

TableKind = Literal["kernels", "copies", "calls", "agents"]

_TIMED = {"start_timestamp", "end_timestamp"}
TELLING_COLUMNS: dict[TableKind, set[str]] = {
    "kernels": {"kernel_name", "agent_id", *_TIMED},
    "copies": {"direction", "source_agent_id", *_TIMED},
    "calls": {"domain", "function", *_TIMED},
    "agents": {"logical_node_id", "agent_type"},
}
_SET_MEMBER = re.compile(
    r"(.*?)_?(kernel_trace|memory_copy_trace|[a-z]+_api_trace|regions_trace|agent_info)\.[ct]sv(\.(gz|zstd?))?",
    re.IGNORECASE,
)
_LINES_BEFORE_HEADER = 10
_LINE = re.compile(rb"[^\r\n]*(\r\n|\r|\n|$)")


@dataclass(frozen=True)
class Layout:
    table: TableKind
    delimiter: str
    columns: tuple[str, ...]
    """In lower case."""
    header_bytes: int
    """Up to the first row."""


def layout_of(head: bytes) -> Layout | None:
    for _, line in zip(range(_LINES_BEFORE_HEADER), _LINE.finditer(head), strict=False):
        header = line[0].decode("utf-8", "replace").rstrip("\r\n").lower()
        if "\0" in header or not ("_timestamp" in header or "agent_type" in header):
            continue
        delimiter = max(",;\t|", key=header.count)
        cells = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
        columns = tuple(cell.strip() for cell in cells)
        for table, telling in TELLING_COLUMNS.items():
            # Counter files repeat each dispatch, with its times, once per counter.
            if telling <= set(columns) and "counter_name" not in columns:
                return Layout(table, delimiter, columns, line.end())
    return None


def has_events(path: Path, head: bytes) -> bool:
    layout = layout_of(head)
    return layout is not None and layout.table != "agents"


def set_order(path: Path) -> int:
    """The kernel table stands for its set, and the agent table comes last."""
    member = _SET_MEMBER.fullmatch(path.name)
    return {"kernel_trace": -1, "agent_info": 1}.get(member[2].lower(), 0) if member else 0


def set_key(path: Path) -> str:
    """The prefix of `<prefix>_<table>.csv`. A file with another name is a set of its own."""
    member = _SET_MEMBER.fullmatch(path.name)
    return member[1] if member else path.name
