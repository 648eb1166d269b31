"""The roofline of one call: the longer of its arithmetic and its memory traffic, each at the GPU's ceiling."""

from dataclasses import dataclass

from tracelens_mcp.engine.costs.model import Cost
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.results.roofline import Bound


@dataclass(frozen=True)
class Limit:
    """The least time that one call can take."""

    time_ns: float
    bound: Bound
    ceiling: str
    """Such as "708 TFLOPS" or "5.3 TB/s"."""
    peak_time_ns: float | None


def limit_of(cost: Cost | None, arch: Arch | None) -> Limit | None:
    """None without a cost, a GPU model, or a ceiling for the op's math."""
    if cost is None or arch is None:
        return None
    ceiling = arch.ceiling(cost.math) if cost.flops and cost.math else None
    if cost.flops and ceiling is None:
        return None
    memory_ns = cost.bytes / arch.bandwidth_gb_per_s
    if cost.flops and ceiling and (compute_ns := cost.flops / ceiling.tflops / 1000) >= memory_ns:
        peak_ns = cost.flops / ceiling.peak_tflops / 1000 if ceiling.peak_tflops else None
        return Limit(compute_ns, "compute", f"{ceiling.tflops:g} TFLOPS", peak_ns)
    peak_ns = cost.bytes / arch.peak_bandwidth_gb_per_s if arch.peak_bandwidth_gb_per_s else None
    return Limit(memory_ns, "memory", f"{arch.bandwidth_gb_per_s / 1000:g} TB/s", peak_ns)
