"""How long each step took, and how much of the GPU it used."""

from tracelens_mcp.engine.analyses.steps.summary import steps
from tracelens_mcp.engine.analyses.steps.timing import behind_earlier_work, outside_span

__all__ = ["behind_earlier_work", "outside_span", "steps"]
