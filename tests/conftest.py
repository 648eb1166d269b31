import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tracelens_mcp.engine.loading.workspace import Workspace
from tracelens_mcp.tools import all_tools
from tracelens_mcp.tools.framework.answer import answer

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRACELENS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def corpus():
    folder = os.environ.get("TRACELENS_CORPUS")
    if not folder:
        pytest.skip("needs the trace corpus: set TRACELENS_CORPUS")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def workspace(_private_cache):
    opened = Workspace()
    yield opened
    opened.close()


@pytest.fixture(scope="session")
def ask(workspace):
    """Call a tool as a front does; gives its Answer (`.result`, `.text`, `.data`)."""

    def call(tool, /, **arguments):
        plain = {name: str(value) if isinstance(value, Path) else value for name, value in arguments.items()}
        return answer(all_tools()[tool], plain, workspace)

    return call


@pytest.fixture
def opened(workspace, tmp_path_factory):
    """Write a TraceBuilder's trace and open it; gives its Job."""

    def open_built(builder):
        path = tmp_path_factory.mktemp("trace") / "trace.json"
        builder.write(path)
        return workspace.open(path)

    return open_built
