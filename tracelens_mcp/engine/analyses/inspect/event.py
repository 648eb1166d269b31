"""Everything that a trace knows of one host span or GPU event."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracelens_mcp.engine.analyses.inspect import relatives
from tracelens_mcp.engine.analyses.inspect.cost import cost_fields
from tracelens_mcp.engine.analyses.inspect.ids import Located
from tracelens_mcp.engine.costs.operands import describe_operands
from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.results.inspect import Inspection
from tracelens_mcp.engine.text import shorten
from tracelens_mcp.engine.trace.columns import NONE, Ints
from tracelens_mcp.engine.trace.naming import is_source_frame
from tracelens_mcp.engine.trace.steps import step_at
from tracelens_mcp.engine.trace.tables import Direction, GpuKind, HostKind
from tracelens_mcp.engine.trace.trace import Trace

SHAPES_WIDTH = 400
LABEL_WIDTH = 60
MOST_PARTNERS = 6


def inspect(at: Located, limit: int = 15, arch: Arch | None = None, context_tokens: int | None = None) -> Inspection:
    """`limit` bounds the children and the kernels. The name, arguments and stack are whole."""
    trace = at.trace
    work = np.array([at.row]) if at.on_gpu else relatives.launched_by(trace, at.row)
    own = _gpu_fields(trace, at.row) if at.on_gpu else _host_fields(trace, at.row, work, limit)
    site = relatives.site_of(trace, at.row) if at.on_gpu else at.row
    costed = cost_fields(trace, work, site, arch, context_tokens)
    warnings = [*trace.notices(), *own.pop("warnings", ()), *costed.pop("warnings", ())]
    around = _surroundings(trace, site, with_site=at.on_gpu) if site != NONE else {}
    return Inspection(**own, **around, **costed, rank=trace.metadata.rank, warnings=warnings, next=_next(own["kind"]))


def _gpu_fields(trace: Trace, row: int) -> dict[str, Any]:
    gpu, host = trace.gpu, trace.host
    launch, op, shape = int(gpu.launch[row]), int(gpu.op[row]), trace.launch_shape(row)
    is_kernel = gpu.kind[row] == GpuKind.KERNEL
    known = {
        "grid": shape.grid,
        "block": shape.block,
        "bytes": int(gpu.bytes[row]) if gpu.bytes[row] >= 0 else None,
        "direction": Direction(int(gpu.direction[row])).name.lower() if gpu.direction[row] else None,
        "in_graph": bool(gpu.in_graph[row]) or None,
    }
    early = Notice("early_event", "This was queued before recording began, so analyses leave it out.")
    return {
        **dict(relatives.gpu_link(trace, row)),
        "name": trace.gpu_name(row),
        "device": int(gpu.device[row]),
        "stream": shorten(trace.metadata.streams[gpu.stream[row]], LABEL_WIDTH) if gpu.stream[row] >= 0 else None,
        "step": _step_number(trace, int(gpu.step[row])),
        "start_us": int(gpu.start[row]) / 1000,
        "duration_us": int(gpu.end[row] - gpu.start[row]) / 1000,
        "shapes": _shapes(trace, op),
        "arguments": {**trace.gpu_args(row), **{key: value for key, value in known.items() if value is not None}},
        "launch": relatives.host_link(trace, launch) if launch != NONE else None,
        "launch_delay_us": int(gpu.start[row] - host.start[launch]) / 1000 if launch != NONE else None,
        "launch_number": int((gpu.name[:row] == gpu.name[row]).sum()) if is_kernel else None,
        "warnings": [early] if gpu.early[row] else [],
    }


def _host_fields(trace: Trace, row: int, work: Ints, limit: int) -> dict[str, Any]:
    host, gpu = trace.host, trace.gpu
    children = np.flatnonzero(host.parent == row)
    fields = {
        **dict(relatives.host_link(trace, row)),
        "name": trace.host_name(row),
        "gpu_time_us": int((gpu.end[work] - gpu.start[work]).sum()) / 1000,
        "shapes": _shapes(trace, row),
        "arguments": dict(trace.host_args(row)),
        "children": relatives.host_parts(trace, children, limit),
        "child_count": len(children),
        "kernels": relatives.gpu_parts(trace, work, limit),
        "kernel_count": len(work),
    }
    if host.captured[row]:
        message = "This span is from the graph capture: it has no time in this run, and its kernels are every replay's."
        return {**fields, "warnings": [Notice("captured", message)]}
    return {
        **fields,
        "thread": shorten(trace.thread_label(int(host.thread[row])), LABEL_WIDTH),
        "step": _step_number(trace, int(step_at(host, trace.steps, host.start[[row]])[0]))
        if len(trace.steps)
        else None,
        "start_us": int(host.start[row]) / 1000,
        "duration_us": int(host.end[row] - host.start[row]) / 1000,
    }


def _surroundings(trace: Trace, site: int, with_site: bool) -> dict[str, Any]:
    around, forward = trace.ancestors(site), relatives.forward_of(trace, site)
    # What encloses a backward node is only the call of backward(); what the node encloses is recompute.
    in_node = np.cumsum(trace.host.forward[around] >= 0) > 0
    places = around if forward == NONE else [*trace.ancestors(forward), *np.array(around, int)[in_node].tolist()]
    backward = relatives.backward_of(trace, site)[:MOST_PARTNERS].tolist() if forward == NONE else []
    has_partner = trace.host.kind[site] in (HostKind.OP, HostKind.API)
    return {
        "stack": [relatives.host_link(trace, row) for row in [*around, *([site] if with_site else [])]],
        "source": _source(trace, places),
        "forward": relatives.host_link(trace, forward) if forward != NONE else None,
        "backward": [relatives.host_link(trace, row) for row in backward if has_partner],
    }


def _source(trace: Trace, rows: Sequence[int]) -> str | None:
    frames = (row for row in reversed(rows) if trace.host.kind[row] == HostKind.FRAME)
    return next((relatives.host_link(trace, row).name for row in frames if is_source_frame(trace.host_name(row))), None)


def _shapes(trace: Trace, row: int) -> str | None:
    return shorten(", ".join(describe_operands(trace.host_args(row))), SHAPES_WIDTH) or None if row != NONE else None


def _step_number(trace: Trace, step: int) -> int | None:
    return None if step == NONE else int(trace.steps.number[step])


def _next(kind: str) -> str:
    if kind == "kernel":
        return "what_if with this kernel says what a speed-up is worth; counters reads what capture_command collects."
    if kind == "op":
        return "inspect any id above; export with format=replay and this id writes a script that times the op alone."
    return "inspect any id above; query lists what does not fit here."
