"""One rank's side of a comparison as plain data: what a baseline file holds, and what a worker sends back."""

import dataclasses
from collections.abc import Sequence
from typing import Any, get_args

from tracelens_mcp.engine.analyses.compare.recorded import facts_of, idle_causes_of, leaves_of, tallies_of
from tracelens_mcp.engine.analyses.compare.run import Amount, Facts, Leaf, Place, SpanKind, Tallied, Tally, Whole
from tracelens_mcp.engine.errors import Notice, TraceLensError
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.hardware.catalog import bundled
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.results.base import Model
from tracelens_mcp.engine.scope import Scope
from tracelens_mcp.engine.trace.tables import Interner
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View

MAX_DEPTH = 100
GROUPINGS: tuple[Tallied, ...] = get_args(Tallied)
_BRIEF: tuple[Tallied, ...] = ("category", "kernel_category")

_TallyRow = tuple[str, str, Whole, Whole, Amount | None]
"""Name, then the fields of `Tally`."""
_LeafRow = tuple[
    Whole, str, Whole, str, str, Whole, Whole, Whole, Whole, Amount | None, Amount | None, str | None, bool
]
"""The fields of `Leaf`, with the place and the kernel as indices."""


class Record(Model):
    """Rows are in a fixed order. A brief record has only the categories' tallies, and no leaves."""

    facts: Facts
    idle_causes: dict[str, Whole]
    tallies: dict[Tallied, list[_TallyRow]]
    places: list[tuple[Whole, SpanKind, str]]
    """Numbered from 1. Each names the place around it, which comes earlier; 0 is the top level."""
    kernels: list[str]
    leaves: list[_LeafRow]
    steady: "Record | None"
    """Its steady steps alone, where it has others."""


class StoredRun:
    def __init__(self, record: Record, arch: Arch | None = None) -> None:
        self.facts = record.facts
        self.arch = arch or next((known for known in bundled() if known.name == self.facts.arch), None)
        self._idle_causes = record.idle_causes
        self._tallies = {by: {row[0]: Tally(*row[1:]) for row in rows} for by, rows in record.tallies.items()}
        places: list[Place] = [()]
        for outer, kind, name in record.places:
            places.append((*places[outer][:MAX_DEPTH], (kind, name)))
        self._leaves = [Leaf(places[row[0]], row[1], record.kernels[row[2]], *row[3:]) for row in record.leaves]
        self._steady = StoredRun(record.steady, arch) if record.steady else None

    def idle_causes(self) -> dict[str, int]:
        return self._idle_causes

    def tallies(self, by: Tallied) -> dict[str, Tally]:
        return self._tallies[by]

    def leaves(self) -> list[Leaf]:
        return self._leaves

    def steady(self) -> "StoredRun":
        return self._steady or self


def record_of(trace: Trace, scope: Scope, name: str, notices: Sequence[Notice], brief: bool) -> Record | None:
    """None without GPU time in the scope. `name` and `notices` are the job's."""
    view = View(trace, scope, notices)
    if not view.durations.any():
        return None
    facts, steady = facts_of(view, name), None
    if facts.pace.uneven:
        steady = record_of(trace, dataclasses.replace(scope, step="steady"), name, notices, brief)
    leaves = [] if brief else sorted(leaves_of(view)[0], key=lambda leaf: (leaf.place, leaf.shapes, leaf.kernel))
    prefixes = sorted({leaf.place[:depth] for leaf in leaves for depth in range(len(leaf.place) + 1)})
    places, kernels = {place: index for index, place in enumerate(prefixes)}, Interner[str]()
    rows = [(places[leaf.place], leaf.shapes, kernels[leaf.kernel], *_values(leaf)[3:]) for leaf in leaves]
    return Record(
        facts=facts,
        idle_causes=dict(sorted(idle_causes_of(view).items())),
        tallies={
            by: [(label, *_values(row)) for label, row in sorted(tallies_of(view, by).items())]
            for by in (_BRIEF if brief else GROUPINGS)
        },
        places=[(places[place[:-1]], *place[-1]) for place in prefixes[1:]],
        kernels=list(kernels),
        leaves=rows,
        steady=steady,
    )


def records_of(job: Job, scope: Scope, *, brief: bool) -> dict[int, Record]:
    """By rank, for the ranks that have GPU time in the scope."""
    outcomes = job.map_ranks(record_of, dataclasses.replace(scope, rank=None), job.path.name, tuple(job.notices), brief)
    for outcome in outcomes:
        if isinstance(outcome, TraceLensError) and outcome.code not in ("not_available", "bad_argument"):
            raise outcome
    return {part.rank or 0: each for part, each in zip(job.parts, outcomes, strict=True) if isinstance(each, Record)}


def _values(row: Leaf | Tally) -> list[Any]:
    return [getattr(row, field.name) for field in dataclasses.fields(row)]
