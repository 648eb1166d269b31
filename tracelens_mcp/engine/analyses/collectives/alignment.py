"""Which of one rank's calls is which of another's, where they carry no sequence numbers."""

from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.trace.arrays import occurrence
from tracelens_mcp.engine.trace.columns import NONE, Ints

TOGETHER_NS = 50_000  # one collective ends within this on all ranks, plus a share of its shortest kernel
TOGETHER_SHARE = 0.25
ANCHORS = 3
OFFSETS_PER_ANCHOR = 64


@dataclass(frozen=True, eq=False)
class Lane:
    """One rank's calls on one channel, in the order issued."""

    signature: Ints
    """Equal for calls of the same type, dtype and size."""
    step: Ints
    start: Ints
    end: Ints


def align(lane: Lane, reference: Lane) -> Ints:
    """For each call, its position in the reference, else NONE."""
    same_steps = np.array_equal(lane.step, reference.step) or not np.intersect1d(lane.step, reference.step).size
    if np.array_equal(lane.signature, reference.signature) and same_steps:
        return np.arange(len(lane.end))
    # Training repeats itself, so sizes cannot say which call was lost or how far the recordings are shifted.
    matched = _ending_together(lane, reference, 0)
    if 2 * (matched >= 0).sum() <= len(matched):
        others = (_ending_together(lane, reference, offset) for offset in _likely_offsets(lane, reference))
        matched = max((matched, *others), key=lambda each: int((each >= 0).sum()))
    return _filled(matched, lane.signature, reference.signature)


def _ending_together(lane: Lane, reference: Lane, offset: int) -> Ints:
    order = np.argsort(reference.end, kind="stable")
    ends, end = reference.end[order], lane.end - offset
    after = np.minimum(np.searchsorted(ends, end), len(ends) - 1)
    before = np.maximum(after - 1, 0)
    nearest = order[np.where(abs(ends[before] - end) <= abs(ends[after] - end), before, after)]
    miss = abs(reference.end[nearest] - end)
    shortest = np.minimum(lane.end - lane.start, (reference.end - reference.start)[nearest])
    fits = (lane.signature == reference.signature[nearest]) & (miss <= TOGETHER_NS + TOGETHER_SHARE * shortest)
    matched, closest_first = np.where(fits, nearest, NONE), np.argsort(miss, kind="stable")
    matched[closest_first[occurrence(matched[closest_first]) > 0]] = NONE
    return matched


def _likely_offsets(lane: Lane, reference: Lane) -> list[int]:
    """The clock offsets that would make a few of the lane's calls end with one like them, smallest first."""
    offsets: set[int] = set()
    for anchor in (len(lane.end) * np.arange(1, ANCHORS + 1) // (ANCHORS + 1)).tolist():
        alike = np.flatnonzero(reference.signature == lane.signature[anchor])
        near = alike[np.argsort(abs(alike - anchor), kind="stable")[:OFFSETS_PER_ANCHOR]]
        offsets.update((lane.end[anchor] - reference.end[near]).tolist())
    return sorted(offsets, key=abs)


def _filled(matched: Ints, signature: Ints, reference: Ints) -> Ints:
    """A broadcast or an eager send need not end with its peers. Runs that agree between two matches are paired."""
    found = np.flatnonzero(matched >= 0)
    if not len(found):
        return matched
    own, other = np.r_[-1, found, len(signature)], np.r_[-1, matched[found], len(reference)]
    for gap in np.flatnonzero(np.diff(own) > 1).tolist():
        mine, theirs = np.arange(own[gap] + 1, own[gap + 1]), np.arange(other[gap] + 1, other[gap + 1])
        if gap == 0:  # before the first match, count back from it
            shared = min(len(mine), len(theirs))
            mine, theirs = mine[len(mine) - shared :], theirs[len(theirs) - shared :]
        elif gap == len(found):
            mine, theirs = mine[: len(theirs)], theirs[: len(mine)]
        if np.array_equal(signature[mine], reference[theirs]) and not np.isin(theirs, matched).any():
            matched[mine] = theirs
    return matched
