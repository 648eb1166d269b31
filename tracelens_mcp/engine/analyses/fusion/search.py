"""Runs the patterns over a sequence, once for each distinct stretch, and gives each call to at most one match."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.fusion.match import AroundAnchor, Match, Pattern, WithinRun
from tracelens_mcp.engine.analyses.fusion.ops import STREAMING, Op, Role
from tracelens_mcp.engine.analyses.fusion.patterns import PATTERNS
from tracelens_mcp.engine.analyses.fusion.sequence import CallSequence
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.naming import BACKWARD_NODE_PREFIX
from tracelens_mcp.engine.trace.view import View

Found = Iterator[tuple[Match, list[Op], Ints]]
"""Each match, the ops that it was found among, and the positions at which those start."""


@dataclass(frozen=True, eq=False)
class Instances:
    """Each call's part in a match."""

    matches: list[Match]
    match: Ints
    """For each position, an index into `matches`, or NONE."""
    instance: Ints
    """Equal for the calls of one instance of a match, and of its backward pass."""
    gradient: Mask
    """Whether the call is part of the match's backward pass."""


def search(view: View, sequence: CallSequence) -> Instances:
    count = len(sequence.tokens)
    found = Instances([], np.full(count, NONE), np.full(count, NONE), np.zeros(count, np.bool_))
    distinct: dict[object, int] = {}
    for pattern in PATTERNS:
        claimed = False
        for match, ops, starts in _matches(pattern, sequence.ops, np.where(found.match < 0, sequence.tokens, NONE)):
            key = (match.pattern, match.shape, match.replacement, *(ops[member] for member in match.members))
            if key not in distinct:
                distinct[key] = len(found.matches)
                found.matches.append(match)
            claimed |= _claim(found, distinct[key], starts[:, None] + np.array(match.members))
        if claimed and view.gpu.backward.any():
            _claim_gradients(view, sequence, found)
    return found


def _matches(pattern: Pattern, ops: list[Op], tokens: Ints) -> Found:
    return (
        _around_anchors(pattern, ops, tokens) if isinstance(pattern, AroundAnchor) else _in_runs(pattern, ops, tokens)
    )


def _around_anchors(pattern: AroundAnchor, ops: list[Op], tokens: Ints) -> Found:
    anchors, reach = np.flatnonzero(_where(ops, pattern.is_anchor)[tokens]), pattern.reach
    padded = np.pad(tokens, reach, constant_values=NONE)
    for window, starts in _stretches(ops, padded, anchors, anchors + 2 * reach + 1):
        if match := pattern.match(window, reach):
            yield match, window, starts - reach


def _in_runs(pattern: WithinRun, ops: list[Op], tokens: Ints) -> Found:
    edges = np.flatnonzero(np.diff(_where(ops, pattern.belongs)[tokens], prepend=False, append=False))
    starts, stops = edges[::2], edges[1::2]
    long = stops - starts > 1
    for run, at in _stretches(ops, tokens, starts[long], stops[long]):
        for match in pattern.matches(run):
            yield match, run, at


def _stretches(ops: list[Op], tokens: Ints, starts: Ints, stops: Ints) -> Iterator[tuple[list[Op], Ints]]:
    """The distinct stretches, each with all of its starts."""
    packed, alike = tokens.astype(np.int32).tobytes(), defaultdict(list)
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        alike[packed[4 * start : 4 * stop]].append(start)
    for stretch, at in alike.items():
        yield [ops[token] for token in np.frombuffer(stretch, np.int32).tolist()], np.array(at)


def _where(ops: list[Op], test: Callable[[Op], bool]) -> Mask:
    return np.array([test(op) for op in ops], np.bool_)


def _claim(found: Instances, match: int, positions: Ints) -> bool:
    """`positions` has a row for each instance. One that overlaps another is dropped whole."""
    positions = positions[(found.match[positions] < 0).all(axis=1)]
    positions = positions[positions[:, 0] > np.append(NONE, positions[:-1, -1])]
    found.match[positions] = match
    found.instance[positions] = positions[:, :1]
    return bool(len(positions))


def _claim_gradients(view: View, sequence: CallSequence, found: Instances) -> None:
    """Give each match the backward work of its ops, and of the views between them, by autograd's own links."""
    host, rows = view.trace.host, sequence.host_row
    free = np.flatnonzero(_where(sequence.ops, _is_fusable_gradient)[sequence.tokens] & (found.match < 0))
    free = free[host.forward[rows[free]] >= 0]
    forward_op = host.forward[rows[free]]

    by_row = Groups.by(rows).first  # the replays of a graph share their ops: the first stands for all
    slot = np.clip(np.searchsorted(rows[by_row], forward_op), 0, len(by_row) - 1)
    after, before = by_row[slot], by_row[np.maximum(slot - 1, 0)]
    encloses = (rows[after] >= forward_op) & (host.end[rows[after]] <= host.end[forward_op])
    encloses &= host.thread[rows[after]] == host.thread[forward_op]
    between = (rows[before] < forward_op) & (forward_op < rows[after])
    between &= found.instance[before] == found.instance[after]

    has_backward = np.array([match.backward is not None for match in found.matches])
    is_attention = np.array([match.pattern == "attention" for match in found.matches])
    is_product = _where(sequence.ops, lambda op: op.role is Role.PRODUCT)[sequence.tokens[free]]
    match = found.match[after]
    linked = (encloses | between) & lookup(has_backward, match, False) & ~found.gradient[after]
    linked &= ~is_product | (encloses & lookup(is_attention, match, False))
    free, after = free[linked], after[linked]
    found.match[free], found.instance[free], found.gradient[free] = found.match[after], found.instance[after], True


def _is_fusable_gradient(op: Op) -> bool:
    """Not the sums that autograd's engine forms where a tensor has several users: some of those would remain."""
    parent = op.call.parent if op.call else None
    accumulates = op.name == "add" and parent is not None and parent.name.startswith(BACKWARD_NODE_PREFIX)
    return op.backward and not accumulates and op.role in {*STREAMING, Role.SOFTMAX, Role.PRODUCT}
