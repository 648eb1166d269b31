"""Ties the ops of a backward pass to the forward ops that they differentiate."""

import re

import numpy as np

from tracelens_mcp.engine.trace.arrays import Groups, first_match
from tracelens_mcp.engine.trace.columns import NONE, Ints, lookup
from tracelens_mcp.engine.trace.naming import BACKWARD_NODE_PREFIX, named
from tracelens_mcp.engine.trace.nesting import Layer
from tracelens_mcp.engine.trace.tables import AutogradFlows, HostKind, HostSpans

_BARE_NODE = re.compile(r"Backward\d*$")  # before 2022 nothing wraps a node


def backward_nodes(host: HostSpans, names: list[str]) -> Layer:
    is_op = host.kind == HostKind.OP
    chosen = is_op.copy()
    chosen[is_op] = named(names, host.name[is_op], lambda name: name.startswith(BACKWARD_NODE_PREFIX))
    if not chosen.any():
        chosen[is_op] = named(names, host.name[is_op], _BARE_NODE.search)
    return Layer(host, chosen)


def find_forward_ops(host: HostSpans, flows: AutogradFlows, ops: Layer, nodes: Layer) -> Ints:
    """The `forward` column: every op inside a backward node gets the node's forward op."""
    forward = np.full(len(host), NONE, np.int32)
    if not len(nodes.rows):
        return forward
    node_of_op = nodes.around(ops.rows)
    numbered = ops.rows[host.sequence[ops.rows] >= 0]
    forward[nodes.rows] = _by_sequence(host, ops.rows[(node_of_op < 0) & (host.sequence[ops.rows] >= 0)], nodes.rows)

    tails, heads = flows.take(~flows.is_backward), flows.take(flows.is_backward)
    started = lookup(_starting_at(host, numbered, tails), first_match(tails.id, heads.id))
    node = nodes.enclosing(heads.thread, heads.time, heads.time + 1)
    whole = (started >= 0) & (node >= 0)
    forward[node[whole]] = started[whole]

    forward[ops.rows] = lookup(forward, node_of_op)
    return forward


def _by_sequence(host: HostSpans, candidates: Ints, nodes: Ints) -> Ints:
    """Several forward ops can show one sequence number; the last of them made the node."""
    latest_first = candidates[np.argsort(host.start[candidates], kind="stable")[::-1]]
    found = lookup(latest_first, first_match(host.sequence[latest_first], host.sequence[nodes]))
    return np.where(lookup(host.start, found) <= host.start[nodes], found, NONE)


def _starting_at(host: HostSpans, candidates: Ints, flows: AutogradFlows) -> Ints:
    innermost_first = candidates[::-1]
    moment = Groups.by(
        np.concatenate([host.thread[innermost_first], flows.thread]),
        np.concatenate([host.start[innermost_first], flows.time]),
    ).of_row
    return lookup(innermost_first, first_match(moment[: len(candidates)], moment[len(candidates) :]))
