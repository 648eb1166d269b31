"""Findings of the fusion tier. They run before the compute rules, and take their kernels out of those."""

from tracelens_mcp.engine.findings.finding import Rule
from tracelens_mcp.engine.findings.fusion.unfused import unfused_work

RULES: tuple[Rule, ...] = (unfused_work,)
