"""Opens one event by its id."""

from tracelens_mcp.engine.analyses.inspect.event import inspect
from tracelens_mcp.engine.analyses.inspect.ids import locate

__all__ = ["inspect", "locate"]
