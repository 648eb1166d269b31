"""Findings about LLM servers, and about kernels that come without ops, as those of a bare graph do."""

from tracelens_mcp.engine.findings.finding import Rule
from tracelens_mcp.engine.findings.serving.all_reduce import exposed_all_reduce
from tracelens_mcp.engine.findings.serving.bandwidth import bandwidth_bound_decode, window_remark
from tracelens_mcp.engine.findings.serving.by_name import kernel_sequences, layer_remark
from tracelens_mcp.engine.findings.serving.constants import recast_constants
from tracelens_mcp.engine.findings.serving.eager_decode import decode_outside_graph
from tracelens_mcp.engine.findings.serving.padding import batch_padding
from tracelens_mcp.engine.findings.serving.step_gaps import gaps_between_steps

RULES: tuple[Rule, ...] = (
    gaps_between_steps,
    decode_outside_graph,
    exposed_all_reduce,
    recast_constants,
    batch_padding,
    window_remark,
    bandwidth_bound_decode,
    layer_remark,
    kernel_sequences,
)
