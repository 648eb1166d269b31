"""Work that ran at the same time as other work."""

from tracelens_mcp.engine.results.base import Micros, Model, Percent


class OverlapRow(Model):
    """The events of one name that ran beside another stream's."""

    name: str
    category: str
    count: int
    time_us: Micros
    overlapped_us: Micros
    overlapped_pct: Percent
    beside: str
    """The kernel on another stream that ran for longest in that time."""
    slowdown_pct: Percent | None
    """Against launches with the same op, arguments and grid that ran alone; null if there are none."""
    example_id: str
