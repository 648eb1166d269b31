"""What a fusion finding says."""

from typing import NamedTuple

from tracelens_mcp.engine.analyses.fusion import Candidate
from tracelens_mcp.engine.analyses.fusion.ops import Role
from tracelens_mcp.engine.findings.finding import Case, Saving
from tracelens_mcp.engine.results.fusion_candidates import PatternName
from tracelens_mcp.engine.text import duration, percent, plural, shorten, size

_FORMS_LISTED = 4


class _Words(NamedTuple):
    kind: str
    title: str
    subject: str | None = None
    """What an action calls it; by default, its ops."""


_WORDS: dict[PatternName, _Words] = {
    "attention": _Words("unfused_attention", "Unfused attention", "the two products and the softmax between them"),
    "rms_norm": _Words("unfused_norm", "Hand-written RMSNorm", "the norm"),
    "layer_norm": _Words("unfused_norm", "Hand-written LayerNorm", "the norm"),
    "l2_norm": _Words("unfused_norm", "Unfused L2 normalisation", "the normalisation"),
    "rope": _Words("unfused_rope", "Unfused rotary embedding", "the rotation"),
    "activation": _Words("unfused_activation", "Hand-written activation"),
    "gated_activation": _Words("unfused_activation", "Unfused gated activation"),
    "gemm_epilogue": _Words("gemm_epilogue", "Separate pass over a GEMM's output"),
    "elementwise_chain": _Words("elementwise_chain", "Chain of elementwise ops"),
    "optimizer": _Words("unfused_optimizer", "Unfused Adam update", "the update"),
}


def heading(main: Candidate) -> tuple[str, str]:
    """The finding's kind and title."""
    words, module = _WORDS[main.match.pattern], main.match.place.module
    return words.kind, f"{words.title} in {shorten(module, 50)}" if module else words.title


def insight(case: Case, main: Candidate, candidates: list[Candidate], time_us: float, saving: Saving | None) -> str:
    alike = [candidate for candidate in candidates if candidate.backward == main.backward]
    instances = plural(sum(candidate.count for candidate in alike), "instance")
    if len(alike) < len(candidates):
        instances += ", with the backward pass"
    elif main.backward:
        instances += " of the backward pass"
    fused = f"; fused, about {duration(time_us - saving.mid_us)}" if saving else ""
    which = "Each" if len(alike) == 1 else f"The costliest form ({main.count:,} of them)"
    return (
        f"{instances}: {duration(time_us)}, {percent(case.share_pct(time_us))} of the time{fused}. "
        f"{which} runs as {plural(len(main.example), 'kernel')} ({main.steps}){_traffic(main)}."
    )


def action(main: Candidate) -> str:
    match = main.match
    where = f"in {match.place.describe()}, " if match.place.known else ""
    subject = _WORDS[match.pattern].subject or shorten(main.steps, 70)
    shape = f" [{shorten(match.shape, 70)}]" if match.shape else ""
    edit = f"{where}replace {subject}{shape} with {match.replacement}."
    return f"{match.setting} If the model lacks that, {edit}" if match.setting else edit[0].upper() + edit[1:]


def identification(main: Candidate, candidates: list[Candidate]) -> str:
    basis = "order, names and shapes" if main.match.shape else "order and names"
    forms = [
        f"{'backward' if candidate.backward else 'forward'}, {shorten(candidate.match.shape or 'no shapes')}: "
        f"{plural(candidate.count, 'instance')}, {duration(candidate.time_ns / 1000)}"
        for candidate in candidates[:_FORMS_LISTED]
    ]
    more = f"; and {len(rest)} more" if (rest := candidates[_FORMS_LISTED:]) else ""
    return (
        f"Matched by the {basis} of the ops. Kernel time: {'; '.join(forms)}{more}. "
        f"The table shows one {'backward' if main.backward else 'forward'} instance of the costliest form."
    )


def why_unscored(case: Case, main: Candidate) -> str:
    if not any(op.operands for op in main.ops):
        return "No saving is estimated without shapes. Record with record_shapes=True."
    if main.fused.cost is None:
        return "No saving is estimated: the scope cuts these calls, or their recorded arguments do not tell the work."
    if case.arch is None:
        return "No saving is estimated without a GPU model. Pass `arch`."
    return f"No saving is estimated: {case.arch.name} has no known rate for {main.fused.cost.math}."


def _traffic(main: Candidate) -> str:
    if main.fused.cost is None or not all(op.cost for op in main.ops):
        return ""
    moved = sum(op.cost.bytes for op in main.ops if op.cost)
    scores = next((op.largest.bytes for op in main.ops if op.role is Role.SOFTMAX), None)
    if scores:
        return f", passing {size(scores)} of scores through memory"
    return f", moving {size(moved)} where {size(main.fused.cost.bytes)} would do"
