"""Attention written out: a product, a softmax over its scores, and a second product."""

from collections.abc import Sequence
from math import prod

from tracelens_mcp.engine.analyses.fusion.match import AroundAnchor, Fused, Match, walk
from tracelens_mcp.engine.analyses.fusion.ops import STREAMING, Op, Role
from tracelens_mcp.engine.costs.attention import AttentionShape, attention_cost
from tracelens_mcp.engine.costs.operands import Operand

_BATCHED = ("bmm", "baddbmm")
_DROPOUT = ("native_dropout", "_fused_dropout", "bernoulli")
_MASKING = ("masked_fill", "where", "add")
_HALF = ("fp16", "bf16")
_MOST_PREPARATIONS = 7  # a cast and a copy each for Q, K and V, and a scale
_LARGEST_HEAD = 512
_CAUSAL = "A square mask that the whole batch shares is taken to be causal."
_MISFIT = "The products' recorded shapes do not fit the softmax's: sized from the softmax and the first product."


def _is_anchor(op: Op) -> bool:
    return op.name in ("softmax", "_softmax", "_safe_softmax", "exp")


def _match(ops: Sequence[Op], at: int) -> Match | None:
    softmax = ops[at]
    named = softmax.mentions("attention", "attn")
    first, second = _product(ops, at, -1, named), _product(ops, at, 1, named)
    if first is None or second is None or not _normalises_rows(ops, at, second):
        return None
    scores, mix = ops[first], ops[second]
    fits = _scores_fit(scores, softmax) and _values_fit(mix, softmax)
    shape = _shape(scores, softmax, mix)
    if not (fits or named) or (shape and max(shape.dqk, shape.dv) > _LARGEST_HEAD and not named):
        return None

    inner = [index for index in range(first + 1, second) if index == at or _is_inner(ops[index], softmax, shape)]
    before = walk(ops, first, -1, lambda op: _prepares(op, softmax, shape), _MOST_PREPARATIONS)
    after = walk(ops, second, 1, lambda op: _lays_out(op, softmax, mix), 1)
    on_scores = [ops[index] for index in inner]
    mask = _mask(on_scores, softmax)
    causal = shape is not None and mask is not None and _is_causal(mask, shape)
    dtype = _dtype(scores, [ops[index] for index in before])
    return Match(
        "attention",
        [*before, first, *inner, second, *after],
        softmax.place,
        _describe(shape, dtype),
        "high" if fits and (shape or named) else "medium",
        _replacement(on_scores, mask, causal, dtype),
        _fused(shape, dtype, mask, causal, backward=False),
        _fused(shape, dtype, mask, causal, backward=True),
        _MISFIT if not fits else _CAUSAL if causal else None,
        _setting(softmax, shape, dtype),
    )


def _product(ops: Sequence[Op], at: int, step: int, named: bool) -> int | None:
    """The nearest product in one direction whose shapes fit; failing that, the nearest batched one."""
    fits = _scores_fit if step < 0 else _values_fit
    passed = walk(ops, at, step, lambda op: op.call is not None and not _ends_search(op), len(ops))[::step]
    # A plain product around a softmax is as likely a router or a classifier, unless the place's name says otherwise.
    products = [
        index
        for index in passed
        if ops[index].name in _BATCHED or (named and ops[index].role is Role.PRODUCT and ops[index].cost)
    ]
    fitting = [index for index in products if fits(ops[index], ops[at])]
    return next(iter(fitting or [index for index in products if ops[index].name in _BATCHED]), None)


def _ends_search(op: Op) -> bool:
    """Position biases come from look-ups and small products, so those may lie in between."""
    return op.role not in {*STREAMING, Role.PRODUCT} and op.category not in ("indexing", "embedding")


def _normalises_rows(ops: Sequence[Op], at: int, second: int) -> bool:
    softmax = ops[at]
    if softmax.name == "exp":
        return any(op.name == "sum" and op.covers(softmax.elements) for op in ops[at:second])
    return softmax.operands.integer(1) in (None, -1, len(softmax.largest.dims) - 1)


def _scores_fit(product: Op, softmax: Op) -> bool:
    if not (product.cost and softmax.inputs):
        return True
    return product.elements == softmax.elements and product.size("N") == softmax.largest.dims[-1]


def _values_fit(product: Op, softmax: Op) -> bool:
    if not (product.cost and softmax.inputs):
        return True
    return prod(map(product.size, "BMK")) == softmax.elements and product.size("K") == softmax.largest.dims[-1]


def _shape(scores: Op, softmax: Op, mix: Op) -> AttentionShape | None:
    dims = softmax.largest.dims
    if not (scores.size("K") and mix.size("N") and len(dims) > 1 and all(dims)):
        return None
    batch, heads = (dims[0], prod(dims[1:-2])) if len(dims) > 3 else (1, prod(dims[:-2]))
    width = scores.size("K")
    value_width = mix.size("N") if _values_fit(mix, softmax) else width
    return AttentionShape(batch, heads, heads, dims[-2], dims[-1], width, value_width)


def _operand_sizes(shape: AttentionShape | None) -> tuple[int | None, ...]:
    """Elements of Q, K and V."""
    if shape is None:
        return (None,)
    return tuple(
        shape.B * shape.Hq * size for size in (shape.Sq * shape.dqk, shape.Sk * shape.dqk, shape.Sk * shape.dv)
    )


def _is_inner(op: Op, softmax: Op, shape: AttentionShape | None) -> bool:
    """Work on the scores, or a copy of V. Building a mask or a bias would remain."""
    if op.role not in STREAMING:
        return False
    return op.covers(softmax.elements) or (
        op.role is Role.COPY and not op.is_cast and op.covers(*_operand_sizes(shape))
    )


def _prepares(op: Op, softmax: Op, shape: AttentionShape | None) -> bool:
    """A layout copy, a widening or the scaling of Q, K or V."""
    if not op.covers(*_operand_sizes(shape)) or op.place.module != softmax.place.module:
        return False
    if op.role is Role.COPY:
        return not op.is_cast or op.largest.dtype in _HALF
    return op.name in ("mul", "div") and len(op.inputs) == 1


def _lays_out(op: Op, softmax: Op, mix: Op) -> bool:
    """Fused kernels write the heads interleaved, which makes the usual transpose a view."""
    in_place = op.place.module == softmax.place.module
    return op.role is Role.COPY and not op.is_cast and op.covers(mix.elements) and in_place


def _dtype(scores: Op, before: list[Op]) -> str | None:
    """Fused kernels accumulate in fp32, so inputs that were widened for the product need not be."""
    return next((op.largest.dtype for op in before if op.is_cast), scores.largest.dtype)


def _mask(on_scores: list[Op], softmax: Op) -> Operand | None:
    for op in on_scores:
        if op.name in _MASKING and len(op.inputs) > 1 and not op.inside("_safe_softmax"):
            return op.inputs[0] if op.name == "where" else min(op.inputs[::-1], key=lambda operand: operand.stored)
    return None


def _is_causal(mask: Operand, shape: AttentionShape) -> bool:
    """Padding differs between sequences. With one sequence, a mask with a batch dimension could be either."""
    shared = mask.stored == shape.Sq * shape.Sk and (shape.B > 1 or len(mask.dims) == 2)
    return shared and shape.Sq == shape.Sk > 1


def _fused(
    shape: AttentionShape | None, dtype: str | None, mask: Operand | None, causal: bool, *, backward: bool
) -> Fused:
    category = "sdpa_bwd" if backward else "sdpa_fwd"
    if shape is None or dtype is None:
        return Fused(category, None)
    bias_bytes = mask.bytes if mask and not causal else 0
    return Fused(category, attention_cost(shape, dtype, causal=causal, backward=backward, bias_bytes=bias_bytes))


def _describe(shape: AttentionShape | None, dtype: str | None) -> str | None:
    if shape is None:
        return None
    batch = f"batch {shape.B}, " if shape.B > 1 else ""
    return f"{batch}{shape.Hq} heads of {shape.dqk}, {shape.Sq}x{shape.Sk} scores, {dtype}"


def _replacement(on_scores: list[Op], mask: Operand | None, causal: bool, dtype: str | None) -> str:
    if any(op.name == "tanh" for op in on_scores):
        return "flex_attention under torch.compile, with the tanh cap on the scores as its score_mod"
    masked = mask is not None or any(op.name == "masked_fill" for op in on_scores)
    arguments = ["q, k, v", *(["is_causal=True"] if causal else ["attn_mask=mask"] if masked else [])]
    arguments += ["dropout_p=p"] if any(op.name in _DROPOUT for op in on_scores) else []
    note = " (its flash kernels need bf16 or fp16)" if dtype == "fp32" else ""
    return f"F.scaled_dot_product_attention({', '.join(arguments)}){note}"


def _setting(softmax: Op, shape: AttentionShape | None, dtype: str | None) -> str | None:
    if softmax.inside("_attention_math"):
        return (
            f"scaled_dot_product_attention fell back to its math backend{_fallback_cause(shape, dtype)}. Call it under "
            "torch.nn.attention.sdpa_kernel([FLASH_ATTENTION, EFFICIENT_ATTENTION]) to have each refusal explained."
        )
    if softmax.place.module == "MultiheadAttention":
        return "Call nn.MultiheadAttention with need_weights=False, which lets it use fused attention."
    if softmax.place.in_transformers:
        return 'Load the model with attn_implementation="sdpa", and without output_attentions.'
    return None


def _fallback_cause(shape: AttentionShape | None, dtype: str | None) -> str:
    if dtype == "fp64":
        return ", as no fused kernel takes fp64"
    return f", perhaps as the head size, {shape.dqk}, is no multiple of 8" if shape and shape.dqk % 8 else ""


PATTERN = AroundAnchor(_is_anchor, 24, _match)
