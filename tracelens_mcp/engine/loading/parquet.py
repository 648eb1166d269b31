"""Tables to Parquet bytes and back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tracelens_mcp.engine.loading import arrow
from tracelens_mcp.engine.trace.columns import Table

TableT = TypeVar("TableT", bound=Table)


def write_table(table: Table, path: Path) -> None:
    _write({name: arrow.from_numpy(array) for name, array in table.columns().items()}, path)


def read_table(kind: type[TableT], content: bytes) -> TableT:
    file = pq.ParquetFile(pa.BufferReader(content))
    columns = {}
    for name, empty in kind.of().columns().items():  # one at a time, so that only one is ever held twice
        array = arrow.to_numpy(file.read([name], use_threads=False).column(0), empty.dtype)
        uniform = len(array) > 0 and array.min() == array.max()
        columns[name] = np.broadcast_to(array[0], len(array)) if uniform else array
    return kind(**columns)


def write_pool(values: Sequence[bytes], path: Path) -> None:
    _write({"value": arrow.from_bytes(values)}, path)


def read_pool(content: bytes) -> list[bytes]:
    values: list[bytes] = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False).column(0).to_pylist()
    return values


def _write(columns: dict[str, Any], path: Path) -> None:
    table = pa.Table.from_arrays(list(columns.values()), names=list(columns))
    encodings = {name: "BYTE_STREAM_SPLIT" for name in columns if pa.types.is_integer(columns[name].type)}
    with path.open("wb") as file:
        pq.write_table(
            table,
            file,
            compression="lz4",
            column_encoding=encodings,  # a column's high bytes hardly vary, so apart they compress to nothing
            use_dictionary=False,
            write_statistics=False,
            write_batch_size=2**16,
        )
