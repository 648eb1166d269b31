"""Findings about the job as a whole. They come first, so that waiting for a rank is never blamed on the network."""

from tracelens_mcp.engine.findings.finding import Rule
from tracelens_mcp.engine.findings.job.pipeline import pipeline_bubble
from tracelens_mcp.engine.findings.job.prefetch import late_prefetch
from tracelens_mcp.engine.findings.job.straggler import straggler

RULES: tuple[Rule, ...] = (straggler, pipeline_bubble, late_prefetch)
