"""From an id in a result back to its row."""

import re
from dataclasses import dataclass

from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.text import shorten
from tracelens_mcp.engine.trace.trace import Trace

_ID = re.compile(r"(?:r(\d{1,9}))?([hg])(\d{1,18})", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Located:
    trace: Trace
    on_gpu: bool
    row: int


def locate(job: Job, event_id: str, rank: int | None = None) -> Located:
    """`rank` is for an id that names none."""
    if not (found := _ID.fullmatch(event_id.strip())):
        raise TraceLensError(
            "bad_argument",
            f"{shorten(event_id, 40)!r} is not an id. Pass one from a result on this trace: h12 (host), g7 (GPU), "
            "r3g7 (rank 3's) or compute-p1 (a finding).",
        )
    trace, on_gpu, row = job.trace(int(found[1]) if found[1] else rank), found[2] in "gG", int(found[3])
    if row >= (count := len(trace.gpu if on_gpu else trace.host)):
        raise TraceLensError(
            "not_found",
            f"There is no {found[0]}: the trace has {count:,} {'GPU' if on_gpu else 'host'} events. An id belongs to "
            "the trace and the capture that it came from.",
        )
    return Located(trace, on_gpu, row)
