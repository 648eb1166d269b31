"""How fast a call could be. docs/compute-findings.md gives the grounds for each share."""

from dataclasses import dataclass

from tracelens_mcp.engine.analyses.estimate.calibration import calibration_for
from tracelens_mcp.engine.analyses.least_time import Limit
from tracelens_mcp.engine.costs.model import Cost
from tracelens_mcp.engine.findings.compute.work import Work
from tracelens_mcp.engine.hardware.arch import Arch

_LEAST_SHARE = 0.7
_STREAMING_SHARE = 0.75
_GEMM_SHARE = 0.8
_STREAMING_CATEGORIES = ("elementwise", "triton", "optimizer", "multi_tensor_apply", "gemm")


@dataclass(frozen=True)
class Target:
    """The time of one call."""

    good_us: float
    best_us: float
    share: float
    """Of the roofline, what a good kernel attains."""


def attainable_share(category: str, cost: Cost, limit: Limit, arch: Arch) -> float:
    if limit.bound == "memory":
        return _STREAMING_SHARE if category in _STREAMING_CATEGORIES else _LEAST_SHARE
    ceiling = arch.ceiling(cost.math) if cost.math else None
    return _GEMM_SHARE if category == "gemm" and ceiling and ceiling.basis == "max-achievable" else _LEAST_SHARE


def launch_floor_us(arch: Arch) -> float:
    """What a library kernel takes however little it does."""
    return calibration_for(arch).launch_us


def target_for(work: Work, cost: Cost, limit: Limit, arch: Arch) -> Target:
    share = attainable_share(work.unit.category, cost, limit, arch)
    roofline_us, floor_us = limit.time_ns / 1000, launch_floor_us(arch)
    return Target(max(roofline_us / share, floor_us), max(roofline_us, floor_us), share)


def is_tiny(work: Work) -> bool:
    """Its kernels are near the launch floor and its work is under it, so only fewer launches would help."""
    if work.case.arch is None:
        return False
    floor_us = launch_floor_us(work.case.arch)
    if work.limit and work.limit.time_ns / 1000 >= floor_us:
        return False
    return work.call_us <= 2 * floor_us or work.call_us <= 2 * floor_us * work.kernels_per_call
