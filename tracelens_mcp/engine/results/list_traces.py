"""The traces in a folder."""

from tracelens_mcp.engine.results.base import Model, Paged


class TraceFile(Model):
    path: str
    """For a format that spreads over files, the first; loading it loads them all."""
    format: str
    size_bytes: int


class TraceList(Paged[TraceFile]):
    folder: str
