"""Compute findings: which kernels are slower than their work requires, and why."""

from tracelens_mcp.engine.findings.compute.scored import scored_findings
from tracelens_mcp.engine.findings.compute.unscored import unscored_findings
from tracelens_mcp.engine.findings.finding import Rule

RULES: tuple[Rule, ...] = (scored_findings, unscored_findings)
