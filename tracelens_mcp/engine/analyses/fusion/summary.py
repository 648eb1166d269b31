"""The candidates as a result."""

from tracelens_mcp.engine.analyses.fusion.candidates import Candidate, candidates_of
from tracelens_mcp.engine.analyses.gpu_model import arch_for
from tracelens_mcp.engine.analyses.owners import example_id
from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.results.base import ALL_ROWS, Page
from tracelens_mcp.engine.results.fusion_candidates import FusionCandidates, FusionRow, PatternName
from tracelens_mcp.engine.text import NAME_WIDTH, shorten
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.view import View


def fusion_candidates(
    view: View, arch: Arch | None = None, page: Page = ALL_ROWS, *, pattern: PatternName | None = None
) -> FusionCandidates:
    arch, notices = arch_for(view, arch)
    chosen = [candidate for candidate in candidates_of(view) if pattern in (None, candidate.match.pattern)]
    ranked = sorted(((candidate.saving_us(arch), candidate) for candidate in chosen), key=_rank)
    savings = [saving for saving, _ in ranked if saving is not None]
    shown = [candidate for _, candidate in page.of(ranked)]
    return FusionCandidates(
        arch=arch.name if arch else None,
        time_us=sum(candidate.time_ns for candidate in chosen) / 1000,
        saving_us=sum(savings) if savings or not chosen else None,
        assumptions=tuple(dict.fromkeys(filter(None, (candidate.match.assumption for candidate in shown)))),
        rows=[_row(view, candidate, arch) for candidate in shown],
        **page.fields(len(chosen)),
        scope=view.covered(),
        warnings=[*view.notices, *notices, *_notices(view, chosen)],
        next="findings ranks these among other fixes, with what each saves end to end.",
    )


def steps_of(candidate: Candidate) -> str:
    """The ops of one instance, such as "bmm, mul, softmax, bmm"."""
    return shorten(", ".join(op.label.lstrip("_") for op in candidate.ops), NAME_WIDTH)


def _rank(scored: tuple[float | None, Candidate]) -> tuple[bool, float]:
    saving, _ = scored
    return not saving, -(saving or 0)


def _row(view: View, candidate: Candidate, arch: Arch | None) -> FusionRow:
    match = candidate.match
    longest = max((event for event, _ in candidate.example), key=lambda event: view.durations[event])
    return FusionRow(
        pattern=match.pattern,
        backward=candidate.backward,
        category=candidate.fused.category,
        ops=steps_of(candidate),
        kernels=len(candidate.example),
        shape=match.shape and shorten(match.shape),
        count=candidate.count,
        time_us=candidate.time_ns / 1000,
        fused_us=candidate.fused_us(arch),
        saving_us=candidate.saving_us(arch),
        confidence=match.confidence,
        module=match.place.module and shorten(match.place.module),
        source=match.place.source and shorten(match.place.source, NAME_WIDTH),
        replacement=match.replacement,
        example_id=example_id(view, longest),
    )


def _notices(view: View, candidates: list[Candidate]) -> list[Notice]:
    if len(view) and not view.trace.has(HostKind.OP):
        return [Notice("not_recorded", "This trace has no ops to match patterns on. Record it with torch.profiler.")]
    notices = []
    if any(not op.operands for candidate in candidates for op in candidate.ops):
        message = "Without shapes, ops are matched by name alone and savings are null. Record with record_shapes=True."
        notices.append(Notice("not_recorded", message))
    if candidates and not any(candidate.match.place.known for candidate in candidates):
        notices.append(Notice("not_recorded", "To see modules and source lines, record with with_stack=True."))
    return notices
