"""Causes of slowness, one file for each family of ops. To add one, write a function and list it in that file."""

from tracelens_mcp.engine.findings.compute.causes import (
    attention,
    convolution,
    copies,
    experts,
    gemm,
    general,
    indexing,
    norms,
    paged_attention,
    recurrent,
    streaming,
)
from tracelens_mcp.engine.findings.compute.diagnosis import Diagnose, Diagnosis
from tracelens_mcp.engine.findings.compute.work import Work

_BY_CATEGORY: tuple[tuple[tuple[str, ...], tuple[Diagnose, ...]], ...] = (
    (("gemm",), gemm.CAUSES),
    (("sdpa",), attention.CAUSES),
    (("inferenceattention",), paged_attention.CAUSES),
    (("conv",), convolution.CAUSES),
    (("moe_fused", "moe_unfused", "groupedgemm"), experts.CAUSES),
    (("norm", "rmsnorm", "softmax", "reduce"), norms.CAUSES),
    (("rnn",), recurrent.CAUSES),
)
_OF_THE_REST = (*copies.CAUSES, *indexing.CAUSES, *streaming.CAUSES)


def diagnose(work: Work) -> Diagnosis | None:
    """The first cause that the work shows."""
    family = next((causes for stems, causes in _BY_CATEGORY if work.unit.category.startswith(stems)), _OF_THE_REST)
    try:
        return next(filter(None, (cause(work) for cause in (*general.CAUSES, *family))), None)
    except KeyError:  # a user's cost model may take a family's name without giving its sizes
        return None
