"""Arrays to Arrow and back as raw buffers, because pyarrow's own conversions import pandas, which is slow."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def from_numpy(array: NDArray[Any]) -> Any:
    """Wrap a numpy array as an Arrow array. Booleans become int8."""
    plain = np.ascontiguousarray(array.view(np.int8) if array.dtype == np.bool_ else array)
    return pa.Array.from_buffers(pa.from_numpy_dtype(plain.dtype), len(plain), [None, pa.py_buffer(plain)])


def from_bytes(values: Sequence[bytes], *, as_text: bool = False) -> Any:
    """Build an Arrow array of binary values, or with `as_text` of UTF-8 strings."""
    offsets = np.append(0, np.cumsum(np.fromiter(map(len, values), np.int64, len(values))))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(pa.large_string() if as_text else pa.large_binary(), len(values), buffers)


def to_packed(column: Any) -> tuple[bytes, NDArray[np.int64]]:
    """Lay the values of a chunked column that `from_bytes` built end to end, and give their lengths."""
    texts, lengths = [], [np.zeros(0, np.int64)]
    for chunk in filter(len, column.chunks):
        _, offsets, text = chunk.buffers()
        bounds = np.frombuffer(offsets, np.int64)[chunk.offset : chunk.offset + len(chunk) + 1]
        texts.append(memoryview(text)[bounds[0] : bounds[-1]])
        lengths.append(np.diff(bounds))
    return b"".join(texts), np.concatenate(lengths)


def copy_to_numpy(column: Any, target: NDArray[Any]) -> None:
    """Copy a chunked Arrow column that has no nulls to the start of a numpy array of the same type."""
    dtype = target.dtype
    chunks = [
        np.frombuffer(chunk.buffers()[1], dtype, len(chunk), chunk.offset * dtype.itemsize)
        for chunk in column.chunks
        if len(chunk)
    ]
    if chunks:
        np.concatenate(chunks, out=target[: len(column)])
