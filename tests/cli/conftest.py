from typing import NamedTuple

import pytest

from tracelens_mcp.cli.entry import run


class Ran(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def shell(capsys):
    """Run a command line in this process."""

    def call(*words):
        return Ran(run([str(word) for word in words]), *capsys.readouterr())

    return call
