"""Tables to Parquet bytes and back."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tracelens_mcp.engine.loading import arrow
from tracelens_mcp.engine.trace.columns import Table

TableT = TypeVar("TableT", bound=Table)

_POOL_PART = 2**15


def write_table(table: Table, path: Path) -> None:
    _write([{name: arrow.from_numpy(array) for name, array in table.columns().items()}], path)


def read_table(kind: type[TableT], content: bytes) -> TableT:
    file = pq.ParquetFile(pa.BufferReader(content))
    columns = {}
    for name, empty in kind.of().columns().items():  # one at a time, so that only one is ever held twice
        array = arrow.to_numpy(file.read([name], use_threads=False).column(0), empty.dtype)
        uniform = len(array) > 0 and array.min() == array.max()
        columns[name] = np.broadcast_to(array[0], len(array)) if uniform else array
    return kind(**columns)


def write_pool(values: Iterable[bytes], path: Path) -> None:
    """A part at a time, here and in reading, so that a large pool is never held twice."""
    rest = iter(values)
    parts = iter(lambda: list(itertools.islice(rest, _POOL_PART)), [])
    _write(({"value": arrow.from_bytes(part)} for part in itertools.chain([next(parts, [])], parts)), path)


def read_pool(content: bytes) -> Iterator[bytes]:
    file = pq.ParquetFile(pa.BufferReader(content))
    parts = (file.read_row_group(part, use_threads=False).column(0).to_pylist() for part in range(file.num_row_groups))
    return itertools.chain.from_iterable(parts)


def _write(parts: Iterable[dict[str, Any]], path: Path) -> None:
    """There is at least one part."""
    tables = (pa.Table.from_arrays(list(columns.values()), names=list(columns)) for columns in parts)
    first = next(tables)
    # A column's high bytes hardly vary, so apart they compress to nothing.
    encodings = {field.name: "BYTE_STREAM_SPLIT" for field in first.schema if pa.types.is_integer(field.type)}
    options = {"use_dictionary": False, "write_statistics": False, "write_batch_size": 2**16}
    with (
        path.open("wb") as file,
        pq.ParquetWriter(file, first.schema, compression="lz4", column_encoding=encodings, **options) as writer,
    ):
        for table in itertools.chain([first], tables):
            writer.write_table(table)
