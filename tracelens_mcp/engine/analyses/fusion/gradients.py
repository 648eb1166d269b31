"""Gives each match the backward work of its ops, by autograd's own links."""

import numpy as np

from tracelens_mcp.engine.analyses.fusion.instances import Instances
from tracelens_mcp.engine.analyses.fusion.ops import STREAMING, Op, Role
from tracelens_mcp.engine.analyses.fusion.sequence import CallSequence, where
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.tables import HostSpans
from tracelens_mcp.engine.trace.view import View

_FUSABLE = STREAMING | {Role.SOFTMAX, Role.PRODUCT}


def claim_gradients(view: View, sequence: CallSequence, found: Instances) -> None:
    host, rows = view.trace.host, sequence.host_row
    free = np.flatnonzero(where(sequence.ops, _is_fusable)[sequence.tokens] & (found.match < 0))
    free = free[host.forward[rows[free]] >= 0]
    origin = host.forward[rows[free]]

    # The calls on each side of the forward op's start. The replays of a graph share ops: the first stands for all.
    distinct, position = np.unique(rows, return_index=True)
    slot = np.minimum(np.searchsorted(distinct, origin), len(distinct) - 1)
    after, before = position[slot], position[np.maximum(slot - 1, 0)]
    owns = _encloses(host, origin, rows[after])
    is_view_inside = (rows[before] < origin) & (origin < rows[after])
    is_view_inside &= found.instance[before] == found.instance[after]
    # A custom autograd function may hold more than the match, and its backward pass then does too.
    holds_more = _encloses(host, origin, lookup(rows, _following(found)[after]))

    match = found.match[after]
    has_backward = lookup(np.array([each.backward is not None for each in found.matches]), match, False)
    is_product = where(sequence.ops, lambda op: op.role is Role.PRODUCT)[sequence.tokens]
    linked = (owns | is_view_inside) & ~holds_more & has_backward & ~found.gradient[after]
    linked &= ~is_product[free] | (owns & is_product[after])
    free, after = free[linked], after[linked]
    found.match[free], found.instance[free], found.gradient[free] = found.match[after], found.instance[after], True


def _is_fusable(op: Op) -> bool:
    """Some of the engine's own sums would remain, so none is counted."""
    return op.backward and op.role in _FUSABLE and not op.accumulates


def _encloses(host: HostSpans, outer: Ints, inner: Ints) -> Mask:
    inside: Mask = (inner >= outer) & (host.thread[inner] == host.thread[outer]) & (host.end[inner] <= host.end[outer])
    return inside


def _following(found: Instances) -> Ints:
    """For each call of a forward instance, the position after the instance's last; NONE at the sequence's end."""
    members = np.flatnonzero((found.match >= 0) & ~found.gradient)
    stop = np.zeros(len(found.match), np.int64)
    np.maximum.at(stop, found.instance[members], members + 1)
    following: Ints = stop[found.instance]
    following[following == len(stop)] = NONE
    return following
