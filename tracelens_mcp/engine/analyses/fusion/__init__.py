"""Work that runs as several kernels and could run as one.

`sequence` lays a view's calls out in launch order, `search` runs each of `patterns` once per distinct stretch of it,
and `candidates` groups the instances and sets their time against that of the fused form.
"""

from tracelens_mcp.engine.analyses.fusion.candidates import Candidate, candidates_of
from tracelens_mcp.engine.analyses.fusion.summary import fusion_candidates

__all__ = ["Candidate", "candidates_of", "fusion_candidates"]
