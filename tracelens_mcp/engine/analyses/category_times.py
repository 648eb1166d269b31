"""Each category's share of a timeline."""

from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.timeline import credited_ns
from tracelens_mcp.engine.analyses.workload import COMMUNICATION, MEMCPY, workload_of
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.view import View


@dataclass(frozen=True)
class CategoryTime:
    category: str
    time_us: float
    """Credited time, so the categories add up to the timeline's computation."""
    signatures: int
    """Distinct ops and shapes."""


@memoised
def compute_categories(view: View) -> list[CategoryTime]:
    """Longest first."""
    workload = workload_of(view)
    labels = workload.categories.labels
    times = np.bincount(workload.categories.of_event, credited_ns(view), len(labels))
    found = [
        CategoryTime(category, time / 1000, int(workload.category.where(category.__eq__).sum()))
        for category, time in zip(labels, times.tolist(), strict=True)
        if category not in (COMMUNICATION, MEMCPY)
    ]
    return sorted(found, key=lambda each: (-each.time_us, each.category))
