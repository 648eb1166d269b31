"""Which ranks of a job an export covers, and what a scope means on each."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.loading.ranks import Part
from tracelens_mcp.engine.outputs.chrome_trace.selection import ALL_TIME, Wanted
from tracelens_mcp.engine.results.export import Detail
from tracelens_mcp.engine.scope import Scope
from tracelens_mcp.engine.text import runs, shorten
from tracelens_mcp.engine.trace.tables import Metadata
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View

_RUN = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")


def chosen_ranks(job: Job, ranks: str) -> list[Part]:
    """`ranks` is "all", or numbers and ranges such as "0-3,7". A range takes the ranks that are there."""
    if ranks.strip().lower() == "all":
        return job.parts
    chosen: set[int | None] = set()
    for text in ranks.strip("[] ").split(","):
        if not (run := _RUN.fullmatch(text)):
            raise TraceLensError("bad_argument", f"ranks is {shorten(ranks, 40)!r}. Give all, or a list such as 0-3,7.")
        low, high = int(run[1]), int(run[2] or run[1])
        if high < low:
            raise TraceLensError("bad_argument", f"The range {low}-{high} in ranks runs backwards. Give {high}-{low}.")
        chosen.update([rank for rank in job.ranks if low <= rank <= high] or [job.part(low).rank])
    return [part for part in job.parts if part.rank in chosen]


def of_ranks(parts: Sequence[Part]) -> str:
    """Such as " of ranks 0-3"; nothing where the trace names no rank."""
    numbers = [part.rank for part in parts if part.rank is not None]
    return f" of rank{'s' if numbers[1:] else ''} {shorten(runs(numbers))}" if numbers else ""


def is_steady(scope: Scope) -> bool:
    return str(scope.step).strip().lower() == "steady"


def metadata_of(parts: Sequence[Part]) -> list[Metadata]:
    """With the rank that each has in its job, which its file may not say."""
    return [dataclasses.replace(part.summary.metadata, rank=part.rank) for part in parts]


def wanted_of_each(job: Job, ranks: Sequence[Metadata], scope: Scope, detail: Detail) -> Iterator[tuple[Trace, Wanted]]:
    """Loads one rank at a time. The first says which steps are steady, and its clock places the time window."""
    if len(ranks) > 1 and is_steady(scope):
        first = View(job.trace(ranks[0].rank), Scope(device=scope.device, step=scope.step))
        numbers = first.trace.steps.number[first.steps]
        scope = dataclasses.replace(scope, step=f"{numbers.min()}-{numbers.max()}")
    for metadata in ranks:
        trace = job.trace(metadata.rank)
        try:
            view = View(trace, scope)
        except TraceLensError as error:
            raise TraceLensError(error.code, f"Rank {metadata.rank}: " * (len(ranks) > 1) + error.message) from None
        ahead_ns = metadata.base_ns - ranks[0].base_ns
        low = ALL_TIME[0] if scope.start_us is None else view.window[0] - ahead_ns
        high = ALL_TIME[1] if scope.end_us is None else view.window[1] - ahead_ns
        yield trace, Wanted(detail, scope.device, view.steps, (low, high))
