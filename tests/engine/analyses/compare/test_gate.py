import pytest

from benchmarks.writers.rocprof import write_csv
from tests.engine.analyses.compare.runs import codes, gemm_steps
from tests.engine.readers.loaded import SMALL_RUN
from tracelens_mcp.engine.analyses.compare.gate import judge
from tracelens_mcp.engine.errors import TraceLensError


def test_a_set_without_its_copies_cannot_pass_against_a_whole_one(ask, tmp_path):
    whole, partial = tmp_path / "whole", tmp_path / "partial"
    for folder in (whole, partial):
        folder.mkdir()
        write_csv(folder, SMALL_RUN)
    (partial / "7_memory_copy_trace.csv").unlink()

    assert "copies_not_recorded" in codes(ask("launches", trace=partial, view="copies"))
    assert "copies_not_recorded" not in codes(ask("launches", trace=whole, view="copies"))
    assert judge(ask("compare", trace=partial, reference=partial).result, 5).passed
    with pytest.raises(TraceLensError, match="copies were not recorded"):
        judge(ask("compare", trace=partial, reference=whole).result, 5)


def test_another_rank_cannot_pass_in_place_of_a_missing_one(ask, tmp_path):
    whole, partial = tmp_path / "whole", tmp_path / "partial"
    for folder, ranks in ((whole, (0, 1, 2)), (partial, (1, 2))):
        folder.mkdir()
        for rank in ranks:
            gemm_steps(folder / f"{rank}.json", [100] * 3, rank=rank, world_size=3)

    assert judge(ask("compare", trace=partial, reference=whole, rank=1, reference_rank=1).result, 5).passed
    with pytest.raises(TraceLensError, match="its rank 1 is set against the reference's rank 0"):
        judge(ask("compare", trace=partial, reference=whole, reference_rank=0).result, 5)
