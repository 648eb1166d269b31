"""One finding for each change to the code: a pattern at one place, in all its shapes, forward and backward."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.fusion import Candidate, candidates_of
from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.findings.finding import Case, DataTable, Evidence, Finding, Saving
from tracelens_mcp.engine.findings.fusion import wording
from tracelens_mcp.engine.text import KERNEL_WIDTH, shorten
from tracelens_mcp.engine.trace.columns import Floats

# The less sure a match is, the more it must promise before it takes a reader's time.
_FLOOR_PCT = {"high": 0.0, "medium": 2.0, "low": 5.0}


@dataclass(frozen=True)
class _Change:
    candidates: list[Candidate]
    """Longest first."""

    @property
    def main(self) -> Candidate:
        return next((candidate for candidate in self.candidates if not candidate.backward), self.candidates[0])


def unfused_work(case: Case) -> Iterator[Finding]:
    for change in _changes(case):
        saving = _saving(case, change.candidates)
        confidence = change.main.match.confidence
        if saving is None and confidence == "low":
            continue
        if saving is None or case.workload_pct(saving.mid_us) >= _FLOOR_PCT[confidence]:
            yield _finding(case, change, saving)


def _changes(case: Case) -> list[_Change]:
    """Instances that fusing would not speed up are left to the compute rules."""
    grouped = defaultdict(list)
    for candidate in candidates_of(case.view):
        match, saving_us = candidate.match, candidate.saving_us(case.arch)
        if saving_us != 0:
            grouped[match.pattern, match.place, _variant(candidate), saving_us is None].append(candidate)
    return [_Change(candidates) for candidates in grouped.values()]


def _variant(candidate: Candidate) -> object:
    """What tells two changes at one place apart: chains and epilogues differ in more than their shapes."""
    match = candidate.match
    if match.pattern == "elementwise_chain":
        return match.place.known or (match.shape, len(match.members))
    return match.replacement if match.pattern == "gemm_epilogue" else None


def _saving(case: Case, candidates: list[Candidate]) -> Saving | None:
    """Each candidate saves the same share of its unclaimed time as of its kernels' time."""
    mid_us = high_us = 0.0
    for candidate in candidates:
        realistic, best = candidate.saving_us(case.arch), candidate.best_saving_us(case.arch)
        if realistic is None:
            return None
        unclaimed = case.unclaimed_us(candidate.events) / (candidate.time_ns / 1000)
        mid_us += realistic * unclaimed
        high_us += max(best or 0, realistic) * unclaimed
    return Saving(mid_us, high_us)


def _finding(case: Case, change: _Change, saving: Saving | None) -> Finding:
    main, candidates = change.main, change.candidates
    events = np.concatenate([candidate.events for candidate in candidates])
    time_us = case.unclaimed_us(events)
    kind, title = wording.heading(main)
    return Finding(
        tier="fusion",
        kind=kind,
        category=main.fused.category,
        title=title,
        insight=wording.insight(case, main, candidates, time_us, saving),
        action=wording.action(main),
        time_us=time_us,
        saving=saving,
        evidence=[Evidence("fusion_candidates", {"pattern": main.match.pattern}), _by_place(main)],
        identification=wording.identification(main, candidates),
        data=_kernels(case, main),
        remedy=Remedy(events, _factors(case, candidates)) if saving else None,
        events=events,
        caveat=main.match.assumption if saving else wording.why_unscored(case, main),
        confidence=main.match.confidence,
        modelled_kernels=(sum(op.cost is not None for _, op in main.example), len(main.example)),
    )


def _factors(case: Case, candidates: list[Candidate]) -> Floats:
    left = [1 - 1000 * (candidate.saving_us(case.arch) or 0) / candidate.time_ns for candidate in candidates]
    return np.repeat(np.maximum(left, 0), [len(candidate.events) for candidate in candidates])


def _by_place(candidate: Candidate) -> Evidence:
    place = candidate.match.place
    return Evidence("top_ops", {"by": "module" if place.module else "source" if place.source else "shape"})


def _kernels(case: Case, candidate: Candidate) -> DataTable:
    """Of one instance."""
    view = case.view
    rows = [
        (
            shorten(view.trace.gpu_name(int(view.rows[event])), KERNEL_WIDTH),
            f"{op.category} ({op.label})",
            int(view.durations[event]) / 1000,
            op.cost is not None,
        )
        for event, op in candidate.example
    ]
    return DataTable(("Kernel", "Type", "Duration (us)", "Perf model"), rows)
