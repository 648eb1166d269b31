"""How many bytes each rank sent to each other in all-to-alls."""

from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.collectives.kinds import ALL_TO_ALL
from tracelens_mcp.engine.analyses.collectives.meetings import Meetings
from tracelens_mcp.engine.analyses.collectives.messages import Message
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Floats, Ints


@dataclass(frozen=True, eq=False)
class Traffic:
    """One value per pair of global ranks. What a rank sends to itself stays on its GPU."""

    sender: Ints
    receiver: Ints
    bytes: Ints
    unknown_calls: int
    """All-to-alls whose split was not recorded."""


def traffic_of(meetings: Meetings, rank: int | None = None) -> Traffic:
    calls = meetings.calls
    rows = np.flatnonzero(meetings.of_kind({ALL_TO_ALL}) & calls.in_scope & ((calls.rank == rank) | (rank is None)))
    sent: dict[tuple[int, int], Floats] = {}
    alike, unknown = Groups.by(calls.rank[rows], calls.message[rows]), 0
    for call, count in zip(rows[alike.first].tolist(), alike.sizes().tolist(), strict=True):
        if (shares := _bytes_to_each(meetings.message(call))) is None:
            unknown += count
        else:
            key = int(calls.rank[call]), int(meetings.group[call])
            sent[key] = sent.get(key, 0) + count * shares
    nothing = [np.zeros(0, np.int64)]
    sender = np.concatenate([np.full(len(each), own) for (own, _), each in sent.items()] or nothing)
    receiver = np.concatenate([np.asarray(meetings.members(group)) for _, group in sent] or nothing)
    pairs, amounts = Groups.by(sender, receiver), np.concatenate(list(sent.values()) or nothing)
    return Traffic(sender[pairs.first], receiver[pairs.first], np.rint(pairs.sum(amounts)).astype(np.int64), unknown)


def _bytes_to_each(message: Message) -> Floats | None:
    """Splits count rows, and are in the order of the group's members."""
    if message.bytes is None or message.splits is None or not message.group or not message.group.ranks:
        return None
    rows = np.array(message.splits or [1] * len(message.group.ranks), np.float64)
    return message.bytes * rows / max(rows.sum(), 1) if len(rows) == len(message.group.ranks) else None
