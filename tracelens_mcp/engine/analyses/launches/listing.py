"""What every view of the launches gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from tracelens_mcp.engine.results.base import Page
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints

RowT = TypeVar("RowT")


@dataclass(frozen=True)
class Listing(Generic[RowT]):
    rows: list[RowT]
    total_rows: int
    count: int
    time_ns: int


def listed(items: Ints, groups: Groups, time_ns: Ints, page: Page, row: Callable[[Ints], RowT]) -> Listing[RowT]:
    """One row for each group of items on the page, longest first. `row` is given positions in `items`."""
    order, members = np.argsort(-groups.sum(time_ns), kind="stable"), groups.members()
    return Listing(
        [row(members[group]) for group in order[page.rows].tolist()], len(groups), len(items), int(time_ns.sum())
    )
