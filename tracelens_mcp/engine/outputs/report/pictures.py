"""The pictures of a standalone report."""

from tracelens_mcp.engine.analyses.collectives.meetings import meetings_of
from tracelens_mcp.engine.analyses.memory import memory_curve
from tracelens_mcp.engine.analyses.roofline import roofline
from tracelens_mcp.engine.findings.finding import Case
from tracelens_mcp.engine.outputs.plots.breakdown import breakdown_png, category_colours
from tracelens_mcp.engine.outputs.plots.heatmap import waits_png
from tracelens_mcp.engine.outputs.plots.memory import memory_png
from tracelens_mcp.engine.outputs.plots.roofline import MAX_POINTS, roofline_png
from tracelens_mcp.engine.outputs.plots.timeline import timeline_png
from tracelens_mcp.engine.outputs.report.document import Picture
from tracelens_mcp.engine.results.base import Page


def pictures_of(case: Case) -> list[Picture]:
    """Those that the trace has the data for."""
    view = case.view
    rows = roofline(view, case.arch, Page(MAX_POINTS)).rows
    curve = memory_curve(view)
    waits = waits_png(meetings_of(case.job, view.scope)) if case.whole_job and view.gpu.communication.any() else None
    drawn = (
        ("waits.png", "Which ranks wait, and when", waits),
        ("breakdown.png", "Where the GPU time went", breakdown_png(view)),
        ("timeline.png", "GPU activity over time", timeline_png(view) if len(view) else None),
        ("roofline.png", "Ops under the roofline", roofline_png(rows, case.arch, category_colours(view))),
        ("memory.png", "GPU memory over time", memory_png(curve) if curve else None),
    )
    return [Picture(file, caption, png) for file, caption, png in drawn if png]
