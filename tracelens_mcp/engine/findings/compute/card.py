"""What every compute finding has in common: its place in the model, its evidence and its capture command."""

from collections.abc import Sequence

import numpy as np

from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.costs.categories import display_name
from tracelens_mcp.engine.findings.compute.diagnosis import Diagnosis
from tracelens_mcp.engine.findings.compute.table import MAX_ROWS, data_table
from tracelens_mcp.engine.findings.compute.work import Work
from tracelens_mcp.engine.findings.finding import Evidence, Finding, Saving
from tracelens_mcp.engine.kernel.capture_commands import capture_command
from tracelens_mcp.engine.text import NAME_WIDTH, duration, percent, plural, shorten, shorten_frame
from tracelens_mcp.engine.trace.naming import brief_kernel
from tracelens_mcp.engine.trace.tables import GpuKind


def card(
    kind: str,
    works: Sequence[Work],
    diagnosis: Diagnosis,
    *,
    method: str,
    saving: Saving | None = None,
    remedy: Remedy | None = None,
    resolution: str,
) -> Finding:
    """One finding for works of a category. `diagnosis` is that of the first, which the text is about."""
    lead = works[0]
    time_us = sum(work.time_us for work in works)
    command, how_to_capture = _capture(lead)
    listed = f" The table has the first {MAX_ROWS}." if len(works) > MAX_ROWS else ""
    return Finding(
        tier="compute",
        kind=kind,
        category=lead.unit.category,
        title=f"{display_name(lead.unit.category)}: {diagnosis.cause}",
        insight=f"{_measured(lead)} {diagnosis.why}{_others(works, time_us)}",
        action=f"{diagnosis.fix[0].upper()}{diagnosis.fix[1:]} {_subject(works)}",
        time_us=time_us,
        saving=saving,
        evidence=_evidence(lead),
        identification=f"{plural(sum(work.calls for work in works), 'call')} of {_kinds(works)}, {duration(time_us)} "
        f"in all ({percent(lead.case.share_pct(time_us))} of the GPU timeline). {method}{listed}",
        data=data_table(works),
        reasoning=f"{diagnosis.why} {diagnosis.mechanism}",
        resolution=f"{resolution} {how_to_capture}".rstrip(),
        remedy=remedy,
        events=np.concatenate([work.events for work in works]),
        caveat=diagnosis.caveat,
        library=lead.library,
        command=command,
    )


def _measured(work: Work) -> str:
    if work.limit is None or work.efficiency is None:
        return f"{work.label} takes {duration(work.call_us)} a call, in {plural(work.calls, 'call')}."
    efficiency = percent(100 * work.efficiency) if work.efficiency >= 0.001 else "under 0.1%"
    return f"{work.label} takes {duration(work.call_us)} a call, at {efficiency} of {work.limit.ceiling}."


def _others(works: Sequence[Work], time_us: float) -> str:
    return f" With {_kinds(works[1:], 'more ')}, that is {duration(time_us)} in all." if len(works) > 1 else ""


def _kinds(works: Sequence[Work], adjective: str = "") -> str:
    noun = "kernel" if works[0].unit.call is None else "shape" if works[0].shapes else "op"
    return plural(len(works), adjective + noun)


def _subject(works: Sequence[Work]) -> str:
    """Backward work is placed at the forward code that it differentiates."""
    lead = works[0]
    places = [lead.module and shorten(lead.module, 80), lead.source and shorten_frame(lead.source, 90)]
    place = " at ".join(filter(None, places))
    if lead.is_backward:
        place = f"the backward pass of {place}" if place else "the backward pass"
    opening = "Start with" if len(works) > 1 else "The op is" if lead.unit.call else "The kernel is"
    return f"{opening} {lead.label}, in {place}." if place else f"{opening} {lead.label}."


def _evidence(work: Work) -> list[Evidence]:
    category = {"category": work.unit.category}
    calls = [Evidence("roofline", category)] if work.unit.cost else []
    if work.source:
        calls.append(Evidence("top_ops", {"by": "source", **category, "name": shorten(work.unit.name, NAME_WIDTH)}))
    return [*calls, Evidence("top_ops", {"by": "kernel", **category})]


def _capture(work: Work) -> tuple[str | None, str]:
    """The command for a typical launch of the main kernel, and what to know before running it."""
    view = work.case.view
    gpu, row = view.trace.gpu, int(view.rows[work.typical_event])
    if work.vendor is None or gpu.kind[row] != GpuKind.KERNEL:
        return None, ""
    earlier = int(np.count_nonzero((gpu.name[:row] == gpu.name[row]) & (gpu.device[:row] == gpu.device[row])))
    kernel = view.trace.gpu_name(row)
    note = (
        f"The capture command takes launch {earlier + 1} of {brief_kernel(kernel)}, as numbered in this trace. "
        "Profilers count from process start, so add the launches made before recording began; `counters` reads "
        "the result."
    )
    return capture_command(work.vendor, kernel, earlier), note
