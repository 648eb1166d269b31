import numpy as np
import pytest

from tracelens_mcp.engine.loading import parquet
from tracelens_mcp.engine.trace.tables import HostSpans


@pytest.mark.parametrize("length", [0, 1, 3, 7])
def test_a_table_comes_back_whole_and_a_column_of_one_value_takes_no_memory(tmp_path, monkeypatch, length):
    monkeypatch.setattr(parquet, "_ROW_GROUP_ROWS", 3)
    rows = np.arange(length)
    table = HostSpans.of(start=5, end=2**62 + rows, name=np.full(length, 7), captured=rows % 2, process_wide=True)
    parquet.write_table(table, tmp_path / "table")

    read = parquet.read_table(HostSpans, (tmp_path / "table").read_bytes())

    for name, column in table.columns().items():
        np.testing.assert_array_equal(getattr(read, name), column, strict=True)
    assert read.name.strides == (0,)


@pytest.mark.parametrize("length", [0, 1, 3, 7])
def test_a_pool_comes_back_whole_however_many_row_groups_it_takes(tmp_path, monkeypatch, length):
    monkeypatch.setattr(parquet, "_ROW_GROUP_VALUES", 3)
    names, blobs = ["é" * index for index in range(length)], [b"\xff" * index for index in range(length)]
    parquet.write_pool(map(str.encode, names), tmp_path / "names")
    parquet.write_pool(blobs, tmp_path / "blobs")
    assert parquet.read_names((tmp_path / "names").read_bytes()) == names
    assert list(parquet.read_blobs((tmp_path / "blobs").read_bytes())) == blobs


@pytest.mark.parametrize(("largest", "bytes_each"), [(2**31 - 1, 4), (2**31, 8)])
def test_ids_take_32_bits_only_where_all_of_them_fit(tmp_path, largest, bytes_each):
    parquet.write_table(HostSpans.of(start=[0, 1], correlation=[-1, largest]).narrowed(), tmp_path / "table")

    read = parquet.read_table(HostSpans, (tmp_path / "table").read_bytes())

    assert (read.correlation.tolist(), read.correlation.itemsize) == ([-1, largest], bytes_each)
