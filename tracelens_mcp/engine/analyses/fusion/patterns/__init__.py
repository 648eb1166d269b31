"""The patterns, in the order in which they choose: the more telling first."""

from tracelens_mcp.engine.analyses.fusion.match import Pattern
from tracelens_mcp.engine.analyses.fusion.patterns import attention, chains, epilogues, gates, norms, optimizers, rope

PATTERNS: tuple[Pattern, ...] = (
    attention.FORWARD,
    attention.BACKWARD,
    optimizers.PATTERN,
    norms.PATTERN,
    rope.PATTERN,
    chains.ACTIVATIONS,
    gates.PATTERN,
    epilogues.PATTERN,
    chains.FORWARD,
    chains.BACKWARD,
)
