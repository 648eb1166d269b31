import json
from pathlib import Path

import pytest

from scripts import generate_docs
from scripts.generate_docs import update
from tracelens_mcp.tools import all_tools


@pytest.fixture(scope="module")
def files():
    return generate_docs.generated_files()


def test_edited_and_left_over_files_are_stale_until_rewritten(tmp_path, files, monkeypatch):
    monkeypatch.setattr(generate_docs, "generated_files", lambda: files)
    update(tmp_path, write=True)
    stale = [Path("docs/schemas/removed_tool.json"), Path("docs/tools.md")]
    for path in stale:
        (tmp_path / path).write_text("{}")
    assert update(tmp_path, write=False) == stale
    assert update(tmp_path, write=True) == stale
    assert update(tmp_path, write=False) == []


def test_each_tool_has_a_snapshot_and_a_section_that_names_its_arguments(files):
    sections = {part.split("\n")[0]: part for part in files[Path("docs/tools.md")].split("\n## ")}
    for name, tool in all_tools().items():
        assert json.loads(files[Path(f"docs/schemas/{name}.json")])["description"] == tool.description
        assert [field for field in tool.arguments.model_fields if f"`{field}`" not in sections[name]] == []
