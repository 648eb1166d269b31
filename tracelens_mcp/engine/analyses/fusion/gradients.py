"""Gives each match the backward work of its ops, by autograd's own links."""

import numpy as np

from tracelens_mcp.engine.analyses.fusion.instances import Instances
from tracelens_mcp.engine.analyses.fusion.ops import STREAMING, Op, Role
from tracelens_mcp.engine.analyses.fusion.sequence import CallSequence
from tracelens_mcp.engine.trace.columns import Ints, Mask, lookup
from tracelens_mcp.engine.trace.naming import named
from tracelens_mcp.engine.trace.tables import HostSpans
from tracelens_mcp.engine.trace.view import View

_FUSABLE = STREAMING | {Role.SOFTMAX, Role.PRODUCT}


def claim_gradients(view: View, sequence: CallSequence, found: Instances) -> None:
    host, rows = view.trace.host, sequence.host_row
    free = np.flatnonzero(sequence.where(_is_fusable, (found.match < 0) & (lookup(host.forward, rows) >= 0)))
    # A custom or compiled function is one node for any amount of work.
    free = free[named(view.trace.names, host.name[host.forward[rows[free]]], lambda name: name.startswith("aten::"))]
    origin = host.forward[rows[free]]

    # The calls on each side of the forward op's start. The replays of a graph share ops: the first stands for all.
    distinct, position = np.unique(rows, return_index=True)
    slot = np.minimum(np.searchsorted(distinct, origin), len(distinct) - 1)
    after, before = position[slot], position[np.maximum(slot - 1, 0)]
    owns = _encloses(host, origin, rows[after])
    is_view_inside = (rows[before] < origin) & (origin < rows[after])
    is_view_inside &= found.instance[before] == found.instance[after]

    match = found.match[after]
    has_backward = lookup(np.array([each.backward is not None for each in found.matches]), match, False)
    is_product = sequence.where(lambda op: op.role is Role.PRODUCT, np.isin(np.arange(len(rows)), (free, after)))
    linked = (owns | is_view_inside) & has_backward & ~found.gradient[after]
    linked &= ~is_product[free] | (owns & is_product[after])
    free, after = free[linked], after[linked]
    found.match[free], found.instance[free], found.gradient[free] = found.match[after], found.instance[after], True


def _is_fusable(op: Op) -> bool:
    """Some of the engine's own sums would remain, so none is counted."""
    return op.backward and op.role in _FUSABLE and not op.accumulates


def _encloses(host: HostSpans, outer: Ints, inner: Ints) -> Mask:
    inside: Mask = (inner >= outer) & (host.thread[inner] == host.thread[outer]) & (host.end[inner] <= host.end[outer])
    return inside
