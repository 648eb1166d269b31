"""What replaces one instance of written-out attention."""

from tracelens_mcp.engine.analyses.fusion.ops import Op
from tracelens_mcp.engine.analyses.fusion.patterns.attention.scores import drops_out
from tracelens_mcp.engine.costs.attention import AttentionShape

_HEAD_ALIGNMENT = 8


def replacement(
    softmax: Op, on_scores: list[Op], shape: AttentionShape | None, dtype: str | None, *, masked: bool, causal: bool
) -> str:
    names = {op.name for op in on_scores}
    if softmax.inside("_attention_math"):
        return (
            f"a fused backend: scaled_dot_product_attention fell back to its math one{_fallback_cause(shape, dtype)}. "
            "Call it under sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]) to be told why"
        )
    if softmax.place.module == "MultiheadAttention":
        return "the module's own fused path, by calling it with need_weights=False"
    if "tanh" in names:
        return "flex_attention under torch.compile, with the tanh cap on the scores as its score_mod"
    mask = ", is_causal=True" if causal else ", attn_mask=mask" if masked or "masked_fill" in names else ""
    dropout = ", dropout_p=p" if drops_out(on_scores) else ""
    note = " (its fastest kernels need bf16 or fp16)" if dtype == "fp32" else ""
    return f"F.scaled_dot_product_attention(q, k, v{mask}{dropout}){note}"


def setting(softmax: Op) -> str | None:
    if softmax.place.in_transformers and not softmax.inside("_attention_math"):
        return 'Load the model with attn_implementation="sdpa", and without output_attentions.'
    return None


def _fallback_cause(shape: AttentionShape | None, dtype: str | None) -> str:
    if dtype == "fp64":
        return ", as no fused kernel takes fp64"
    if shape and shape.dqk % _HEAD_ALIGNMENT:
        return f", perhaps as the head size, {shape.dqk}, is no multiple of {_HEAD_ALIGNMENT}"
    return ""
