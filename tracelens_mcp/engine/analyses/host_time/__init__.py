"""What the threads that feed a GPU were doing, and where in the program."""

from tracelens_mcp.engine.analyses.host_time.activity import Activity, host_activity, split
from tracelens_mcp.engine.analyses.host_time.sites import Site, busiest_sites, site_during, site_of
from tracelens_mcp.engine.analyses.host_time.threads import launching_threads

__all__ = ["Activity", "Site", "busiest_sites", "host_activity", "launching_threads", "site_during", "site_of", "split"]
