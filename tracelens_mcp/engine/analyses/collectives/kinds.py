"""The kinds of collective, however a trace spells them, and how each is judged."""

import re
from functools import lru_cache

UNKNOWN = "unknown"
ALL_TO_ALL = "all_to_all"
SEND, RECV, SEND_RECV = "send", "recv", "send_recv"

POINT_TO_POINT = frozenset({SEND, RECV, SEND_RECV})
ROOTED = frozenset({"broadcast", "reduce", "gather", "scatter"})
"""A rank can finish these before another has started."""

# Longer names come before those that they contain.
_SPELLINGS = {
    "all_reduce": "allreduce|crossdevicereduce",
    "reduce_scatter": "reducescatter",
    "all_gather": "allgather",
    ALL_TO_ALL: "alltoall",
    "broadcast": "broadcast",
    "barrier": "barrier",
    SEND_RECV: "sendrecv",
    SEND: "send",
    RECV: "recv",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}


@lru_cache(maxsize=1024)
def kind_named(name: str) -> str:
    """The kind in a `Collective name`, an annotation, an op or a kernel's name."""
    head = re.split(r"[(<]", name.replace("(anonymous namespace)", ""), maxsplit=1)[0]
    letters = re.sub(r"[_-]", "", head.lower())
    return next((kind for kind, spelling in _SPELLINGS.items() if re.search(spelling, letters)), UNKNOWN)


def bus_factor(kind: str, ranks: int | None) -> float | None:
    """Bus bandwidth over algorithm bandwidth. None where no kernel's duration is a transfer time of known bytes."""
    if ranks is None or ranks < 2:
        return None
    passes = {"all_reduce": 2, "reduce_scatter": 1, "all_gather": 1, ALL_TO_ALL: 1}.get(kind)
    return None if passes is None else passes * (ranks - 1) / ranks
