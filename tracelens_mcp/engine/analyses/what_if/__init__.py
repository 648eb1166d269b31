"""What a user's changes would save."""

from tracelens_mcp.engine.analyses.what_if.summary import what_if

__all__ = ["what_if"]
