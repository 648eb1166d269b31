"""Read GPU profiler traces and find what to fix first."""

from tracelens_mcp._version import __version__

__all__ = ["__version__"]
