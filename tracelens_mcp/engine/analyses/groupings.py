"""The groupings that `top_ops` and `compare` offer."""

from collections.abc import Callable

import numpy as np

from tracelens_mcp.engine.analyses import owners
from tracelens_mcp.engine.analyses.owners import Labelling
from tracelens_mcp.engine.analyses.workload import workload_of
from tracelens_mcp.engine.costs.operands import describe_operands
from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.results.top_ops import Grouping
from tracelens_mcp.engine.trace.columns import Ints, lookup
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.view import View

_HOW_TO_RECORD = {
    "shape": "torch.profiler and record_shapes=True",
    "module": "torch.profiler and with_stack=True",
    "source": "torch.profiler and with_stack=True",
    "annotation": "record_function, NVTX or ROCTx ranges",
}


def by_category(view: View) -> Labelling:
    return workload_of(view).categories


@memoised
def shapes_of(view: View) -> Labelling:
    """The tensor arguments of each event's op, such as "(8,64) bf16, (64,) fp32"; empty if unknown."""
    args = lookup(view.trace.host.args, view.gpu.op)
    return Labelling.by([args], lambda event: ", ".join(describe_operands(view.trace.blob(int(args[event])))))


@memoised
def by_shape(view: View) -> Labelling:
    ops, shapes = owners.by_op(view), shapes_of(view)
    return Labelling.by(
        [ops.of_event, shapes.of_event], lambda event: f"{ops.label(event)} {shapes.label(event)}".strip()
    )


GROUPINGS: dict[Grouping, Callable[[View], Labelling]] = {
    "op": owners.by_op,
    "category": by_category,
    "shape": by_shape,
    "kernel": owners.by_kernel,
    "module": owners.by_module,
    "source": owners.by_source,
    "annotation": owners.by_annotation,
}


def counted_calls(view: View, by: Grouping) -> Ints:
    """What a grouping's `count` counts the distinct values of."""
    events = -1 - np.arange(len(view))
    if by == "kernel":
        return events
    calls = owners.owner_calls(view)
    return calls if by in ("op", "shape") else np.where(view.gpu.op >= 0, calls, events)


def unrecorded_notices(view: View, by: Grouping) -> list[Notice]:
    """A warning if the trace lacks what this grouping goes by."""
    if by not in _HOW_TO_RECORD or not len(view):
        return []
    labels = (shapes_of(view) if by == "shape" else GROUPINGS[by](view)).labels
    if set(labels) - {"", owners.UNATTRIBUTED}:
        return []
    return [Notice("not_recorded", f"No GPU work here has a recorded {by}. Record with {_HOW_TO_RECORD[by]}.")]
