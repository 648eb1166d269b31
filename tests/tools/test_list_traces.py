from tracelens_mcp.synthetic import TraceBuilder


def test_traces_are_found_by_content_in_subfolders_and_largest_first(ask, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    for path, kernels in ((tmp_path / "small.json", 1), (tmp_path / "runs" / "large.dat", 9)):
        b = TraceBuilder()
        for _ in range(kernels):
            b.kernel("k", 1)
        b.write(tmp_path / "written.json")
        (tmp_path / "written.json").rename(path)

    rows = ask("list_traces", path=tmp_path).result.rows

    assert [(row.path, row.format, row.size_bytes) for row in rows] == [
        (str(path), "pytorch", path.stat().st_size)
        for path in (tmp_path / "runs" / "large.dat", tmp_path / "small.json")
    ]
