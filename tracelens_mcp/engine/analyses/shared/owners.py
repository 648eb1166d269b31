"""Finds the op, module, source line and annotation that own each GPU event."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tracelens_mcp.engine.catalogue.spans import MODULE_PATH_ARGUMENT, module_class, without_layer_numbers
from tracelens_mcp.engine.catalogue.steps import PROFILER_STEP_PREFIX
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.tables import HostKind, interned
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View

UNATTRIBUTED = "unattributed"
MODULE_LEVELS = 3  # Enough to tell a Linear in attention from one in an MLP, and short enough to read in a row.


@dataclass(frozen=True, eq=False)
class Labelling:
    """A label for each event of a view, or for each row of another table."""

    labels: list[str]
    of_event: Ints
    """Index into `labels`."""

    @classmethod
    def by(cls, keys: Sequence[Ints | Mask], label_of: Callable[[int], str]) -> "Labelling":
        """Label rows by their keys. `label_of(event)` is called once for each distinct combination of keys."""
        groups = Groups.by(*keys)
        return cls.of(map(label_of, groups.first.tolist())).take(groups.of_row)

    @classmethod
    def of(cls, each: Iterable[str]) -> "Labelling":
        """Make a labelling from each row's label. Labels are numbered in the order first seen."""
        codes, labels = interned(list(each))
        return cls(labels, codes)

    def take(self, events: Ints) -> "Labelling":
        """Return the labelling of the given rows."""
        return Labelling(self.labels, self.of_event[events])

    def label(self, event: int) -> str:
        """Return one row's label."""
        return self.labels[self.of_event.item(event)]

    def where(self, test: Callable[[str], object]) -> Mask:
        """Mark the rows whose label passes the test, which runs once for each label."""
        return np.array([bool(test(label)) for label in self.labels], np.bool_)[self.of_event]


@memoised
def owner_rows(view: View) -> Ints:
    """Find the host span that owns each event: its op, else its graph's launch; with no ops, its annotation."""
    gpu = view.gpu
    if view.trace.gpu.joined.any():
        return np.where(gpu.in_graph & ~gpu.joined, NONE, gpu.op)
    if view.trace.has(HostKind.OP):
        return np.where((gpu.op < 0) & gpu.in_graph, gpu.launch, gpu.op)
    is_step = np.isin(gpu.annotation, view.trace.steps.marks)
    return np.where(is_step, NONE, gpu.annotation)


@memoised
def owner_calls(view: View) -> Ints:
    """Return a key that is equal for the events of one call of an owner. An unowned event is a call of its own."""
    owner = owner_rows(view)
    call = np.where(view.gpu.op >= 0, 2 * view.gpu.call.astype(np.int64), 2 * owner + 1)
    return np.where(owner >= 0, call, -1 - np.arange(len(view)))


@memoised
def by_op(view: View) -> Labelling:
    """Label each GPU event with its owner's name. In a trace with no ops, an event without one keeps its own name."""
    trace = view.trace
    name = lookup(trace.host.name, owner_rows(view))
    if not trace.has(HostKind.OP):
        name = np.where(name >= 0, name, view.gpu.name)
    return _by_name(trace, name)


@memoised
def by_kernel(view: View) -> Labelling:
    """Label each GPU event with its own name."""
    return _by_name(view.trace, view.gpu.name)


@memoised
def by_source(view: View) -> Labelling:
    """Label each GPU event with the innermost frame outside the framework."""
    return _by_name(view.trace, lookup(view.trace.host.name, view.gpu.source))


@memoised
def by_annotation(view: View) -> Labelling:
    """Label each GPU event with its innermost annotation. All of torch.profiler's steps share one label."""
    return _by_name(view.trace, lookup(view.trace.host.name, view.gpu.annotation), _without_step_number)


@memoised
def by_module(view: View) -> Labelling:
    """Label each GPU event with the classes of its innermost modules, so that a layer's repeats fall together.

    A graph's kernel on which PyTorch wrote a module's path gets that path, without its layer numbers.
    """
    written = module_paths(view)
    classes, layer = module_classes(view.trace), view.trace.layer(HostKind.MODULE)
    codes = [lookup(classes.of_event, level) for level in islice(layer.outwards(view.gpu.module), MODULE_LEVELS)][::-1]

    def path(event: int) -> str:
        if own := written.label(event):
            return without_layer_numbers(own)
        return " > ".join(classes.labels[code] for level in codes if (code := level.item(event)) >= 0) or UNATTRIBUTED

    return Labelling.by([*codes, written.of_event], path)


@memoised
def module_paths(view: View) -> Labelling:
    """Label each GPU event with the module path that is written on it. The label is empty where there is none."""
    args = np.where(view.trace.recording.has_key(view.gpu.args, MODULE_PATH_ARGUMENT), view.gpu.args, NONE)

    def path(event: int) -> str:
        written = view.trace.blob(args.item(event)).get(MODULE_PATH_ARGUMENT)
        return written if isinstance(written, str) else ""

    return Labelling.by([args], path)


@memoised
def module_classes(trace: Trace) -> Labelling:
    """Label each host row that is a module with its class. The other rows get NONE."""
    rows = trace.layer(HostKind.MODULE).rows
    classes = _by_name(trace, trace.host.name[rows], module_class)
    of_row = np.full(len(trace.host), NONE, np.min_scalar_type(NONE - len(classes.labels)))
    of_row[rows] = classes.of_event
    return Labelling(classes.labels, of_row)


def example_id(view: View, event: int) -> str:
    """Return the id of the event's owner, or of the event where it has none."""
    owner = int(owner_rows(view)[event])
    return view.trace.host_id(owner) if owner >= 0 else view.event_id(event)


def _by_name(trace: Trace, name: Ints, label_of: Callable[[str], str] = str) -> Labelling:
    groups, names = Groups.by(name), trace.names
    labels = [label_of(names[each]) if each >= 0 else UNATTRIBUTED for each in name[groups.first].tolist()]
    return Labelling.of(labels).take(groups.of_row)


def _without_step_number(label: str) -> str:
    return PROFILER_STEP_PREFIX.removesuffix("#") if label.startswith(PROFILER_STEP_PREFIX) else label
