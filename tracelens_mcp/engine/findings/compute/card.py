"""What every compute finding has in common: its place in the model, its evidence and its capture command."""

import numpy as np

from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.costs.categories import display_name
from tracelens_mcp.engine.findings.compute.diagnosis import Diagnosis
from tracelens_mcp.engine.findings.compute.open_work import Works
from tracelens_mcp.engine.findings.compute.table import MAX_ROWS, data_table
from tracelens_mcp.engine.findings.compute.work import Work
from tracelens_mcp.engine.findings.finding import Evidence, Finding, Saving
from tracelens_mcp.engine.kernel.capture_commands import capture_command
from tracelens_mcp.engine.text import NAME_WIDTH, duration, percent, plural, shorten, shorten_frame
from tracelens_mcp.engine.trace.naming import brief_kernel
from tracelens_mcp.engine.trace.tables import GpuKind


def card(
    kind: str,
    works: Works,
    diagnosis: Diagnosis,
    *,
    method: str,
    saving: Saving | None = None,
    remedy: Remedy | None = None,
    resolution: str,
) -> Finding:
    """One finding for works of a category. `diagnosis` is that of the first, which the text is about."""
    lead, time_us = works.lead, works.time_us
    command, how_to_capture = _capture(lead)
    listed = f" The table has the first {MAX_ROWS}." if len(works) > MAX_ROWS else ""
    return Finding(
        tier="compute",
        kind=kind,
        category=lead.unit.category,
        title=f"{display_name(lead.unit.category)}: {diagnosis.cause}",
        insight=f"{_measured(lead)} {diagnosis.why}{_others(works)}",
        action=f"{diagnosis.fix[0].upper()}{diagnosis.fix[1:]} {_subject(works)}",
        time_us=time_us,
        saving=saving,
        evidence=_evidence(lead),
        identification=f"{plural(works.calls, 'call')} of {_kinds(lead, len(works))}, {duration(time_us)} "
        f"in all ({percent(lead.case.share_pct(time_us))} of the GPU timeline). {method}{listed}",
        data=data_table(works.listed),
        reasoning=f"{diagnosis.why} {diagnosis.mechanism}",
        resolution=f"{resolution} {how_to_capture}".rstrip(),
        remedy=remedy,
        events=works.events,
        caveat=diagnosis.caveat,
        library=lead.library,
        command=command,
    )


def _measured(work: Work) -> str:
    if work.limit is None or work.efficiency is None:
        return f"{work.label} takes {duration(work.call_us)} a call, in {plural(work.calls, 'call')}."
    efficiency = percent(100 * work.efficiency) if work.efficiency >= 0.001 else "under 0.1%"
    return f"{work.label} takes {duration(work.call_us)} a call, at {efficiency} of {work.limit.ceiling}."


def _others(works: Works) -> str:
    if len(works) == 1:
        return ""
    return f" With {_kinds(works.listed[1], len(works) - 1, 'more ')}, that is {duration(works.time_us)} in all."


def _kinds(first: Work, count: int, adjective: str = "") -> str:
    noun = "kernel" if first.unit.call is None else "shape" if first.shapes else "op"
    return plural(count, adjective + noun)


def _subject(works: Works) -> str:
    """Backward work is placed at the forward code that it differentiates."""
    lead = works.lead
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
