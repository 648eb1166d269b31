"""Why a copy is slow, and how to do without it: casts, changes of layout and concatenation."""

from tracelens_mcp.engine.costs.dtypes import SIZES
from tracelens_mcp.engine.costs.operands import Operand
from tracelens_mcp.engine.findings.compute.causes.settings import compile_it
from tracelens_mcp.engine.findings.compute.diagnosis import Diagnose, Diagnosis
from tracelens_mcp.engine.findings.compute.work import Work
from tracelens_mcp.engine.text import plural

NOT_VECTORISED = (
    "PyTorch uses wide loads only when all operands are dense and have one shape and type. Otherwise it works out "
    "each element's address, and loads it alone."
)
DENSE_ONCE = (
    "call .contiguous() once, where the tensor is transposed or sliced: elementwise ops pass a transposed layout on, "
    "so every later reader pays for it again"
)
_ASKS_FOR_A_COPY = {
    f"aten::{op}" for op in ("clone", "contiguous", "reshape", "reshape_as", "flatten", "to", "_to_copy")
}


def cast(work: Work) -> Diagnosis | None:
    target, source = work.operands.at(0), work.operands.at(1)
    if work.unit.name != "aten::copy_" or not source.dtype or not target.dtype or source.dtype == target.dtype:
        return None
    shorter = min(source.type, target.type, key=SIZES.__getitem__)
    return Diagnosis(
        "dtype casts",
        f"It only casts {source.dtype} to {target.dtype}.",
        f"{compile_it(work, ', which folds the cast into the kernel beside it')}, or keep the tensor in {shorter} on "
        "both sides if accuracy allows.",
        "A cast on its own is a full read and write that computes nothing.",
    )


def expansion(work: Work) -> Diagnosis | None:
    source = work.operands.at(1)
    if work.unit.name != "aten::copy_" or not source.dims or source.stored == source.numel:
        return None
    if "repeat_kv" in (work.source or ""):
        fix = "drop the repeat, and call scaled_dot_product_attention with enable_gqa=True"
    elif work.is_backward:
        fix = "compile the sum or mean that this gradient comes from together with the code before it"
    else:
        fix = f"let its reader broadcast the small tensor, or {compile_it(work)}"
    return Diagnosis(
        "copies that write out a broadcast",
        f"It repeats {plural(source.stored, 'value')} to fill {source.numel:,}.",
        f"{fix}.",
        NOT_VECTORISED,
    )


def layout_copy(work: Work) -> Diagnosis | None:
    loose = [operand for operand in work.operands[:2] if not operand.is_contiguous]
    if work.unit.name != "aten::copy_" or not loose:
        return None
    view = loose[-1]
    if len(view.dims) == 4 and view.strides and view.strides[1] == 1 and view.is_dense:
        return Diagnosis(
            "copies between memory formats",
            f"It copies to or from strides {view.strides}, which are those of channels_last.",
            "keep one memory format from the data loader to the last convolution.",
            NOT_VECTORISED,
        )
    if not work.is_backward and (reader := _op_that_needs_it(work)):
        return _copy_for(reader, view, work)
    return Diagnosis(
        "copies that only change the layout",
        f"It copies a view with strides {view.strides}, as .contiguous() or a reshape after a transpose does.",
        f"{compile_it(work, ', which writes this gradient in the layout that its reader needs')}."
        if work.is_backward
        else f"pass the view on as it is, if its reader is a matmul or fused attention, or {compile_it(work)}.",
        NOT_VECTORISED,
    )


def concatenation(work: Work) -> Diagnosis | None:
    if not work.runs("CatArrayBatchedCopy"):
        return None
    parts = work.operands.at(0).items
    if "transformers/cache_utils.py" in (work.source or "") and parts:
        return _growing_cache(is_empty=parts[0].numel == 0)
    loose = sum(not part.is_contiguous for part in parts)
    views = f". With {plural(loose, 'strided view')} among them, the vectorised kernel cannot run" if loose else ""
    return Diagnosis(
        "concatenation",
        f"It only copies {plural(len(parts), 'tensor') if parts else 'tensors'} into one{views}.",
        f"{compile_it(work, ', which writes this gradient of a split or an unbind in place')}."
        if work.is_backward
        else f"have the producers write into slices of one buffer, or {compile_it(work, ', which does so')}.",
        "A concatenation computes nothing, and its general kernel works out an address for every element.",
    )


CAUSES: tuple[Diagnose, ...] = (cast, expansion, layout_copy, concatenation)


def _op_that_needs_it(work: Work) -> str | None:
    """The op that copies its own input, where the program did not ask for the copy."""
    caller = next((op for op in work.callers if op not in _ASKS_FOR_A_COPY), "")
    is_of_input = work.operands.at(0).is_contiguous and work.callers[:1] == ["aten::clone"]
    return caller if is_of_input and caller.startswith("aten::") else None


def _copy_for(reader: str, view: Operand, work: Work) -> Diagnosis:
    if reader in ("aten::matmul", "aten::einsum"):
        fix = f"if this is attention, call scaled_dot_product_attention, which takes views; or {compile_it(work)}"
    else:
        fix = DENSE_ONCE
    return Diagnosis(
        "ops that copy a strided input first",
        f"{reader} cannot read a view with strides {view.strides}, so it makes this copy.",
        f"{fix}.",
        NOT_VECTORISED,
    )


def _growing_cache(*, is_empty: bool) -> Diagnosis:
    return Diagnosis(
        "a KV cache that grows by concatenation",
        f"It copies the keys or values into {'an empty' if is_empty else 'a longer'} cache.",
        "pass use_cache=False, unless more tokens are generated from this cache, which they are not in training."
        if is_empty
        else 'pass cache_implementation="static" to generate, which writes each token in place.',
        "Each update allocates a new cache and copies all of it.",
    )
