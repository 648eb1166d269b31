"""One rank's capture files, each read only once a step needs it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tracelens_mcp.engine.trace.capture.graphs import GraphSet
from tracelens_mcp.engine.trace.capture.labels import Label
from tracelens_mcp.engine.trace.step_names import ServingStep

Reader = Callable[[Sequence[int]], list[list[GraphSet]]]
"""From positions in the list of files to the graphs in each."""


@dataclass(frozen=True)
class _Entry:
    label: Label
    file: int
    found: GraphSet | None = None
    """None where the label is known without reading the file."""


class Shelf:
    def __init__(self, labels: Sequence[Label | None], read: Reader) -> None:
        """A file with no label has to be read to learn what it holds."""
        self._read = read
        self._sets: dict[int, list[GraphSet]] = {}
        self._load(file for file, label in enumerate(labels) if label is None)
        self._entries = [_Entry(label, file) for file, label in enumerate(labels) if label]
        self._entries += [_Entry(found.label, file, found) for file, sets in self._sets.items() for found in sets]

    @property
    def batches(self) -> list[int]:
        return sorted({entry.label.batch for entry in self._entries if entry.label.batch})

    def prepare(self, wants: Iterable[tuple[ServingStep | None, bool]]) -> None:
        """Read together, and so in parallel, the files that these calls of `sets_for` will need."""
        self._load(entry.file for step, piecewise in wants for entry in self._chosen(step, piecewise))

    def sets_for(self, step: ServingStep | None, piecewise: bool) -> tuple[GraphSet, ...]:
        """Those of the smallest batch that holds the step; all of them if its size is unknown."""
        chosen = self._chosen(step, piecewise)
        self._load(entry.file for entry in chosen)
        return tuple(found for entry in chosen for found in ([entry.found] if entry.found else self._sets[entry.file]))

    def _chosen(self, step: ServingStep | None, piecewise: bool) -> list[_Entry]:
        if step is None:
            return self._entries
        in_mode = [entry for entry in self._entries if entry.label.piecewise in (piecewise, None)]
        needs = [(entry, entry.label.batch, entry.label.needed_by(step)) for entry in in_mode]
        smallest = min((batch for _, batch, need in needs if batch and need and batch >= need), default=None)
        return [entry for entry, batch, need in needs if not batch or not need or batch == smallest]

    def _load(self, files: Iterable[int]) -> None:
        if missing := sorted(set(files) - self._sets.keys()):
            self._sets.update(zip(missing, self._read(missing), strict=True))
