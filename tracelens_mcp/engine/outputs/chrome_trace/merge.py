"""Chosen ranks as one file on one clock."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.files import Destination
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.loading.ranks import Part
from tracelens_mcp.engine.outputs.chrome_trace.ranks import chosen_ranks, of_ranks, wanted_of_each
from tracelens_mcp.engine.outputs.chrome_trace.selection import Selection, select
from tracelens_mcp.engine.outputs.chrome_trace.writer import check_trace_path, write_trace
from tracelens_mcp.engine.outputs.exporting import exported, output_file
from tracelens_mcp.engine.progress import report_progress
from tracelens_mcp.engine.results.export import Detail, Export
from tracelens_mcp.engine.scope import Scope
from tracelens_mcp.engine.text import plural, size

_VIEWER_BYTES = 10**9  # of JSON; a browser tab has little room for more
_NOTICES_KEPT = 6


def merge_ranks(
    job: Job,
    scope: Scope,
    output: Path | str,
    destination: Destination,
    *,
    ranks: str | None = None,
    detail: Detail | None = None,
) -> Export:
    """All ranks and devices unless some are named."""
    parts = chosen_ranks(job, ranks or ("all" if scope.rank is None else str(scope.rank)))
    target, detail = check_trace_path(job, destination, output), detail or "ops"
    metadata = [dataclasses.replace(part.summary.metadata, rank=part.rank) for part in parts]
    notices: dict[str, Notice] = {}
    with output_file(destination, target) as file:
        written = write_trace(file, metadata, _selections(job, parts, scope, detail, notices))
    if written.text_bytes > _VIEWER_BYTES:
        message = f"{size(written.text_bytes)} of JSON may be too much for Perfetto. Narrow ranks, step or detail."
        notices["large_export"] = Notice("large_export", message)
    contents = f"{plural(written.gpu_events, 'GPU event')} and {plural(written.host_spans, 'host span')}"
    return exported(
        "perfetto",
        [target],
        f"{contents}{of_ranks(parts)}, at detail {detail}",
        [*job.notices, *list(notices.values())[-_NOTICES_KEPT:]],
        next="Open the file at ui.perfetto.dev, or pass it to any tool as `trace`.",
    )


def _selections(
    job: Job, parts: Sequence[Part], scope: Scope, detail: Detail, notices: dict[str, Notice]
) -> Iterator[Selection]:
    """Of the ranks' warnings, the first of each kind joins `notices`."""
    first_base_ns, first_end_ns = parts[0].summary.metadata.base_ns, 0
    for done, (trace, wanted) in enumerate(wanted_of_each(job, parts, scope, detail)):
        report_progress(done / len(parts), f"Writing rank {done + 1} of {len(parts)}")
        where = f"Rank {trace.metadata.rank}: " if len(parts) > 1 else ""
        ahead_ns = trace.metadata.base_ns - first_base_ns
        end_ns = ahead_ns + int(max(trace.host.end.max(initial=0), trace.gpu.end.max(initial=0)))
        first_end_ns = first_end_ns if done else end_ns
        own = list(trace.metadata.notices)
        if ahead_ns > first_end_ns or end_ns < 0:
            message = f"it shares no instant with rank {parts[0].rank}. Their clocks differ, and are kept as recorded."
            own.append(Notice("clocks_differ", message))
        for notice in own:
            notices.setdefault(notice.code, Notice(notice.code, where + notice.message))
        yield select(trace, wanted)
