"""The timeline of the device in scope, beside those of the other GPUs."""

import dataclasses

from tracelens_mcp.engine.analyses.timeline import breakdown_of
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.results.base import ALL_ROWS, Page
from tracelens_mcp.engine.results.timeline import Breakdown, DeviceBreakdown, TimelineBreakdown
from tracelens_mcp.engine.scope import Scope
from tracelens_mcp.engine.trace.view import View


def timeline_breakdown(job: Job, scope: Scope, page: Page = ALL_ROWS) -> TimelineBreakdown:
    view = job.view(scope)
    own = breakdown_of(view)
    devices = view.trace.busy_by_device()
    rows = [
        DeviceBreakdown(
            rank=view.trace.metadata.rank,
            device=device,
            **dict(breakdown_of(View(view.trace, dataclasses.replace(scope, device=device)))),
        )
        for device in (sorted(devices, key=lambda device: -devices[device]) if len(devices) > 1 else [])
    ]
    return TimelineBreakdown(
        **dict(own),
        rows=page.of(rows),
        **page.fields(len(rows)),
        scope=view.covered(),
        warnings=view.notices,
        next=_next_call(own),
    )


def _next_call(own: Breakdown) -> str:
    if own.idle_us > max(own.computation_us, own.exposed_comm_us):
        return "idle_gaps says why the GPU was idle."
    if own.exposed_comm_us > own.computation_us:
        return "collective_report says which collectives are exposed."
    return "top_ops shows what the time went to; findings ranks what to fix."
