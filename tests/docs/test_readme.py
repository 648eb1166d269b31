import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_quoted_report_is_what_the_sample_gives(ask, tmp_path):
    ask("write_analysis", trace=ROOT / "examples" / "traces" / "transformer_h200.json.gz", output_dir=tmp_path)
    report = (tmp_path / "analysis.md").read_text("utf-8")

    quoted = re.findall(r"^> (.+)", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)

    assert quoted and [line for line in quoted if line not in report] == []
