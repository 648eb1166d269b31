"""The driver's launch queue: how far the host can run ahead, and which launches it held up."""

from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.host_time.waits import blocking_calls, launch_calls
from tracelens_mcp.engine.analyses.replay.program import Program
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask

USUAL_DEPTH = 1024
SHALLOWEST_DEPTH = 32  # with fewer launches pending, a slow launch has some other cause
FEWEST_HELD = 8
NEARLY_FULL = 0.75  # entries differ in size, so the queue fills at varying counts
HELD_COSTS = 2


@dataclass(frozen=True, eq=False)
class LaunchQueue:
    depth: int
    held: Mask
    """For each of the program's launches."""
    makes_room: Ints
    """For each launch: the event that must end before it fits, else NONE."""


def launch_queue(program: Program) -> LaunchQueue:
    view, launches = program.view, program.launches
    host = view.trace.host
    pending = _pending(program)
    deepest = int(pending.max(initial=0))
    held = launches.issued - host.start[launches.row] > HELD_COSTS * launches.cost
    held &= (pending >= max(NEARLY_FULL * deepest, SHALLOWEST_DEPTH)) & ~np.isin(
        launches.row, blocking_calls(view.trace).row
    )
    held[launches.of_event[view.gpu.in_graph & (launches.of_event >= 0)]] = False
    # A run that only peaks at some depth has a few slow launches there too, by chance.
    if held.sum() < FEWEST_HELD or _held_share(program, held, pending >= NEARLY_FULL * deepest) < 0.5:
        held[:] = False
    depth = deepest if held.any() else max(deepest, USUAL_DEPTH)

    last_event = np.zeros(len(launches.row), np.int64)
    linked = np.flatnonzero(launches.of_event >= 0)
    np.maximum.at(last_event, launches.of_event[linked], linked)
    in_turn = np.argsort(launches.issued, kind="stable")
    makes_room = np.full(len(in_turn), NONE, np.int64)
    makes_room[in_turn[depth:]] = last_event[in_turn[:-depth]]
    return LaunchQueue(depth, held, np.where(view.gpu.end[makes_room] <= launches.issued, makes_room, NONE))


def _held_share(program: Program, held: Mask, nearly_full: Mask) -> float:
    """The part of the launch time at a nearly full queue that is over the usual cost."""
    launches = program.launches
    taken = launches.issued - program.view.trace.host.start[launches.row]
    return float((taken[held] - launches.cost).sum() / max(taken[nearly_full].sum(), 1))


def _pending(program: Program) -> Ints:
    """Unfinished launches on the device as each is issued, those outside the scope or before the recording included."""
    view = program.view
    trace, here = view.trace, np.flatnonzero(view.trace.gpu.device == view.device_id)
    call = launch_calls(trace)[here]
    calls = Groups.by(np.where(call >= 0, call, -1 - np.arange(len(call))))
    ended = np.zeros(len(calls), np.int64)
    np.maximum.at(ended, calls.of_row, trace.gpu.end[here])
    row, first = call[calls.first], here[calls.first]
    began = np.where(trace.gpu.early[first], 0, trace.gpu.start[first])
    began[row >= 0] = trace.host.start[row[row >= 0]]
    issued = program.launches.issued
    pending: Ints = np.searchsorted(np.sort(began), issued) - np.searchsorted(np.sort(ended), issued, side="right")
    return pending
