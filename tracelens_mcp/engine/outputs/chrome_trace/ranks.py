"""Which ranks of a job an export covers."""

import re

from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.loading.ranks import Part
from tracelens_mcp.engine.text import shorten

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
