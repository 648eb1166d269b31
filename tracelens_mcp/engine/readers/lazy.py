"""Keeps a reader's libraries unloaded while formats are only being recognised."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from tracelens_mcp.engine.trace.tables import Recording


def lazy_reader(module: str) -> Callable[[Sequence[Path]], list[Recording]]:
    """The `read` function of a module that is imported at the first call."""
    return lambda files: list(import_module(module).read(files))
