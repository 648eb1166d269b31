"""A cause of slowness, and its remedy."""

from collections.abc import Callable
from dataclasses import dataclass

from tracelens_mcp.engine.findings.compute.work import Work


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    """A phrase with no figures. Work of one category that shares it is one finding."""
    why: str
    """The evidence, in sentences with this work's figures."""
    fix: str
    """What to change, as a sentence that starts in lower case. The op and its place follow it."""
    mechanism: str
    """Why such work is slow, for the report's detail."""
    caveat: str | None = None
    changes_shape: bool = False
    """Whether the fix does, so that what libraries reach at this shape is no limit to it."""


Diagnose = Callable[[Work], Diagnosis | None]
"""None where the work does not show the cause."""
