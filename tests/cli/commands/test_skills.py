import json
import re

import pytest


@pytest.mark.parametrize(("flags", "folder"), [([], ".claude/skills"), (["--client", "codex"], ".agents/skills")])
def test_each_listed_skill_is_installed_under_its_own_name(shell, tmp_path, monkeypatch, flags, folder):
    monkeypatch.chdir(tmp_path)
    names = re.findall(r"^\| (tracelens-[a-z-]+) \|", shell("skills", "list").out, re.MULTILINE)
    assert shell("skills", "install", *flags).status == 0
    assert len(names) == 5
    for name in names:
        lines = (tmp_path / folder / name / "SKILL.md").read_text(encoding="utf-8").splitlines()
        assert (lines[0], lines[1], lines[3]) == ("---", f"name: {name}", "---")
        assert 0 < len(json.loads(lines[2].removeprefix("description: "))) <= 1024


def test_an_edited_skill_is_replaced_only_on_request(shell, tmp_path):
    install = ("skills", "install", "--dir", tmp_path)
    assert [shell(*install).status, shell(*install).status] == [0, 0]
    edited = tmp_path / "tracelens-tune-kernel" / "SKILL.md"
    edited.write_text("mine")
    assert (shell(*install).status, edited.read_text()) == (2, "mine")
    assert shell(*install, "--overwrite").status == 0
    assert edited.read_text(encoding="utf-8").startswith("---")
