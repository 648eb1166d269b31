"""Tables to Parquet bytes and back."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tracelens_mcp.engine.loading import arrow
from tracelens_mcp.engine.runtime.threads import side_by_side
from tracelens_mcp.engine.trace.columns import Table
from tracelens_mcp.engine.trace.tables import PackedBlobs

TableT = TypeVar("TableT", bound=Table)

# Judgements between the memory of one row group and the cost of starting each.
_ROW_GROUP_ROWS = 2**17
_ROW_GROUP_VALUES = 2**15
_UNIFORM = b"uniform"


def write_table(table: Table, path: Path) -> None:
    """Write a table as one Parquet file. Of a column that holds one value, only that is kept, in the metadata."""
    _, *others = table.columns().items()  # the first is always written, since it gives the length
    uniform = {name: array.item(0) for name, array in others if _holds_one_value(array)}
    varying = {name: array for name, array in table.columns().items() if name not in uniform}
    groups = (
        {name: arrow.from_numpy(array[row : row + _ROW_GROUP_ROWS]) for name, array in varying.items()}
        for row in range(0, max(len(table), 1), _ROW_GROUP_ROWS)
    )
    _write(groups, path, {_UNIFORM: json.dumps(uniform)})


def read_table(kind: type[TableT], content: bytes) -> TableT:
    """Read a table back. A column that holds one value throughout takes no memory."""
    whole, empty = pq.ParquetFile(pa.BufferReader(content)), kind.of().columns()
    columns = {
        field.name: np.empty(whole.metadata.num_rows, _stored_type(field, empty[field.name].dtype))
        for field in whole.schema_arrow
    }

    def fill(groups: range) -> None:
        file = pq.ParquetFile(pa.BufferReader(content))
        for group in groups:  # one at a time, so that little is ever held twice
            rows = file.read_row_group(group, use_threads=False)
            for name, array in columns.items():
                arrow.copy_to_numpy(rows.column(name), array[group * _ROW_GROUP_ROWS :])

    groups = range(whole.num_row_groups)
    if len(groups) > 1:
        side_by_side(lambda: fill(groups[::2]), lambda: fill(groups[1::2]))
    else:
        fill(groups)
    return kind.of(**columns, **json.loads(whole.schema_arrow.metadata[_UNIFORM]))


def write_pool(values: Iterable[bytes], path: Path) -> None:
    """Write a pool of names or blobs, one row group at a time, so that a large pool is never held twice."""
    rest = iter(values)
    groups = iter(lambda: list(itertools.islice(rest, _ROW_GROUP_VALUES)), [])
    _write(({"value": arrow.from_bytes(group)} for group in itertools.chain([next(groups, [])], groups)), path)


def read_names(content: bytes) -> list[str]:
    """Read a pool of names back."""
    file, names = pq.ParquetFile(pa.BufferReader(content)), list[str]()
    for group in range(file.num_row_groups):  # one at a time, so that they are never all held twice
        names += map(bytes.decode, file.read_row_group(group, use_threads=False).column(0).to_pylist())
    return names


def read_blobs(content: bytes) -> PackedBlobs:
    """Read a pool of blobs back."""
    return PackedBlobs(*arrow.to_packed(pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False).column(0)))


def release_buffers() -> None:
    """Have Arrow give back the memory of reading, which its allocator otherwise keeps."""
    pa.default_memory_pool().release_unused()


def _stored_type(field: Any, declared: np.dtype[Any]) -> np.dtype[Any]:
    """Give a column's type at the width that it was written with, which may be its narrow one."""
    return np.dtype(f"{declared.kind}{field.type.byte_width}")


def _holds_one_value(array: NDArray[Any]) -> bool:
    return len(array) > 0 and (array.strides == (0,) or array.min() == array.max())


def _write(groups: Iterable[dict[str, Any]], path: Path, metadata: dict[bytes, str] | None = None) -> None:
    """Write each set of columns as a row group. There must be at least one."""
    rest = iter(groups)
    first = next(rest)
    schema = pa.schema([pa.field(name, values.type, nullable=False) for name, values in first.items()], metadata)
    # A column's high bytes hardly vary, so apart they compress to nothing.
    encodings = {field.name: "BYTE_STREAM_SPLIT" for field in schema if pa.types.is_integer(field.type)}
    options = {"use_dictionary": False, "write_statistics": False, "write_batch_size": 2**16}
    with (
        path.open("wb") as file,
        pq.ParquetWriter(file, schema, compression="lz4", column_encoding=encodings, **options) as writer,
    ):
        for columns in itertools.chain([first], rest):
            writer.write_table(pa.Table.from_arrays(list(columns.values()), schema=schema))
