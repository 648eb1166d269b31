"""The baseline file: one side of a comparison, small enough to commit.

Every later release must open every earlier version. To change a stored type in `run.py`, raise `VERSION` and convert
older documents in `read_baseline`.
"""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any, Self, get_args

import pydantic

from tracelens_mcp.engine.analyses.compare.fairness import lost_events
from tracelens_mcp.engine.analyses.compare.recorded import RecordedRun
from tracelens_mcp.engine.analyses.compare.run import Amount, Facts, Leaf, Place, Run, SpanKind, Tallied, Tally, Whole
from tracelens_mcp.engine.errors import Notice, TraceLensError
from tracelens_mcp.engine.files import Destination
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.hardware.catalog import bundled
from tracelens_mcp.engine.limits import BASELINE_BYTES
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.results.base import Model
from tracelens_mcp.engine.text import shorten
from tracelens_mcp.engine.trace.tables import Interner
from tracelens_mcp.engine.trace.view import View

FORMAT_KEY = "tracelens_baseline"
VERSION = 1
MAX_DEPTH = 100
_HEADER = re.compile(rf'"{FORMAT_KEY}"\s*:\s*(\d{{1,9}})')
_SNIFFED_BYTES = 4096
_GROUPINGS: tuple[Tallied, ...] = get_args(Tallied)

_TallyRow = tuple[str, str, Whole, Whole, Amount | None]
"""Name, then the fields of `Tally`."""
_LeafRow = tuple[Whole, str, Whole, str, str, Whole, Whole, Whole, Whole, Amount | None, Amount | None, str | None]
"""The fields of `Leaf`, with the place and the kernel as indices."""


class _Document(Model):
    tracelens_baseline: int
    facts: Facts
    idle_causes: dict[str, Whole]
    tallies: dict[Tallied, list[_TallyRow]]
    places: list[tuple[Whole, SpanKind, str]]
    """Numbered from 1. Each names the place around it, which comes earlier; 0 is the top level."""
    kernels: list[str]
    leaves: list[_LeafRow]


class Baseline:
    def __init__(self, path: Path, document: _Document, arch: Arch | None) -> None:
        self.path = path
        self.facts = document.facts
        self.arch = arch or next((known for known in bundled() if known.name == self.facts.arch), None)
        self._idle_causes = document.idle_causes
        self._tallies = {by: {row[0]: Tally(*row[1:]) for row in document.tallies[by]} for by in _GROUPINGS}
        places: list[Place] = [()]
        for outer, kind, name in document.places:
            places.append((*places[outer][:MAX_DEPTH], (kind, name)))
        self._leaves = [Leaf(places[row[0]], row[1], document.kernels[row[2]], *row[3:]) for row in document.leaves]

    def idle_causes(self) -> dict[str, int]:
        return self._idle_causes

    def tallies(self, by: Tallied) -> dict[str, Tally]:
        return self._tallies[by]

    def leaves(self) -> list[Leaf]:
        return self._leaves

    def steady(self) -> Self:
        return self


def is_baseline(path: Path) -> bool:
    """The key is looked for at both ends, since a formatter that sorts keys moves it last."""
    try:
        with path.open("rb") as file:
            start = file.read(_SNIFFED_BYTES)
            file.seek(max(0, path.stat().st_size - _SNIFFED_BYTES))
            ends = (start + file.read(_SNIFFED_BYTES)).replace(b"\0", b"").decode("latin-1")  # UTF-16 has the zeros
    except OSError:
        return False
    return '"traceEvents"' not in ends and _HEADER.search(ends) is not None


def read_baseline(path: Path, arch: Arch | None = None) -> Baseline:
    if path.stat().st_size > BASELINE_BYTES.value:
        raise BASELINE_BYTES.exceeded(str(path))
    raw = path.read_bytes()
    content = raw.decode(json.detect_encoding(raw), "replace")
    if (header := _HEADER.search(content)) and int(header[1]) > VERSION:
        raise TraceLensError(
            "unsupported_format",
            f"{path} is a version {int(header[1])} baseline, and this release reads up to version {VERSION}. "
            "Upgrade tracelens-mcp, or save the baseline again with this release.",
        )
    try:
        baseline = Baseline(path, _Document.model_validate_json(content), arch)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise _damaged(path, " ".join([".".join(map(str, first["loc"])), first["msg"]]).strip()) from None
    except (KeyError, IndexError):
        raise _damaged(path, "a table or a row that others refer to is missing") from None
    if not _adds_up(baseline):
        raise _damaged(path, "its rows do not add up to its totals")
    return baseline


def save_baseline(job: Job, view: View, output: Path | str, destination: Destination) -> tuple[Path, list[Notice]]:
    """The file, and what would weaken comparisons with it."""
    run = RecordedRun(job, view)
    if lost := lost_events(run.facts):
        raise TraceLensError("corrupt_trace", f"A trace that lost events is no baseline. {lost.message}")
    notices = list(run.facts.notices)
    if run.facts.pace.uneven:
        notices.append(Notice("unsteady_steps", "It includes warm-up or cut steps. Save it with step=steady."))
    if not run.facts.pace.freedom:
        notices.append(Notice("noise_unknown", "It has under two steps, so comparisons with it cannot tell noise."))
    return destination.write(output, _text(run).encode("ascii")), notices


def _text(run: Run) -> str:
    """One row a line, in a fixed order and with no date, so that it reads well in a diff."""
    leaves, kernels = sorted(run.leaves(), key=lambda leaf: (leaf.place, leaf.shapes, leaf.kernel)), Interner[str]()
    prefixes = sorted({leaf.place[:depth] for leaf in leaves for depth in range(len(leaf.place) + 1)})
    places = {place: index for index, place in enumerate(prefixes)}
    rows = [(places[leaf.place], leaf.shapes, kernels[leaf.kernel], *_values(leaf)[3:]) for leaf in leaves]
    tallies = {by: [(name, *_values(row)) for name, row in sorted(run.tallies(by).items())] for by in _GROUPINGS}
    facts = run.facts.model_copy(update={"notices": [_without_folders(notice) for notice in run.facts.notices]})
    document = {
        FORMAT_KEY: VERSION,
        "facts": facts.model_dump(mode="json"),
        "idle_causes": dict(sorted(run.idle_causes().items())),
        "tallies": tallies,
        "places": [(places[place[:-1]], *place[-1]) for place in prefixes[1:]],
        "kernels": list(kernels),
        "leaves": rows,
    }
    return _laid_out(document) + "\n"


def _values(row: Leaf | Tally) -> list[Any]:
    return [getattr(row, field.name) for field in dataclasses.fields(row)]


def _without_folders(notice: Notice) -> Notice:
    return Notice(notice.code, re.sub(r"(?<!\S)(?:[A-Za-z]:)?[/\\]\S*[/\\]", "", notice.message))


def _laid_out(value: Any) -> str:
    if isinstance(value, dict):
        return "{\n" + ",\n".join(f"{json.dumps(key)}: {_laid_out(item)}" for key, item in value.items()) + "\n}"
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(json.dumps(item, separators=(",", ":")) for item in value) + "\n]"
    return json.dumps(value)


def _adds_up(baseline: Baseline) -> bool:
    facts, pace = baseline.facts, baseline.facts.pace
    sums = {sum(row.time_ns for row in baseline.tallies(by).values()) for by in _GROUPINGS}
    sums.add(sum(leaf.time_ns for leaf in baseline.leaves()))
    return (
        sums == {facts.summed_ns}
        and pace.between_ns <= facts.idle_ns < facts.total_ns <= facts.idle_ns + facts.summed_ns
        and max(pace.freedom, pace.gaps) <= pace.steps
    )


def _damaged(path: Path, problem: str) -> TraceLensError:
    return TraceLensError(
        "corrupt_trace",
        f"The baseline {path} is damaged: {shorten(problem, 200)}. Restore it, or save it again from a trace.",
    )
