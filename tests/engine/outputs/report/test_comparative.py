from pathlib import Path

from tests.engine.analyses.compare import runs
from tests.engine.analyses.compare.runs import mm, record


def write(ask, tmp_path, program, reference, **settings):
    paths = record(tmp_path / "new.json", program, **settings), record(tmp_path / "old.json", reference)
    answer = ask("write_analysis", trace=paths[0], reference=paths[1], output_dir=tmp_path / "report")
    return Path(answer.result.path).read_text(encoding="utf-8")


def test_the_comparative_format(ask, tmp_path):
    text = write(
        ask,
        tmp_path,
        lambda builder: (mm(builder, 500, "Cijk_Ailk", ["Linear"]), runs.unfused_attention(builder, ["Attention"])),
        lambda builder: (mm(builder, 400, "nvjet_a", ["Linear"]), runs.fused_attention(builder, ["Attention"])),
        gpu="MI300X",
    )

    assert text.splitlines()[0].endswith(" - Comparative Analysis: MI300X vs H100-SXM")
    for expected in (
        "| Metric | Trace 1 - (MI300X) | Trace 2 - (H100-SXM) | Difference |",
        "| Total Time | 1.00 ms | 0.550 ms | -0.450 ms |",
        "| Top Bottleneck Category | GEMM (90.0%) | GEMM (72.7%) | — |",
        "| 1 | GEMM | 0.900 | 0.400 | 90.0% | 3 | -0.500 | <!-- top-ops-row low=7.5 high=10 -->",
        "<!-- impact-begin kind=p_item category=gemm low=7.5 mid=10 high=10 -->",
        "| aten::mm | (64,32) bf16<br>(32,16) bf16 | — | Cijk_Ailk | 0.500 | 0.400 | 1 / 1 | -0.100 |",
        "**Impact**: impact_score: 35\n",
        "| flash_fwd_kernel | sdpa_fwd | 150.0 |",
        "(change.png)",
    ):
        assert expected in text
    assert (tmp_path / "report" / "change.png").read_bytes().startswith(b"\x89PNG")


def test_equal_runs_give_a_report_without_cards(ask, tmp_path):
    text = write(ask, tmp_path, lambda builder: mm(builder, 100), lambda builder: mm(builder, 100))

    assert "Comparative Analysis: new.json vs old.json" in text
    assert "kind=p_item" not in text


def test_names_from_either_trace_stay_text(ask, tmp_path):
    name = "x | <!-- impact-begin kind=p_item --> <img src=a>"
    text = write(ask, tmp_path, lambda b: mm(b, 200, f"a{name}", [name]), lambda b: mm(b, 100, f"b{name}", [name]))

    assert text.count("<!-- impact-begin kind=p_item") == 1
    assert "<img" not in text
