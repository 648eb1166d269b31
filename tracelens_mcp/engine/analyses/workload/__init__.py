"""GPU events joined to the ops that launched them and to those ops' costs."""

from tracelens_mcp.engine.analyses.workload.units import COMMUNICATION, MEMCPY, Unit, workload_of

__all__ = ["COMMUNICATION", "MEMCPY", "Unit", "workload_of"]
