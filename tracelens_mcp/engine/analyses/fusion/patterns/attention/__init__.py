"""Attention written out: a product, a softmax over its scores, and a second product."""

from tracelens_mcp.engine.analyses.fusion.match import AroundAnchor
from tracelens_mcp.engine.analyses.fusion.patterns.attention import backward, forward

_REACH = 24

FORWARD = AroundAnchor(forward.is_anchor, _REACH, forward.match)
BACKWARD = AroundAnchor(backward.is_anchor, _REACH, backward.match)
