"""Run the tests with the oldest release of each run-time dependency that pyproject.toml allows."""

import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = Path(sysconfig.get_path("scripts"))


def main() -> int:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    required = project["dependencies"] + project["optional-dependencies"]["cluster"]
    oldest = [requirement.partition(",")[0].replace(">=", "==") for requirement in required]
    with tempfile.TemporaryDirectory() as folder:
        python = Path(folder) / SCRIPTS.name / "python"
        subprocess.run([SCRIPTS / "uv", "venv", "--quiet", "--python", sys.executable, folder], check=True)
        install = [SCRIPTS / "uv", "pip", "install", "--quiet", "--python", python, "--editable", ".[dev]", *oldest]
        subprocess.run(install, cwd=ROOT, check=True)
        return subprocess.run([python, "-m", "pytest", "-q", "-n", "auto"], cwd=ROOT, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
