"""Which calls, on which ranks, are one collective."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.collectives.alignment import Lane, align
from tracelens_mcp.engine.analyses.collectives.kinds import ALL_TO_ALL, POINT_TO_POINT, SEND
from tracelens_mcp.engine.analyses.collectives.messages import Group, Message
from tracelens_mcp.engine.analyses.collectives.survey import Calls
from tracelens_mcp.engine.trace.arrays import Groups, occurrence
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask
from tracelens_mcp.engine.trace.tables import Interner


@dataclass(frozen=True)
class Channel:
    """Calls that every member makes in the same order."""

    group: Group | None
    route: tuple[int, int] | None = None
    """Sender and receiver."""
    collective: str | None = None
    """With no group recorded, each kind is paired apart: two kinds may belong to two groups."""


@dataclass(frozen=True, eq=False)
class Pairing:
    """One value per call."""

    instance: Ints
    """Equal for the calls of one collective. A call that could not be paired has one to itself."""
    members: Ints
    """How many ranks take part; NONE if unknown."""
    channel: Ints
    by_order: Mask
    """Paired without sequence numbers, so the times must bear it out."""

    def without(self, doubted: Mask) -> "Pairing":
        alone = np.where(doubted, -1 - np.arange(len(doubted)), self.instance)
        return Pairing(Groups.by(alone).of_row, self.members, self.channel, self.by_order & ~doubted)


def pair_calls(calls: Calls, messages: Sequence[Message], present: Collection[int], world_size: int | None) -> Pairing:
    channels, channel = _channels(calls, messages, world_size)
    signatures = Interner[Hashable]()
    signature = np.array([signatures[_signature(message)] for message in messages], np.int64)[calls.message]
    number, members = -1 - np.arange(len(calls)), np.full(len(calls), NONE)
    by_order = np.zeros(len(calls), np.bool_)
    # Some PyTorch versions count sends and receives in a group's numbers, which then differ from rank to rank.
    with_routes = {each.group for each in channels if each.route}
    issued = np.lexsort((calls.start, np.where(calls.issued >= 0, calls.issued, calls.start), calls.rank))
    for part in Groups.by(channel[issued]).members():
        rows = issued[part]
        if channel[rows[0]] == NONE:
            continue
        key, ranks = channels[int(channel[rows[0]])], calls.rank[rows]
        lanes = np.split(rows, np.flatnonzero(np.diff(ranks)) + 1)
        size = 2 if key.route else key.group.size if key.group else world_size
        everyone = size == len(lanes) or (key.group and key.group.ranks and all(r in present for r in key.group.ranks))
        members[rows] = size or NONE
        if not key.route and key.group and key.group not in with_routes and (calls.sequence[rows] >= 0).all():
            repeat = occurrence(Groups.by(ranks, calls.sequence[rows]).of_row)
            number[rows] = Groups.by(calls.sequence[rows], repeat, signature[rows]).of_row
        elif everyone and len(lanes) > 1:
            position = _aligned(calls, signature, lanes)
            number[rows], by_order[rows] = np.where(position >= 0, position, number[rows]), True
    return Pairing(Groups.by(channel, number).of_row, members, channel, by_order)


def _aligned(calls: Calls, signature: Ints, lanes: Sequence[Ints]) -> Ints:
    each = [Lane(signature[rows], calls.step[rows], calls.start[rows], calls.end[rows]) for rows in lanes]
    reference = max(each, key=lambda lane: len(lane.end))
    return np.concatenate([align(lane, reference) for lane in each])


def _channels(calls: Calls, messages: Sequence[Message], world_size: int | None) -> tuple[list[Channel], Ints]:
    # Where other kernels have launches, one without was queued before recording began, and says nothing of itself.
    unlinked = (calls.issued < 0) & np.isin(calls.rank, calls.rank[calls.issued >= 0])
    alike, channels, numbers = Groups.by(calls.rank, calls.message, unlinked), Interner[Channel](), []
    for call in alike.first.tolist():
        message = messages[int(calls.message[call])]
        key = None if unlinked[call] and not message.group else _channel(message, int(calls.rank[call]), world_size)
        numbers.append(NONE if key is None else channels[key])
    return list(channels), np.array(numbers, np.int64)[alike.of_row]


def _channel(message: Message, rank: int, world_size: int | None) -> Channel | None:
    if message.collective in POINT_TO_POINT:
        if message.peer is None:
            return None
        return Channel(message.group, (rank, message.peer) if message.collective == SEND else (message.peer, rank))
    if message.group:
        return Channel(message.group)
    return Channel(None, collective=message.collective) if message.group_size in (None, world_size) else None


def _signature(message: Message) -> Hashable:
    """What all ranks of one collective must agree on."""
    if message.collective in POINT_TO_POINT:
        return message.dtype, message.elements
    if message.collective == ALL_TO_ALL:
        return ALL_TO_ALL, message.dtype
    even = message.collective not in ("gather", "scatter")
    return message.collective, message.dtype, message.elements if even else None
