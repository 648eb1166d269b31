"""Copies during which the GPU does nothing else."""

from collections.abc import Iterator

import numpy as np

from tracelens_mcp.engine.analyses.launches.copies import copy_bytes, copy_row
from tracelens_mcp.engine.analyses.timeline import breakdown_of
from tracelens_mcp.engine.analyses.whole_device import whole_device
from tracelens_mcp.engine.findings.finding import Case, Evidence, Finding
from tracelens_mcp.engine.findings.system.shared import MOSTLY, metrics, of_total, saving_of, shorter_events
from tracelens_mcp.engine.text import duration, plural, size
from tracelens_mcp.engine.trace.columns import Ints
from tracelens_mcp.engine.trace.tables import Direction, GpuKind
from tracelens_mcp.engine.trace.view import View

OVERLAP_SHARE = 0.8
SET_UP_COPIES = 8  # fewer may be one batch
SMALL_COPY_BYTES = 65_536  # under this, a copy's time is its fixed cost

_LINKS = {
    Direction.HOST_TO_DEVICE: ("Host-to-device", "Upload the next input on a side stream while the GPU computes"),
    Direction.DEVICE_TO_HOST: ("Device-to-host", "Read back only what is needed, on a side stream"),
    Direction.PEER_TO_PEER: ("GPU-to-GPU", "Copy on a side stream while computation goes on"),
}
_LOCAL = ("On-device", "Remove the clone, copy or concatenation, or write the result in place")


def exposed_copies(case: Case) -> Iterator[Finding]:
    view = case.view
    room_us = breakdown_of(view).computation_us
    for direction in (*_LINKS, Direction.DEVICE_TO_DEVICE):
        events = np.flatnonzero(view.copies & (view.gpu.direction == direction) & (case.unclaimed_ns > 0))
        if case.is_worth_scoring(case.unclaimed_us(events)):
            yield (finding := _finding(case, events, direction, room_us))
            room_us -= finding.saving.high_us if finding.saving else 0


def _finding(case: Case, events: Ints, direction: Direction, room_us: float) -> Finding:
    time_us, copies = case.unclaimed_us(events), copy_row(case.view, events)
    label, advice = _LINKS.get(direction, _LOCAL)
    moved, where = copy_bytes(case.view, events), " in ".join(filter(None, (copies.op, copies.source)))
    rate = None if copies.gb_per_s is None else f"{copies.gb_per_s:.1f} GB/s"
    # A copy within the device needs the memory bandwidth that kernels do, so it cannot be hidden, only removed.
    can_hide = direction in _LINKS and case.is_worth_scoring(room_us)
    saving = saving_of(min(time_us, room_us), OVERLAP_SHARE) if can_hide else None
    pin = " The host memory is pageable: pin it first, or the copy cannot be asynchronous." if copies.pageable else ""
    if direction in _LINKS and _on_side_stream(case.view, events):
        advice = "They have a stream of their own, but no kernel runs beside them. Issue them while kernels are queued"
    if direction == Direction.HOST_TO_DEVICE and _are_set_up(case.view, events):
        advice = "All come before the first kernel, like weights, and matter only if that recurs. Then overlap them"
    if direction in _LINKS and moved is not None and moved < SMALL_COPY_BYTES * len(events):
        advice = f"These average {size(moved / len(events))}: keep such values on the GPU, or gather them in one copy"
    return Finding(
        tier="system",
        kind="exposed_copies",
        category=None,
        title=f"{label} copies stop the GPU",
        insight=f"For {of_total(case, time_us)} the GPU only copies: {plural(len(events), 'copy', 'copies')}"
        + (f", {size(moved)} at {rate}." if rate else "."),
        action=f"{advice}{f', starting with {where}' if where else ''}.{pin}",
        time_us=time_us,
        saving=saving,
        evidence=[Evidence("launches", {"view": "copies"})],
        identification="Time in which these copies ran and no kernel did.",
        data=metrics(
            ("Exposed copy time", of_total(case, time_us)),
            ("Copies", len(events)),
            ("Moved", moved and size(moved)),
            ("Rate", rate),
            ("Longest", duration(int(case.view.durations[events].max()) / 1000)),
            ("From", where or None),
        ),
        reasoning="Kernels wait for these copies or are not yet launched, so nothing computes while they run.",
        resolution="In a new trace, launches with view=copies should show less exposed_us.",
        remedy=shorter_events(case, events, saving.mid_us) if saving else None,
        events=events,
    )


def _on_side_stream(view: View, events: Ints) -> bool:
    """rocprofv3 often names no stream, and copies then get a lane of their own, so there it cannot be told."""
    if view.trace.metadata.format.startswith("rocp"):
        return False
    main = np.bincount(view.gpu.stream, view.durations * view.computation).argmax()
    aside = view.gpu.stream[events] != main
    return bool(view.computation.any() and np.average(aside, weights=view.durations[events]) > MOSTLY)


def _are_set_up(view: View, events: Ints) -> bool:
    """Without steps, and in a whole recording, nothing else says that they happen once."""
    kernels = np.flatnonzero(view.gpu.kind == GpuKind.KERNEL)
    unscoped = not len(view.trace.steps) and whole_device(view) is view
    return unscoped and len(events) >= SET_UP_COPIES and len(kernels) > 0 and bool(events[-1] < kernels[0])
