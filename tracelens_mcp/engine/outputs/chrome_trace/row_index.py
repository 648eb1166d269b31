"""Finds a step's rows without reading the others', since splitting asks once for every step."""

from functools import cached_property

import numpy as np

from tracelens_mcp.engine.analyses.workload.op_calls import costed_ops
from tracelens_mcp.engine.trace.arrays import Groups, Ragged
from tracelens_mcp.engine.trace.columns import Ints, Mask
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.trace import Trace

_BITS_PER_CLASS = 4


class Spans:
    """Sorted by start within classes of like length, so a class's longest bounds how early a match can start."""

    def __init__(self, start: Ints, end: Ints) -> None:
        self._start, self._end = start, end
        self._classes = []
        for members in Groups.by(np.frexp(end - start)[1] // _BITS_PER_CLASS).members():
            rows = members[np.argsort(start[members], kind="stable")]
            self._classes.append((rows, start[rows], int((end - start)[rows].max())))

    def touching(self, period: Intervals) -> Ints:
        """Rows, in order."""
        if not len(period) or not self._classes:
            return np.zeros(0, np.int64)
        low, high = int(period.start[0]), int(period.end[-1])
        near = [rows[slice(*starts.searchsorted((low - longest, high)))] for rows, starts, longest in self._classes]
        rows = np.sort(np.concatenate(near))
        start = self._start[rows]
        found: Ints = rows[period.overlap(start, np.maximum(self._end[rows], start + 1)) > 0]
        return found


class RowIndex:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        memory, syncs, launches = trace.recording.memory, trace.recording.syncs, trace.gpu.launch
        self.host, self.memory = Spans(trace.host.start, trace.host.end), Spans(memory.time, memory.time)
        self._syncs = np.argsort(syncs.correlation, kind="stable")
        self._sync_correlations = syncs.correlation[self._syncs]
        self.is_launch: Mask = np.zeros(len(trace.host), np.bool_)
        self.is_launch[launches[launches >= 0]] = True
        self.step_marked: Ints = np.full(len(trace.host), -1, np.int32)
        """Of a host row that marks a step, that step."""
        self.step_marked[trace.steps.span] = np.arange(len(trace.steps))

    def events(self, steps: Mask | None) -> Ints:
        """GPU rows, in order."""
        if steps is None:
            return np.arange(len(self.trace.gpu))
        return np.sort(self._events_by_step.joined(np.flatnonzero(steps) + 1))

    def syncs(self, correlations: Ints) -> Ints:
        """Rows of the sync records with these ids, in order."""
        wanted = np.unique(correlations) if len(self._syncs) else correlations[:0]
        low, high = (self._sync_correlations.searchsorted(wanted, side) for side in ("left", "right"))
        found = [self._syncs[first:last] for first, last in zip(low[low < high], high[low < high], strict=True)]
        return np.sort(np.concatenate([self._syncs[:0], *found]))

    @cached_property
    def op_work(self) -> Ints:
        """For each host row, the `work` of the events costed under it."""
        gpu, op = self.trace.gpu, costed_ops(self.trace).op
        total = np.zeros(len(self.trace.host), np.int64)
        np.add.at(total, op[op >= 0], work(gpu.start, gpu.end, gpu.communication)[op >= 0])
        return total

    @cached_property
    def _events_by_step(self) -> Ragged:
        gpu = self.trace.gpu
        return Ragged.of(np.arange(len(gpu)), gpu.step + 1, len(self.trace.steps) + 1)


def work(start: Ints, end: Ints, communication: Mask) -> Ints:
    """Nanoseconds of computation, and one more so that an event of no length counts too."""
    return np.where(communication, 0, end - start + 1)
