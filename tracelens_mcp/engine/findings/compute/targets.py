"""How fast a call could be. docs/compute-findings.md gives the grounds for each share."""

import numpy as np

from tracelens_mcp.engine.analyses.estimate.calibration import calibration_for
from tracelens_mcp.engine.analyses.least_time import LeastTime
from tracelens_mcp.engine.costs.model import Cost
from tracelens_mcp.engine.findings.compute.open_work import OpenWork
from tracelens_mcp.engine.findings.compute.work import Work
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Floats, Ints, Mask

_LEAST_SHARE = 0.7
_STREAMING_SHARE = 0.75
_GEMM_SHARE = 0.8
SHORT_NS = 10_000  # with less work than this, a kernel's ramp and tail are much of its time
_STREAMING_CATEGORIES = ("elementwise", "triton", "optimizer", "multi_tensor_apply", "gemm")


def attainable_share(category: str, cost: Cost, limit: LeastTime, arch: Arch) -> float:
    if limit.bound == "memory":
        return _STREAMING_SHARE if category in _STREAMING_CATEGORIES else _LEAST_SHARE
    ceiling = arch.ceiling(cost.math) if cost.math else None
    return _GEMM_SHARE if category == "gemm" and ceiling and ceiling.basis == "max-achievable" else _LEAST_SHARE


def launch_floor_us(arch: Arch) -> float:
    """What a library kernel takes however little it does."""
    return calibration_for(arch).launch_us


def attainable_shares(open_work: OpenWork, rows: Ints, arch: Arch) -> Floats:
    """For these rows, which have a roofline."""
    keys = (open_work.category.of_event, open_work.math.of_event, open_work.is_memory_bound)
    alike = Groups.by(*(key[rows] for key in keys))
    shares = [
        attainable_share(work.unit.category, work.unit.cost, work.limit, arch) if work.unit.cost and work.limit else 1
        for work in map(open_work.work, rows[alike.first].tolist())
    ]
    return np.array(shares, np.float64)[alike.of_row]


def is_short(work: Work) -> bool:
    """It has little work, and takes no longer than half speed and a generous fixed cost for each kernel explain."""
    if work.limit is None or work.limit.time_ns >= SHORT_NS:
        return False
    return 1000 * work.call_us <= 2 * work.limit.time_ns + SHORT_NS * work.kernels_per_call


def is_tiny(open_work: OpenWork) -> Mask:
    """Its kernels are near the launch floor and its work is under it, so only fewer launches would help."""
    if open_work.case.arch is None:
        return np.zeros(len(open_work), np.bool_)
    floor_us = launch_floor_us(open_work.case.arch)
    return ~(open_work.limit_us >= floor_us) & (open_work.call_us <= 2 * floor_us * open_work.kernels_per_call)
