"""Why the GPU was idle."""

from tracelens_mcp.engine.analyses.idle_gaps.causes import NOT_THE_WORKLOAD, excused_idle_ns, idle_by_cause
from tracelens_mcp.engine.analyses.idle_gaps.summary import idle_gaps, idle_notices
from tracelens_mcp.engine.analyses.idle_gaps.table import CAUSES, Gaps, gaps_of

__all__ = [
    "CAUSES",
    "NOT_THE_WORKLOAD",
    "Gaps",
    "excused_idle_ns",
    "gaps_of",
    "idle_by_cause",
    "idle_gaps",
    "idle_notices",
]
