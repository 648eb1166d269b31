"""How work reached the GPU: launches, API calls, copies and waits."""

from tracelens_mcp.engine.analyses.launches.calls import api_listing, sync_listing
from tracelens_mcp.engine.analyses.launches.copies import copy_listing
from tracelens_mcp.engine.analyses.launches.kernels import latency_listing, short_kernel_listing
from tracelens_mcp.engine.analyses.launches.summary import launches

__all__ = ["api_listing", "copy_listing", "latency_listing", "launches", "short_kernel_listing", "sync_listing"]
