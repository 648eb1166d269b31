"""The command-line front."""

from tracelens_mcp.cli.entry import main

__all__ = ["main"]
