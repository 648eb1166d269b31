"""Runs the patterns over a sequence, once for each distinct stretch, and gives each call to at most one match."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tracelens_mcp.engine.analyses.fusion.gradients import claim_gradients
from tracelens_mcp.engine.analyses.fusion.instances import Instances
from tracelens_mcp.engine.analyses.fusion.match import AroundAnchor, Match, Pattern, WithinRun
from tracelens_mcp.engine.analyses.fusion.ops import Op
from tracelens_mcp.engine.analyses.fusion.patterns import PATTERNS
from tracelens_mcp.engine.analyses.fusion.sequence import CallSequence
from tracelens_mcp.engine.trace.columns import NONE, Ints
from tracelens_mcp.engine.trace.memo import OnDemand
from tracelens_mcp.engine.trace.view import View

Found = Iterator[tuple[Match, list[Op], Ints]]
"""Each match, the ops that it was found among, and the positions at which those start."""


def search(view: View, sequence: CallSequence) -> Instances:
    found = Instances(len(sequence.tokens))
    for pattern in PATTERNS:
        known = len(found.matches)
        for match, ops, starts in _matches(pattern, sequence, np.where(found.match < 0, sequence.tokens, NONE)):
            found.claim(match, [ops[member] for member in match.members], starts[:, None] + np.array(match.members))
        if len(found.matches) > known and view.gpu.backward.any():
            claim_gradients(view, sequence, found)
    return found


def _matches(pattern: Pattern, sequence: CallSequence, tokens: Ints) -> Found:
    """`tokens` are the sequence's own, with NONE for calls that are taken."""
    if isinstance(pattern, AroundAnchor):
        return _around_anchors(pattern, sequence, tokens)
    return _in_runs(pattern, sequence, tokens)


def _around_anchors(pattern: AroundAnchor, sequence: CallSequence, tokens: Ints) -> Found:
    ops, reach, free = sequence.ops, pattern.reach, tokens != NONE
    loose_so_far = np.cumsum(np.pad(sequence.loose & free, (reach + 1, reach)))
    near_loose = loose_so_far[2 * reach + 1 :] > loose_so_far[: len(tokens)]
    anchors = np.flatnonzero(sequence.where(pattern.is_anchor, free & near_loose))
    padded = np.pad(tokens, reach, constant_values=NONE)
    for window, starts in _stretches(ops, padded, anchors, anchors + 2 * reach + 1):
        if match := pattern.match(window, reach):
            yield match, window, starts - reach


def _in_runs(pattern: WithinRun, sequence: CallSequence, tokens: Ints) -> Found:
    belongs = sequence.where(pattern.belongs, sequence.loose & (tokens != NONE))
    edges = np.flatnonzero(np.diff(belongs, prepend=False, append=False))
    starts, stops = edges[::2], edges[1::2]
    long = stops - starts > 1
    for run, at in _stretches(sequence.ops, tokens, starts[long], stops[long]):
        for match in pattern.matches(run):
            yield match, run, at


def _stretches(ops: OnDemand[Op], tokens: Ints, starts: Ints, stops: Ints) -> Iterator[tuple[list[Op], Ints]]:
    """The distinct stretches, each with all of its starts."""
    packed, alike = (tokens % len(ops)).astype(np.int32).tobytes(), defaultdict(list)
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        alike[packed[4 * start : 4 * stop]].append(start)
    for stretch, at in alike.items():
        yield ops.at(np.frombuffer(stretch, np.int32).tolist()), np.array(at)
