"""The forward pass, with the scaling, masks, dropout, casts and layout copies that a fused kernel does without."""

from collections.abc import Sequence

from tracelens_mcp.engine.analyses.fusion.match import Match, walk
from tracelens_mcp.engine.analyses.fusion.ops import Op, Role
from tracelens_mcp.engine.analyses.fusion.patterns.attention import advice, scores
from tracelens_mcp.engine.costs.attention import AttentionShape
from tracelens_mcp.engine.costs.operands import Operand

_MASKING = ("masked_fill", "where", "add")
_HALF = ("fp16", "bf16")
_MOST_PREPARATIONS = 8  # for each of Q, K and V a cast and a copy, and two scalings
_LARGEST_HEAD = 512
_CAUSAL = "A square mask that the whole batch shares is taken to be causal."
_MISFIT = "The products' recorded shapes do not fit the softmax's: sized from the softmax and the first product."


def is_anchor(op: Op) -> bool:
    generated = scores.generated_softmax(op)
    return op.name in ("softmax", "_softmax", "_safe_softmax", "exp") or bool(generated and "backward" not in generated)


def match(ops: Sequence[Op], at: int) -> Match | None:
    softmax = ops[at]
    named = softmax.mentions("attention", "attn")
    first, second = _product(ops, at, -1, named), _product(ops, at, 1, named)
    if first is None or second is None or softmax.backward or not _normalises_rows(ops, at, second):
        return None
    keys, values = ops[first], ops[second]
    reads = scores.reads_scores(values, softmax)
    fits = reads and scores.writes_scores(keys, softmax)
    shape = scores.attention_shape(softmax, keys.size("K"), values.size("N") if reads else keys.size("K"))
    if not named and (not fits or (shape and max(shape.dqk, shape.dv) > _LARGEST_HEAD)):
        return None

    inner = [index for index in range(first + 1, second) if index == at or _is_inner(ops[index], softmax, shape)]
    before = walk(ops, first, -1, lambda op: _prepares(op, softmax, shape), _MOST_PREPARATIONS)
    after = walk(ops, second, 1, lambda op: _lays_out(op, softmax, values), 1)
    on_scores = [ops[index] for index in inner]
    mask = _mask(on_scores)
    causal = shape is not None and mask is not None and _is_causal(mask, shape)
    mask_bytes = mask.bytes if mask and not causal else 0
    dropout = scores.drops_out(on_scores)
    # Fused kernels accumulate in fp32, so inputs that were widened for the product need not be.
    dtype = next((ops[index].largest.dtype for index in before if ops[index].is_cast), keys.largest.dtype)
    return Match(
        "attention",
        [*before, first, *inner, second, *after],
        softmax.place,
        scores.describe(shape, dtype),
        "high" if fits and (shape or named) else "medium",
        advice.replacement(softmax, on_scores, shape, dtype, masked=mask is not None, causal=causal),
        scores.fused(shape, dtype, backward=False, causal=causal, mask_bytes=mask_bytes, dropout=dropout),
        scores.fused(shape, dtype, backward=True, causal=causal, mask_bytes=mask_bytes, dropout=dropout),
        _MISFIT if not fits else _CAUSAL if causal else None,
        advice.setting(softmax),
    )


def _product(ops: Sequence[Op], at: int, step: int, named: bool) -> int | None:
    """The nearest product in one direction whose shapes fit; failing that, the nearest batched one."""
    fits = scores.writes_scores if step < 0 else scores.reads_scores
    products = [index for index in scores.nearby(ops, at, step) if ops[index].role is Role.PRODUCT]
    batched = [index for index in products if ops[index].name in scores.BATCHED]
    # Plain products around a softmax are as likely a router's or a classifier's, unless the place's name says not.
    plausible = [index for index in products if index in batched or (named and ops[index].cost)]
    return next(iter([index for index in plausible if fits(ops[index], ops[at])] or batched), None)


def _normalises_rows(ops: Sequence[Op], at: int, second: int) -> bool:
    softmax = ops[at]
    if softmax.name == "exp":
        return any(op.name == "sum" and op.covers(softmax.elements) for op in ops[at:second])
    return softmax.role is Role.GENERATED or softmax.operands.integer(1) in (None, -1, len(softmax.largest.dims) - 1)


def _operand_sizes(shape: AttentionShape | None) -> list[int | None]:
    """Elements of Q, K and V."""
    if shape is None:
        return [None]
    return [shape.B * shape.Hq * size for size in (shape.Sq * shape.dqk, shape.Sk * shape.dqk, shape.Sk * shape.dv)]


def _is_inner(op: Op, softmax: Op, shape: AttentionShape | None) -> bool:
    """Work on the scores, or a copy of V. Building a mask or a bias would remain."""
    copies_values = op.role is Role.COPY and not op.is_cast and op.covers(*_operand_sizes(shape))
    return copies_values or (op.role in scores.ON_SCORES and op.covers(softmax.elements))


def _prepares(op: Op, softmax: Op, shape: AttentionShape | None) -> bool:
    """A layout copy, a widening or the scaling of Q, K or V."""
    if not op.covers(*_operand_sizes(shape)) or op.place.module != softmax.place.module:
        return False
    if op.role is Role.COPY:
        return not op.is_cast or op.largest.dtype in _HALF
    return op.name in ("mul", "div") and len(op.inputs) == 1


def _lays_out(op: Op, softmax: Op, values: Op) -> bool:
    """Fused kernels write the heads interleaved, which makes the usual transpose a view."""
    same_module = op.place.module == softmax.place.module
    return op.role is Role.COPY and not op.is_cast and op.covers(values.elements) and same_module


def _mask(on_scores: list[Op]) -> Operand | None:
    for op in on_scores:
        if op.name in _MASKING and len(op.inputs) > 1 and not op.inside("_safe_softmax"):
            return op.inputs[0] if op.name == "where" else min(op.inputs[::-1], key=lambda operand: operand.stored)
        if op.role is Role.GENERATED and (mask := next(filter(lambda each: _spreads(each, op), op.inputs), None)):
            return mask
    return None


def _spreads(operand: Operand, generated: Op) -> bool:
    """Whether a compiled kernel's input is broadcast over the scores, with a value for each key."""
    scores_in = generated.largest
    return operand.stored < scores_in.numel and operand.dims[-1] == scores_in.dims[-1]


def _is_causal(mask: Operand, shape: AttentionShape) -> bool:
    """Padding differs between sequences. With one sequence, a mask with a batch dimension could be either."""
    shared = mask.stored == shape.Sq * shape.Sk and (shape.B > 1 or len(mask.dims) == 2)
    return shared and shape.Sq == shape.Sk > 1
