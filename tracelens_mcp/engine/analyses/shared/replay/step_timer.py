"""Reads what a replay saves in wall time, and in the time of a typical step, off the times of its nodes."""

from typing import NamedTuple

import numpy as np

from tracelens_mcp.engine.analyses.shared.replay.graph import Graph, graph_of
from tracelens_mcp.engine.analyses.shared.replay.solver import Replay
from tracelens_mcp.engine.analyses.shared.typical_step import step_cycle
from tracelens_mcp.engine.trace.arrays import Ragged
from tracelens_mcp.engine.trace.columns import NONE, Floats, Ints
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.view import View


class SavedTime(NamedTuple):
    """The nanoseconds that a replay takes off the whole scope, and off a typical step."""

    wall: float
    step: float


class _Times(NamedTuple):
    """Nanoseconds for each run, and for each step."""

    of_run: Floats
    of_step: Floats


class StepTimer:
    """Times the steps of a graph's replays as those of a recording are timed.

    A step starts once the host has entered it and the GPU has finished the steps before it. It ends once the host has
    left it and its own GPU work is done.
    """

    def __init__(self, graph: Graph) -> None:
        submissions, points = graph.submissions, graph.points
        view, steps = submissions.view, submissions.steps
        self._graph, self._cycle = graph, step_cycle(view)
        in_a_step = self._cycle.of_event >= 0
        self._event_nodes = Ragged.of(graph.event_node[in_a_step], self._cycle.of_event[in_a_step], len(steps))
        self._runs = np.split(np.arange(len(steps)), np.flatnonzero(np.diff(steps.run)) + 1)
        self._edges = np.flatnonzero(points.edge != NONE)
        self._edges = self._edges[np.argsort(points.edge[self._edges])]
        needed = np.flatnonzero((points.edge != NONE) | (points.launch != NONE))
        runs = np.arange(len(submissions.run_start))
        self._first_points = np.searchsorted(points.run, runs)
        self._last_points = np.append(0, needed)[np.searchsorted(points.run[needed], runs, side="right")]
        self._run_starts = submissions.run_start.copy()
        np.minimum.at(self._run_starts, steps.run, self._cycle.start)

        recorded = np.zeros(len(graph.nodes))
        recorded[graph.event_node], recorded[graph.point_node] = view.gpu.end, points.time
        self._recorded, work = self._elapsed(recorded, submissions.run_end), self._host_work(graph.work)
        self._excess_in_run = np.maximum(work.of_run - self._recorded.of_run, 0)
        self._excess_in_step = max(self._cycle.typical(work.of_step - self._recorded.of_step), 0)

    def saved(self, replay: Replay) -> SavedTime:
        """Compare a replay with the recording, and hold its saving to the claims of its changes.

        A head start that the host had as the scope began is spent only once, so the host's own work is a floor. Work
        that exceeded the measured time in the recording itself is left out of that floor.
        """
        elapsed = self._elapsed(replay.times, replay.starts + replay.spans)
        work, typical = self._host_work(replay.work), self._cycle.typical
        wall = float(np.sum(self._recorded.of_run - np.maximum(elapsed.of_run, work.of_run - self._excess_in_run)))
        step_ns = max(typical(elapsed.of_step), typical(work.of_step) - self._excess_in_step)
        step = wall if self._cycle.source == "whole_trace" else typical(self._recorded.of_step) - step_ns
        claimed = replay.most_saved / wall if wall > replay.most_saved else 1
        return SavedTime(round(claimed * wall), round(claimed * step))

    def _elapsed(self, times: Floats, gpu_ends: Floats | Ints) -> _Times:
        """Return the wall time of each run and each step, given each node's time and the end of each run's GPU work."""
        gpu_done = self._event_nodes.maxima(times, 0)
        start, left = self._by_step(times[self._graph.point_node[self._edges]])
        for run in self._runs:
            start[run[0]] = self._cycle.start[run[0]]
            earlier_work_done = np.maximum.accumulate(gpu_done[run[:-1]])
            start[run[1:]] = np.maximum(start[run[1:]], earlier_work_done).clip(min=start[run[0]])
        end = np.maximum(start, np.maximum(left, gpu_done))

        run_ends = gpu_ends.astype(np.float64)
        np.maximum.at(run_ends, self._graph.submissions.steps.run, end)
        return _Times(run_ends - self._run_starts, end - start)

    def _host_work(self, work: Floats) -> _Times:
        """Return the host's own work in each run, up to its last launch or the end of its steps, and in each step."""
        done = np.cumsum(np.append(work, 0))  # the spare entry stands for the points of a run that has none
        entered, left = self._by_step(done[self._edges])
        return _Times(np.maximum(done[self._last_points] - done[self._first_points], 0), left - entered)

    def _by_step(self, of_edge: Floats) -> Floats:
        """Make two rows of values: where the host enters each step, and where it leaves. Without a host, they are 0."""
        return of_edge.reshape(-1, 2).T if len(self._edges) else np.zeros((2, len(self._cycle)))


@memoised
def step_timer_of(view: View) -> StepTimer:
    """Make the timer of a view, which must have events."""
    return StepTimer(graph_of(view))
