"""How long each step took, and how much of the GPU it used."""

from tracelens_mcp.engine.analyses.steps.summary import steps
from tracelens_mcp.engine.analyses.steps.timing import outside_span

__all__ = ["outside_span", "steps"]
