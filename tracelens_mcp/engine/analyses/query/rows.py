"""The events behind each SQL view, within a scope."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracelens_mcp.engine.analyses.collectives.messages import Message
from tracelens_mcp.engine.analyses.collectives.table import collectives_of
from tracelens_mcp.engine.analyses.owners import Labelling
from tracelens_mcp.engine.analyses.query.transfer import Texts
from tracelens_mcp.engine.trace.columns import NONE, Floats, Ints, Mask, lookup
from tracelens_mcp.engine.trace.steps import step_at
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View


class GpuRows:
    def __init__(self, view: View, chosen: Mask) -> None:
        self.view, self.trace = view, view.trace
        self.events = np.flatnonzero(chosen)
        self.gpu = view.gpu.take(self.events)

    def labels(self, labelling: Labelling) -> Texts:
        return Texts(labelling.labels, labelling.of_event[self.events])

    def launch_delay(self) -> Floats:
        """From the event's own start, which a window may have cut."""
        start = self.trace.gpu.start[self.view.rows[self.events]]
        return np.where(self.gpu.launch >= 0, start - lookup(self.trace.host.start, self.gpu.launch), np.nan)

    def launch_shapes(self, part: str) -> Texts:
        host, launch = self.trace.host, self.gpu.launch

        def text(position: int) -> str:
            shape = self.trace.launch_shape(int(self.view.rows[self.events[position]]))
            return "x".join(map(str, getattr(shape, part) or ()))

        return per_distinct(
            text, self.gpu.args, lookup(host.args, launch), lookup(host.name, launch), self.gpu.in_graph
        )

    @cached_property
    def messages(self) -> tuple[list[Message], Ints]:
        """Of communication kernels: the trace's distinct messages, and each event's."""
        table = collectives_of(self.trace)
        of_row = np.full(len(self.trace.gpu), NONE)
        of_row[table.rows] = table.message
        return table.messages, of_row[self.view.rows[self.events]]


class HostRows:
    """Spans that overlap the scope, and those that own its GPU work. Their times are never cut."""

    def __init__(self, view: View, *kinds: HostKind) -> None:
        self.view, self.trace, self.kinds = view, view.trace, kinds
        host, gpu = view.trace.host, view.gpu
        in_scope = (view.host_time.overlap(host.start, np.maximum(host.end, host.start + 1)) > 0) & ~host.captured
        for owner in (gpu.launch, gpu.op, gpu.module, gpu.source, gpu.annotation):
            in_scope[owner[owner >= 0]] = True
        self.rows = np.flatnonzero(in_scope & np.isin(host.kind, kinds))
        self.host = host.take(self.rows)

    def timed(self, values: Ints) -> Floats:
        """A graph capture's times are not this run's."""
        return np.where(self.host.captured, np.nan, values)

    def steps(self) -> Ints:
        return np.where(self.host.captured, NONE, step_numbers_at(self.trace, self.host.start))

    def parents(self) -> Ints:
        return self.trace.layer(*self.kinds).parent_of(self.rows)

    def owned(self, owner: Ints, weights: Ints | None = None) -> Ints:
        """The count, or summed weights, of the events in scope that name each span as their owner."""
        sums = np.bincount(owner + 1, weights, minlength=len(self.trace.host) + 1)
        return sums[self.rows + 1].astype(np.int64)


@dataclass(frozen=True, eq=False)
class Chosen:
    """Some rows of a table other than the host's and the GPU's."""

    view: View
    rows: Ints


def per_distinct(text_of: Callable[[int], str], *keys: Ints | Mask) -> Texts:
    """`text_of(position)` runs once for each distinct combination of keys."""
    labelling = Labelling.by(keys, text_of)
    return Texts(labelling.labels, labelling.of_event)


def span_names(trace: Trace, rows: Ints) -> Texts:
    return Texts(trace.names, lookup(trace.host.name, rows))


def blobs(trace: Trace, indices: Ints) -> Texts:
    pool = trace.recording.blobs
    return per_distinct(lambda at: pool[indices[at]].decode(errors="replace") if indices[at] >= 0 else "", indices)


def threads(trace: Trace, indices: Ints) -> Texts:
    return Texts([trace.thread_label(thread) for thread in range(len(trace.metadata.threads))], indices)


def step_numbers_at(trace: Trace, time: Ints) -> Ints:
    return lookup(trace.steps.number, step_at(trace.host, trace.steps, time))
