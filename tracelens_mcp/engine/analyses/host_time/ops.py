"""Host ops by their own time, for a trace with no GPU work."""

import numpy as np

from tracelens_mcp.engine.analyses.filters import name_matches
from tracelens_mcp.engine.costs.operands import describe_operands
from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.results.base import Page
from tracelens_mcp.engine.results.top_ops import Grouping, OpRow, TopOps
from tracelens_mcp.engine.text import NAME_WIDTH, shorten
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.naming import named
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.view import View

_SPANS = {"module": HostKind.MODULE, "source": HostKind.FRAME, "annotation": HostKind.ANNOTATION}


def top_host_ops(view: View, by: Grouping, page: Page, name: str | None) -> TopOps:
    trace, host = view.trace, view.trace.host
    kind = _SPANS.get(by, HostKind.OP if trace.has(HostKind.OP) else HostKind.API)
    layer = trace.layer(kind)
    inclusive = view.host_time.overlap(host.start[layer.rows], host.end[layer.rows])
    parent, own = layer.parent_of(layer.rows), inclusive.copy()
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
        return OpRow(
            name=shorten(trace.host_name(example), NAME_WIDTH),
            category=None,
            count=int(counts[group]),
            time_us=0,
            pct=100 * int(times[group]) / total if total else None,
            example_id=trace.host_id(example),
            shapes=shorten(", ".join(describe_operands(trace.host_args(example)))) or None if by == "shape" else None,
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
