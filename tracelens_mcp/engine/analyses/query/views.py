"""The SQL views. Their names and columns are public: add, but do not rename."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tracelens_mcp.engine.analyses.collectives.messages import Message
from tracelens_mcp.engine.analyses.groupings import by_category, shapes_of
from tracelens_mcp.engine.analyses.host_time.waits import blocking_calls
from tracelens_mcp.engine.analyses.query.declaration import AnyView, Column, Source, SqlView
from tracelens_mcp.engine.analyses.query.rows import (
    Chosen,
    GpuRows,
    HostRows,
    blobs,
    per_distinct,
    span_names,
    step_numbers_at,
    threads,
)
from tracelens_mcp.engine.analyses.query.transfer import Kind, Texts, Values
from tracelens_mcp.engine.analyses.roofline import roofline_row
from tracelens_mcp.engine.analyses.steps.timing import times_of
from tracelens_mcp.engine.analyses.workload import Unit, workload_of
from tracelens_mcp.engine.costs.operands import describe_operands
from tracelens_mcp.engine.results.roofline import RooflineRow
from tracelens_mcp.engine.trace.columns import NONE, Ints, lookup
from tracelens_mcp.engine.trace.tables import Direction, GpuKind, HostKind

EXAMPLES = (
    "SELECT name, count(*) AS n, median(duration_us) AS median_us FROM kernels GROUP BY ALL ORDER BY n DESC",
    "SELECT step, category, sum(duration_us) AS us FROM kernels GROUP BY ALL ORDER BY step, us DESC",
    "SELECT k.id, k.duration_us, c.shapes, c.efficiency_pct FROM kernels k JOIN costs c USING (cost_key) "
    "WHERE c.category = 'gemm' ORDER BY k.duration_us DESC",
    "SELECT l.id, l.name, l.duration_us, o.name AS op FROM launches l LEFT JOIN ops o ON o.id = l.op_id "
    "WHERE l.blocking ORDER BY l.duration_us DESC",
    "SELECT name, args ->> 'registers per thread' AS registers FROM kernels GROUP BY ALL",
)

_GPU_EVENT: list[Column[GpuRows]] = [
    Column("id", Kind.GPU_ID, "", lambda r: r.view.rows[r.events]),
    Column("name", Kind.TEXT, "", lambda r: Texts(r.trace.names, r.gpu.name)),
    Column("start_us", Kind.NANOSECONDS, "", lambda r: r.gpu.start),
    Column("duration_us", Kind.NANOSECONDS, "", lambda r: r.gpu.end - r.gpu.start),
    Column("stream", Kind.TEXT, "", lambda r: Texts(r.trace.metadata.streams, r.gpu.stream)),
    Column("step", Kind.COUNT, "", lambda r: lookup(r.trace.steps.number, r.gpu.step)),
    Column("op", Kind.TEXT, "", lambda r: span_names(r.trace, r.gpu.op)),
    Column("op_id", Kind.HOST_ID, "", lambda r: r.gpu.op),
    Column("launch_id", Kind.HOST_ID, "", lambda r: r.gpu.launch),
]
_PLACE: list[Column[GpuRows]] = [
    Column("module", Kind.TEXT, "the innermost", lambda r: span_names(r.trace, r.gpu.module)),
    Column("source", Kind.TEXT, "innermost frame outside the framework", lambda r: span_names(r.trace, r.gpu.source)),
    Column("annotation", Kind.TEXT, "the innermost", lambda r: span_names(r.trace, r.gpu.annotation)),
]
_HOST_SPAN: list[Column[HostRows]] = [
    Column("id", Kind.HOST_ID, "", lambda r: r.rows),
    Column("name", Kind.TEXT, "", lambda r: Texts(r.trace.names, r.host.name)),
    Column("start_us", Kind.NANOSECONDS, "", lambda r: r.timed(r.host.start)),
    Column("duration_us", Kind.NANOSECONDS, "on the host", lambda r: r.timed(r.host.end - r.host.start)),
    Column("thread", Kind.TEXT, "", lambda r: threads(r.trace, r.host.thread)),
    Column("step", Kind.COUNT, "", HostRows.steps),
]

KERNELS = SqlView(
    "kernels",
    "The kernels that analyses count, collectives included.",
    lambda source: GpuRows(source.view, source.view.gpu.kind == GpuKind.KERNEL),
    [
        *_GPU_EVENT,
        Column("category", Kind.TEXT, "", lambda r: r.labels(by_category(r.view))),
        Column("shapes", Kind.TEXT, "of its op", lambda r: r.labels(shapes_of(r.view))),
        *_PLACE,
        Column("backward", Kind.FLAG, "", lambda r: r.gpu.backward),
        Column("in_graph", Kind.FLAG, "", lambda r: r.gpu.in_graph),
        Column("launch_delay_us", Kind.NANOSECONDS, "from the start of its launch call", GpuRows.launch_delay),
        Column("grid", Kind.TEXT, "in blocks, such as 8x1x1", lambda r: r.launch_shapes("grid")),
        Column("block", Kind.TEXT, "", lambda r: r.launch_shapes("block")),
        Column("cost_key", Kind.COUNT, "joins costs", lambda r: workload_of(r.view).unit_of_event[r.events]),
        Column("args", Kind.JSON, "JSON, as recorded", lambda r: blobs(r.trace, r.gpu.args)),
    ],
)

COPIES = SqlView(
    "copies",
    "Memory copies and memsets.",
    lambda source: GpuRows(source.view, source.view.gpu.kind != GpuKind.KERNEL),
    [
        *_GPU_EVENT,
        Column("kind", Kind.TEXT, "memcpy or memset", lambda r: Texts([k.name.lower() for k in GpuKind], r.gpu.kind)),
        Column(
            "direction",
            Kind.TEXT,
            "such as host_to_device",
            lambda r: Texts([each.name.lower() if each else "" for each in Direction], r.gpu.direction),
        ),
        Column("bytes", Kind.COUNT, "", lambda r: r.gpu.bytes),
        *_PLACE,
    ],
)


def _op_shapes(rows: HostRows) -> Texts:
    args = rows.host.args
    return per_distinct(lambda at: ", ".join(describe_operands(rows.trace.blob(int(args[at])))), args)


OPS = SqlView(
    "ops",
    "Operator calls, nested ones too. One from a graph capture has no times, and owns every replay's kernels.",
    lambda source: HostRows(source.view, HostKind.OP),
    [
        *_HOST_SPAN,
        Column("parent_id", Kind.HOST_ID, "the op around it", HostRows.parents),
        Column("shapes", Kind.TEXT, "", _op_shapes),
        Column("gpu_us", Kind.NANOSECONDS, "without nested ops'", lambda r: r.owned(r.view.gpu.op, r.view.durations)),
        Column("gpu_events", Kind.COUNT, "likewise", lambda r: r.owned(r.view.gpu.op)),
        Column("forward_id", Kind.HOST_ID, "the op that a backward op differentiates", lambda r: r.host.forward),
        Column("args", Kind.JSON, "JSON, as recorded", lambda r: blobs(r.trace, r.host.args)),
    ],
    "Record host activity too (ProfilerActivity.CPU).",
)

LAUNCHES = SqlView(
    "launches",
    "CUDA, HIP and HSA calls, whether or not they launch anything.",
    lambda source: HostRows(source.view, HostKind.API),
    [
        *_HOST_SPAN,
        Column("op_id", Kind.HOST_ID, "", lambda r: r.trace.layer(HostKind.OP).around(r.rows)),
        Column("gpu_events", Kind.COUNT, "how many it launched", lambda r: r.owned(r.view.gpu.launch)),
        Column("blocking", Kind.FLAG, "waits for the GPU", lambda r: np.isin(r.rows, blocking_calls(r.trace).row)),
    ],
    "Record the runtime's API calls too.",
)

FRAMES = SqlView(
    "frames",
    "Python frames, modules and annotations.",
    lambda source: HostRows(source.view, HostKind.ANNOTATION, HostKind.FRAME, HostKind.MODULE),
    [
        *_HOST_SPAN,
        Column(
            "kind",
            Kind.TEXT,
            "frame, module or annotation",
            lambda r: Texts([each.name.lower() for each in HostKind], r.host.kind),
        ),
        Column("parent_id", Kind.HOST_ID, "within this view", HostRows.parents),
    ],
    "Record with with_stack=True.",
)


def _memory_rows(source: Source) -> Chosen:
    time = source.view.trace.recording.memory.time
    return Chosen(source.view, np.flatnonzero(source.view.host_time.overlap(time, time + 1) > 0))


def _memory(column: str) -> Callable[[Chosen], Ints]:
    return lambda r: r.view.trace.recording.memory.columns()[column][r.rows]


def _allocating_ops(rows: Chosen) -> Ints:
    time = _memory("time")(rows)
    return rows.view.trace.layer(HostKind.OP).enclosing(_memory("thread")(rows), time, time)


MEMORY = SqlView(
    "memory",
    "Allocations and frees, on the host and on every device.",
    _memory_rows,
    [
        Column("time_us", Kind.NANOSECONDS, "", _memory("time")),
        Column("step", Kind.COUNT, "", lambda r: step_numbers_at(r.view.trace, _memory("time")(r))),
        Column("on_gpu", Kind.FLAG, "", _memory("on_gpu")),
        Column("device", Kind.COUNT, "the allocator's ordinal", _memory("device")),
        Column("address", Kind.COUNT, "", _memory("address")),
        Column("bytes", Kind.SIGNED, "negative for a free", _memory("bytes")),
        Column("allocated_bytes", Kind.COUNT, "the total afterwards", _memory("allocated")),
        Column("reserved_bytes", Kind.COUNT, "likewise", _memory("reserved")),
        Column("op_id", Kind.HOST_ID, "", _allocating_ops),
    ],
    "Record with profile_memory=True.",
)


def _message(name: str, kind: Kind, fact: Callable[[Message], Any]) -> Column[GpuRows]:
    def values(rows: GpuRows) -> Values:
        messages, of_event = rows.messages
        found = list(map(fact, messages))
        if kind == Kind.TEXT:
            return Texts([text or "" for text in found], of_event)
        return np.array([NONE if count is None else count for count in found], np.int64)[of_event]

    return Column(name, kind, "", values)


COLLECTIVES = SqlView(
    "collectives",
    "This rank's communication kernels.",
    lambda source: GpuRows(source.view, source.view.gpu.communication),
    [
        *_GPU_EVENT,
        _message("collective", Kind.TEXT, lambda m: m.collective),
        _message("process_group", Kind.TEXT, lambda m: m.group and m.group.name),
        _message("group_size", Kind.COUNT, lambda m: m.group_size),
        _message("dtype", Kind.TEXT, lambda m: m.dtype),
        _message("in_elements", Kind.COUNT, lambda m: m.elements),
        _message("out_elements", Kind.COUNT, lambda m: m.out_elements),
    ],
)

Costed = list[tuple[Unit, RooflineRow]]


def _cost(name: str, kind: Kind, meaning: str = "") -> Column[Costed]:
    return Column(name, kind, meaning, lambda rows: [getattr(row, name) for _, row in rows])


COSTS = SqlView[Costed](
    "costs",
    "The rows of roofline: one for each op and shape.",
    lambda source: [(unit, roofline_row(source.view, unit, source.arch)) for unit in workload_of(source.view).units],
    [
        Column("cost_key", Kind.COUNT, "", lambda rows: np.arange(len(rows))),
        Column("name", Kind.TEXT, "", lambda rows: [unit.name for unit, _ in rows]),
        *(_cost(name, Kind.TEXT) for name in ("example_id", "category", "shapes")),
        _cost("count", Kind.COUNT, "calls"),
        _cost("time_us", Kind.REAL, "of all calls"),
        _cost("flops", Kind.REAL, "of one call"),
        _cost("bytes", Kind.REAL, "of one call"),
        *(_cost(name, Kind.REAL) for name in ("intensity", "tflops", "tb_per_s", "efficiency_pct")),
        _cost("bound", Kind.TEXT, "compute or memory"),
        _cost("model", Kind.TEXT, "the cost model"),
    ],
)


def _step_rows(source: Source) -> Chosen:
    view, times = source.view, times_of(source.view)
    low, high = view.window
    chosen = (times.end > low) & (view.trace.host.start[view.trace.steps.span] < high)
    return Chosen(view, np.flatnonzero(chosen if view.steps is None else chosen & view.steps))


def _step_host_time(rows: Chosen) -> Ints:
    host, spans = rows.view.trace.host, rows.view.trace.steps.span[rows.rows]
    return host.end[spans] - host.start[spans]


def _serving(name: str, kind: Kind, meaning: str) -> Column[Chosen]:
    def values(rows: Chosen) -> list[Any]:
        steps = rows.view.trace.serving_steps()
        return [getattr(steps[row], name, None) for row in rows.rows.tolist()]

    return Column(name, kind, meaning, values)


STEPS = SqlView(
    "steps",
    "Training or serving steps, each whole.",
    _step_rows,
    [
        Column("id", Kind.HOST_ID, "of its annotation", lambda r: r.view.trace.steps.span[r.rows]),
        Column("step", Kind.COUNT, "", lambda r: r.view.trace.steps.number[r.rows]),
        Column("start_us", Kind.NANOSECONDS, "", lambda r: times_of(r.view).start[r.rows]),
        Column(
            "duration_us",
            Kind.NANOSECONDS,
            "until its GPU work ends",
            lambda r: (times_of(r.view).end - times_of(r.view).start)[r.rows],
        ),
        Column("host_us", Kind.NANOSECONDS, "the annotation alone", _step_host_time),
        Column("gpu_events", Kind.COUNT, "", lambda r: times_of(r.view).events[r.rows]),
        _serving("phase", Kind.TEXT, "prefill, decode or mixed"),
        _serving("requests", Kind.COUNT, ""),
        _serving("tokens", Kind.COUNT, ""),
    ],
    "Record with a profiler schedule and prof.step().",
)

VIEWS: tuple[AnyView, ...] = (KERNELS, COPIES, OPS, LAUNCHES, FRAMES, MEMORY, COLLECTIVES, COSTS, STEPS)
