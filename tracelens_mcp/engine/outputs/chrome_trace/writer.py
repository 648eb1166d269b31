"""One file from the selections of one or more ranks, with one rank and one batch of text in memory at a time."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.files import Destination
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.outputs.chrome_trace.events import Events
from tracelens_mcp.engine.outputs.chrome_trace.header import header
from tracelens_mcp.engine.outputs.chrome_trace.selection import Selection
from tracelens_mcp.engine.outputs.chrome_trace.tracks import Numbers, Tracks
from tracelens_mcp.engine.progress import check_cancelled
from tracelens_mcp.engine.trace.tables import Metadata

_EVENTS_PER_WRITE = 20_000
_LEAD_NS = 1_000  # tracers write 0 for a time that they lack, so no event may start there


@dataclass
class Written:
    gpu_events: int = 0
    host_spans: int = 0
    text_bytes: int = 0


def write_trace(file: IO[bytes], ranks: Sequence[Metadata], selections: Iterable[Selection]) -> Written:
    """Each rank starts at the `base_ns` given in `ranks`."""
    base_ns = min(metadata.base_ns for metadata in ranks) - _LEAD_NS
    file.write(json.dumps(header(ranks, base_ns))[:-1].encode() + b', "traceEvents": [')
    written, pids, id_base, separator = Written(), Numbers(), 0, "\n"
    for metadata, selection in zip(ranks, selections, strict=True):
        shift_ns = metadata.base_ns - base_ns
        events = Events(selection, Tracks(selection, pids), shift_ns, id_base, stamp_rank=len(ranks) > 1)
        lines = iter(events)
        while batch := ",\n".join(islice(lines, _EVENTS_PER_WRITE)):
            check_cancelled()
            written.text_bytes += file.write((separator + batch).encode())
            separator = ",\n"
        id_base += events.id_count
        written.gpu_events += len(selection.gpu)
        written.host_spans += len(selection.host)
    if not written.gpu_events and not written.host_spans:
        raise TraceLensError("bad_argument", "Nothing of the trace lies in this scope and detail. Widen them.")
    file.write(b"\n]}\n")
    return written


def check_trace_path(job: Job, destination: Destination, path: Path | str) -> Path:
    """A new trace among a job's ranks would be taken for one of them, and the folder would no longer load."""
    target = destination.check(path)
    if target.is_relative_to(job.path) and any(file.is_relative_to(target.parent) for file in job.files):
        raise TraceLensError("not_allowed", f"{target} would become part of {job.path}. Choose another folder.")
    return target
