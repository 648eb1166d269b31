"""The costs of all of a view's op groups, as columns, for the code that sums or filters them."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tracelens_mcp.engine.analyses.shared.op_groups import op_groups_of
from tracelens_mcp.engine.analyses.shared.owners import Labelling
from tracelens_mcp.engine.costs.model import Cost
from tracelens_mcp.engine.trace.columns import Floats, Ints, Mask
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.view import View

_COSTS_KEPT = 4096  # of the longest groups, which rules and rows ask for again; a whole `Cost` takes about a kilobyte


@dataclass(frozen=True, eq=False)
class CostColumns:
    """The main fields of many costs. A label is empty where a cost has none, or where there is no cost."""

    is_known: Mask
    has_flops: Mask
    flops: NDArray[np.object_]
    """Python's own integers, since they and their sums can pass 64 bits; 0 where there is no count."""
    rated_bytes: Floats
    """NaN where there is no cost, or where it is unrated."""
    model: Labelling
    math: Labelling
    dtype: Labelling

    @classmethod
    def of(cls, costs: Iterable[Cost | None]) -> Self:
        """Gather the fields, holding one cost at a time."""
        rows = np.fromiter(chain.from_iterable(map(_fields, costs)), object).reshape(-1, len(_Fields._fields))
        columns = dict(zip(_Fields._fields, rows.T, strict=True))
        return cls(
            is_known=columns["is_known"].astype(np.bool_),
            has_flops=columns["has_flops"].astype(np.bool_),
            flops=columns["flops"].copy(),
            rated_bytes=columns["rated_bytes"].astype(np.float64),
            model=Labelling.of(columns["model"].tolist()),
            math=Labelling.of(columns["math"].tolist()),
            dtype=Labelling.of(columns["dtype"].tolist()),
        )

    def take(self, rows: Ints) -> Self:
        """Select rows."""
        return type(self)(*(column.take(rows) for column in vars(self).values()))


@memoised
def cost_columns_of(view: View) -> CostColumns:
    """Cost every op group of the view."""
    return CostColumns.of(op_groups_of(view).costs.scan(keep=_COSTS_KEPT))


class _Fields(NamedTuple):
    """One row of `CostColumns`. The defaults are those of an op group without a cost."""

    is_known: bool = False
    has_flops: bool = False
    flops: int = 0
    rated_bytes: float = np.nan
    model: str = ""
    math: str = ""
    dtype: str = ""


def _fields(cost: Cost | None) -> _Fields:
    if cost is None:
        return _Fields()
    return _Fields(
        is_known=True,
        has_flops=cost.flops is not None,
        flops=cost.flops or 0,
        rated_bytes=np.nan if cost.unrated else cost.bytes,
        model=cost.model,
        math=cost.math or "",
        dtype=cost.dtype or "",
    )
