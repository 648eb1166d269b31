"""Tables to Parquet bytes and back.

Arrays cross as raw buffers, because pyarrow's own conversions import pandas, which costs half a second.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tracelens_mcp.engine.trace.columns import Table

TableT = TypeVar("TableT", bound=Table)


def write_table(table: Table, path: Path) -> None:
    _write({name: _to_arrow(array) for name, array in table.columns().items()}, path)


def read_table(kind: type[TableT], content: bytes) -> TableT:
    file = pq.ParquetFile(pa.BufferReader(content))
    columns = {}
    for name, empty in kind.of().columns().items():  # one at a time, so that only one is ever held twice
        array = _to_numpy(file.read([name], use_threads=False).column(0), empty.dtype)
        uniform = len(array) > 0 and array.min() == array.max()
        columns[name] = np.broadcast_to(array[0], len(array)) if uniform else array
    return kind(**columns)


def write_pool(values: Sequence[bytes], path: Path) -> None:
    offsets = np.append(0, np.cumsum(np.fromiter(map(len, values), np.int64, len(values))))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(values))]
    _write({"value": pa.Array.from_buffers(pa.large_binary(), len(values), buffers)}, path)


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


def _to_arrow(array: NDArray[Any]) -> Any:
    plain = np.ascontiguousarray(array.view(np.int8) if array.dtype == np.bool_ else array)
    return pa.Array.from_buffers(pa.from_numpy_dtype(plain.dtype), len(plain), [None, pa.py_buffer(plain)])


def _to_numpy(column: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    chunks = [
        np.frombuffer(chunk.buffers()[1], dtype, len(chunk), chunk.offset * dtype.itemsize)
        for chunk in column.chunks
        if len(chunk)
    ]
    return np.concatenate(chunks) if chunks else np.empty(0, dtype)
