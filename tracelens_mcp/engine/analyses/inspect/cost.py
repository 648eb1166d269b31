"""The cost of the one op call that some GPU events belong to."""

from dataclasses import replace
from typing import Any

import numpy as np

from tracelens_mcp.engine.analyses.gpu_model import arch_for
from tracelens_mcp.engine.analyses.groupings import by_category
from tracelens_mcp.engine.analyses.roofline import roofline_row, why_unmodelled
from tracelens_mcp.engine.analyses.workload import workload_of
from tracelens_mcp.engine.analyses.workload.op_calls import costed_ops
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.scope import Scope
from tracelens_mcp.engine.text import shorten
from tracelens_mcp.engine.trace.columns import NONE, Ints
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View

NOTE_WIDTH = 400


def cost_fields(trace: Trace, rows: Ints, span: int, arch: Arch | None, context_tokens: int | None) -> dict[str, Any]:
    """The fields of an Inspection for the GPU rows under a host span. Of a graph's replays, the first is costed."""
    rows = rows[~trace.gpu.early[rows]]
    if not len(rows):
        return {}
    costed = costed_ops(trace)
    if span != NONE and (own := costed.op[rows] == span).any():  # nested ops have costs of their own
        rows = rows[own]
    if len(ops := np.unique(costed.op[rows])) > 1 or (ops[0] == NONE and len(rows) > 1):
        return {"cost_note": "Its GPU work is not that of one op: inspect a kernel for its op's cost."}
    view = _view_around(trace, int(rows[0]), context_tokens)
    events = np.flatnonzero(costed.call[view.rows] == costed.call[rows[0]])
    category = by_category(view).label(int(np.searchsorted(view.rows, rows[0])))
    events = events[view.computation[events]]
    if not len(events) or not view.computation[np.isin(view.rows, rows)].any():
        return {"category": category, "cost_note": "Copies and collectives have no roofline."}

    workload = workload_of(view)
    unit = workload.units[int(workload.unit_of_event[events[0]])]
    call = replace(unit, count=1, time_ns=int(view.durations[events].sum()), events=events)
    if not unit.cost:
        return {"category": unit.category, "cost_note": why_unmodelled(unit)}
    arch, notices = arch_for(view, arch)
    return {
        "category": unit.category,
        "cost": roofline_row(view, call, arch),
        "cost_parameters": dict(unit.cost.parameters),
        "cost_note": shorten(unit.cost.unrated or " ".join(unit.cost.assumptions), NOTE_WIDTH) or None,
        "warnings": notices,
    }


def _view_around(trace: Trace, row: int, context_tokens: int | None) -> View:
    """An event's own step, since the cost of paged attention differs from step to step."""
    step = int(trace.gpu.step[row])
    number = None if step == NONE else str(trace.steps.number[step])
    return View(trace, Scope(device=int(trace.gpu.device[row]), step=number, context_tokens=context_tokens))
