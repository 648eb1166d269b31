"""Answers `top_ops`: ranks what the GPU's time went to, or the host's in a trace with no GPU work."""

import numpy as np

from tracelens_mcp.engine.analyses.shared import owners
from tracelens_mcp.engine.analyses.shared.groupings import (
    GROUPINGS,
    by_category,
    category_matches,
    counted_calls,
    name_matches,
    no_match_notice,
    shapes_of,
    unrecorded_notices,
)
from tracelens_mcp.engine.costs.operands import describe_operands
from tracelens_mcp.engine.results.base import ALL_ROWS, Page
from tracelens_mcp.engine.results.top_ops import Grouping, OpRow, TopOps
from tracelens_mcp.engine.runtime.errors import Notice
from tracelens_mcp.engine.runtime.text import NAME_WIDTH, shorten
from tracelens_mcp.engine.trace.arrays import Groups, named
from tracelens_mcp.engine.trace.columns import Ints, Mask
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.view import View

_HOST_KIND_BY_GROUPING = {"module": HostKind.MODULE, "source": HostKind.FRAME, "annotation": HostKind.ANNOTATION}

_NEXT = {
    "category": "top_ops with category=NAME lists its ops.",
    "op": "top_ops with by=shape, module or source and name=OP says where it comes from; roofline, how well it runs.",
}


def top_ops(
    view: View,
    by: Grouping = "op",
    page: Page = ALL_ROWS,
    *,
    category: str | None = None,
    name: str | None = None,
    keyword: str | None = None,
) -> TopOps:
    """Rank the groups of one grouping by GPU time, among the events that pass the filters."""
    if not view.trace.busy_by_device():
        return _top_host_ops(view, by, page, name)
    chosen, notices = _filtered(view, by, category, name, keyword)
    events, labelling, categories = np.flatnonzero(chosen), GROUPINGS[by](view), by_category(view)
    groups, durations = Groups.by(labelling.of_event[events]), view.durations[events]
    times, counts = groups.sum(durations), groups.count_distinct(counted_calls(view, by)[events])
    examples = events[groups.heaviest(np.arange(len(events)), durations)]
    main_category = events[groups.heaviest(categories.of_event[events], durations)]
    total = int(view.durations.sum())

    def row(group: int) -> OpRow:
        example = int(examples[group])
        shapes = shorten(shapes_of(view).label(example), NAME_WIDTH) if by == "shape" else None
        launch = view.trace.launch_shape(int(view.rows[example])) if by == "kernel" else None
        return OpRow(
            name=shorten((owners.by_op(view) if by == "shape" else labelling).label(example), NAME_WIDTH),
            category=categories.label(int(main_category[group])),
            count=int(counts[group]),
            time_us=int(times[group]) / 1000,
            pct=100 * int(times[group]) / total if total else None,
            example_id=view.event_id(example) if by == "kernel" else owners.example_id(view, example),
            shapes=shapes or None,
            grid=launch.grid if launch else None,
            block=launch.block if launch else None,
        )

    order: Ints = np.lexsort((groups.first, -times))
    return TopOps(
        by=by,
        time_us=int(times.sum()) / 1000,
        rows=[row(group) for group in order[page.rows].tolist()],
        **page.fields(len(groups)),
        scope=view.covered(),
        warnings=[*view.notices, *unrecorded_notices(view, by), *notices],
        next=_NEXT.get(by, "inspect with an example_id gives its full name, arguments and stack."),
    )


def _filtered(
    view: View, by: Grouping, category: str | None, name: str | None, keyword: str | None
) -> tuple[Mask, list[Notice]]:
    """Mark the events that pass every filter, and warn of each filter that matches nothing."""
    chosen, notices = np.ones(len(view), np.bool_), []

    def keep(matching: Mask, what: str, wanted: str, present: list[str]) -> None:
        np.logical_and(chosen, matching, out=chosen)
        if len(view) and not matching.any():
            notices.append(no_match_notice(what, wanted, present))

    if category:
        categories = by_category(view)
        keep(categories.where(lambda label: category_matches(category, label)), "category", category, categories.labels)
    if name:
        rows, ops = (owners.by_op if by == "shape" else GROUPINGS[by])(view), owners.by_op(view)
        names = name_matches(name, rows.labels + ops.labels)
        keep(rows.where(names.__contains__) | ops.where(names.__contains__), "name", name, rows.labels + ops.labels)
    if keyword:
        keep(_has_keyword(view, keyword.lower()), "kernel name or metadata", keyword, [])
    return chosen, notices


def _has_keyword(view: View, keyword: str) -> Mask:
    """Mark the events whose name or recorded arguments hold the keyword."""
    blobs, blob_of_event = np.unique(view.gpu.args, return_inverse=True)
    in_blob = np.array([keyword in str(list(view.trace.blob(blob).values())).lower() for blob in blobs.tolist()], bool)
    found: Mask = in_blob[blob_of_event] | owners.by_kernel(view).where(lambda label: keyword in label.lower())
    return found


def _top_host_ops(view: View, by: Grouping, page: Page, name: str | None) -> TopOps:
    """Rank host spans by their own time, for a trace with no GPU work."""
    trace, host = view.trace, view.trace.host
    kind = _HOST_KIND_BY_GROUPING.get(by, HostKind.OP if trace.has(HostKind.OP) else HostKind.API)
    layer = trace.layer(kind)
    inclusive = view.host_time.overlap(host.start[layer.rows], host.end[layer.rows])
    parent, own = layer.parents(), inclusive.copy()
    np.subtract.at(own, np.searchsorted(layer.rows, parent[parent >= 0]), inclusive[parent >= 0])
    own = np.maximum(own, 0)  # children that overlap each other can add up to more than their parent
    total = int(own.sum())

    kept = view.host_time.overlap(host.start[layer.rows], host.end[layer.rows] + 1) > 0
    if name:
        wanted = name_matches(name, (trace.names[index] for index in np.unique(host.name[layer.rows]).tolist()))
        kept &= named(trace.names, host.name[layer.rows], wanted.__contains__)
    rows, own = layer.rows[kept], own[kept]
    groups = Groups.by(host.name[rows], host.args[rows]) if by == "shape" else Groups.by(host.name[rows])
    times, counts, examples = groups.sum(own), groups.sizes(), rows[groups.heaviest(rows, own)]

    def row(group: int) -> OpRow:
        example = int(examples[group])
        shapes = shorten(", ".join(describe_operands(trace.host_args(example)))) if by == "shape" else None
        return OpRow(
            name=shorten(trace.host_name(example), NAME_WIDTH),
            category=None,
            count=int(counts[group]),
            time_us=0,
            pct=100 * int(times[group]) / total if total else None,
            example_id=trace.host_id(example),
            shapes=shapes or None,
            host_us=int(times[group]) / 1000,
        )

    notice = Notice("host_time", "With no GPU work, rows are host spans ranked by their own time (host_us).")
    return TopOps(
        by=by,
        time_us=0,
        rows=[row(group) for group in np.lexsort((groups.first, -times))[page.rows].tolist()],
        **page.fields(len(groups)),
        scope=view.covered(),
        warnings=[*view.notices, notice],
        next="inspect with an example_id gives its arguments and stack.",
    )
