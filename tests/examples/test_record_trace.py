import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_sample_holds_nothing_of_the_machine_that_recorded_it():
    text = gzip.decompress((EXAMPLES / "traces" / "transformer_h200.json.gz").read_bytes()).decode()
    assert not re.search(r'"/\w|site-packages|host_name|environ"', text)


@pytest.mark.torch
def test_a_fix_changes_the_recorded_ops(tmp_path):
    path = tmp_path / "trace.json"
    sizes = ["--layers=1", "--width=64", "--length=4", "--batch=1", "--device=cpu"]
    subprocess.run([sys.executable, EXAMPLES / "record_trace.py", path, "--fix=attention", *sizes], check=True)
    names = [event["name"] for event in json.loads(path.read_text(encoding="utf-8"))["traceEvents"]]
    assert names.count("aten::scaled_dot_product_attention") == names.count("aten::rsqrt") / 3 == 3
