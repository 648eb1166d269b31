"""What a fusion finding says."""

from tracelens_mcp.engine.analyses.fusion import Candidate
from tracelens_mcp.engine.analyses.fusion.ops import Role
from tracelens_mcp.engine.analyses.fusion.summary import steps_of
from tracelens_mcp.engine.findings.finding import Case, Saving
from tracelens_mcp.engine.results.fusion_candidates import PatternName
from tracelens_mcp.engine.text import duration, percent, plural, shorten, size

_HEADINGS: dict[PatternName, tuple[str, str]] = {
    "attention": ("unfused_attention", "Unfused attention"),
    "rms_norm": ("unfused_norm", "RMSNorm written as separate ops"),
    "layer_norm": ("unfused_norm", "LayerNorm written as separate ops"),
    "l2_norm": ("unfused_norm", "L2 normalisation as separate ops"),
    "rope": ("unfused_rope", "Rotary embedding written as separate ops"),
    "activation": ("unfused_activation", "Activation written as separate ops"),
    "gated_activation": ("unfused_activation", "Unfused gated activation"),
    "gemm_epilogue": ("gemm_epilogue", "Separate pass over a GEMM's output"),
    "elementwise_chain": ("elementwise_chain", "Chain of elementwise ops"),
    "optimizer": ("unfused_optimizer", "Unfused Adam update"),
}


def heading(main: Candidate) -> tuple[str, str]:
    """The finding's kind and title."""
    kind, title = _HEADINGS[main.match.pattern]
    module = main.match.place.module
    return kind, f"{title} in {shorten(module, 50)}" if module else title


def insight(case: Case, main: Candidate, candidates: list[Candidate], time_us: float, saving: Saving | None) -> str:
    calls = sum(candidate.count for candidate in candidates if not candidate.backward)
    with_backward = " and their backward passes" if any(candidate.backward for candidate in candidates) else ""
    fused = f"; fused, about {duration(time_us - saving.mid_us)}" if saving else ""
    total = f"{plural(calls, 'instance')}{with_backward}: {duration(time_us)}, {percent(case.share_pct(time_us))}"
    one = f"Each runs as {plural(len(main.example), 'kernel')} ({steps_of(main)}){_traffic(main)}."
    return f"{total} of the time{fused}. {one}"


def action(main: Candidate) -> str:
    match = main.match
    where = f"In {match.place.describe()}, replace" if match.place.known else "Replace"
    what = "the update" if match.pattern == "optimizer" else shorten(steps_of(main), 70)
    shape = f" [{shorten(match.shape, 70)}]" if match.shape else ""
    edit = f"{where} {what}{shape} with {match.replacement}."
    if match.setting is None:
        return edit
    return f"{match.setting} Failing that: {edit[0].lower()}{edit[1:]}"


def identification(main: Candidate, candidates: list[Candidate]) -> str:
    basis = "names and shapes" if main.match.shape else "names"
    parts = [
        f"{'backward' if candidate.backward else 'forward'}, {shorten(candidate.match.shape or 'no shapes')}: "
        f"{plural(candidate.count, 'instance')}, {duration(candidate.time_ns / 1000)}"
        for candidate in candidates[:4]
    ]
    more = f"; and {len(candidates) - 4} more" if len(candidates) > 4 else ""
    return (
        f"Matched by the order, {basis} of the ops; backward work through autograd's links. "
        f"Kernel time by shape: {'; '.join(parts)}{more}. The table is one instance of the longest forward one."
    )


def why_unscored(case: Case, main: Candidate) -> str:
    if main.fused.cost is None:
        return "No saving is estimated without shapes. Record with record_shapes=True."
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
