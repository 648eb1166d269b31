"""How much of a gap the hardware explains."""

from collections.abc import Sequence

from tracelens_mcp.engine.analyses.compare.fairness import different_gpus
from tracelens_mcp.engine.analyses.compare.matches import Item
from tracelens_mcp.engine.analyses.compare.pair import Side
from tracelens_mcp.engine.analyses.compare.run import Leaf
from tracelens_mcp.engine.analyses.least_time import LeastTime, limit_of
from tracelens_mcp.engine.costs.model import Cost
from tracelens_mcp.engine.findings.comparative.gaps import Gap, summed_us
from tracelens_mcp.engine.text import duration

_NEARLY_ALL = 0.95


def limit_of_leaves(side: Side, leaves: Sequence[Leaf]) -> LeastTime | None:
    """For leaves of one op and shape."""
    if not leaves or any(leaf.bytes is None for leaf in leaves):
        return None
    flops, traffic = sum(leaf.flops or 0 for leaf in leaves), sum(leaf.bytes or 0 for leaf in leaves)
    return limit_of(Cost(round(flops), round(traffic), leaves[0].math, "summed"), side.run.arch)


def efficiency(side: Side, items: Sequence[Item]) -> float | None:
    """Roofline time over measured time; None unless nearly all of the work has a model."""
    modelled = [(limit.time_ns, leaf.time_ns) for _, leaf in items if (limit := limit_of_leaves(side, [leaf]))]
    measured_ns = sum(time for _, time in modelled)
    if not measured_ns or measured_ns < _NEARLY_ALL * sum(leaf.time_ns for _, leaf in items):
        return None
    return sum(least for least, _ in modelled) / measured_ns or None


def efficiency_sentence(gap: Gap) -> str:
    pair = gap.pair
    ours, theirs = efficiency(pair.trace, gap.ours), efficiency(pair.reference, gap.theirs)
    if not ours or not theirs or max(ours, theirs) > 1 or gap.is_tiny:
        return ""
    if not (gpus := different_gpus(pair)):
        return f"It reaches {ours:.0%} of its roofline, and the reference {theirs:.0%}."
    figures = f"It reaches {ours:.0%} of the roofline of {gpus[0]}, and the reference {theirs:.0%} of that of {gpus[1]}"
    measured = _has_measured_ceiling(pair.trace, gap.ours), _has_measured_ceiling(pair.reference, gap.theirs)
    software_us = gap.time_us * (1 - ours / theirs)
    # A published peak understates its side's efficiency, which can only strengthen one of these two conclusions.
    if software_us <= 0 and measured != (True, False):
        return f"{figures}: the hardware explains the gap."
    if software_us >= gap.time_us - gap.reference_us and measured != (False, True):
        return f"{figures}: the gap is in software."
    if measured[0] != measured[1]:
        return f"{figures}, but only that of {gpus[measured.index(True)]} was measured, so the two do not compare."
    return f"{figures}: {duration(software_us)} of the gap is in software, and the rest in hardware."


def _has_measured_ceiling(side: Side, items: Sequence[Item]) -> bool:
    """For its longest work. No kernel reaches a published peak, so the same kernel looks worse against one."""
    limit = limit_of_leaves(side, [max((leaf for _, leaf in items), key=lambda leaf: leaf.time_ns)])
    return limit is not None and limit.time_ns != limit.peak_time_ns


def ceiling_caveat(gap: Gap) -> str | None:
    """Where a slower GPU cannot match the reference however it is tuned."""
    pair, reached = gap.pair, efficiency(gap.pair.trace, gap.ours)
    if not reached or reached > 1 or gap.cause not in ("kernels", "speed") or not different_gpus(pair):
        return None
    least_us = reached * summed_us(pair.trace, gap.ours)
    if least_us <= summed_us(pair.reference, gap.theirs):
        return None
    return f"This GPU's roofline for this work is {duration(least_us)}, so tuning alone cannot close the whole gap."
