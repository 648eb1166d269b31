"""The constants of the timing model. docs/estimates.md says what they were fitted to."""

from dataclasses import dataclass, replace

from tracelens_mcp.engine.hardware.arch import Arch


@dataclass(frozen=True)
class Calibration:
    launch_us: float
    """What even an empty kernel takes."""
    bandwidth_share: float
    """Of the published bandwidth, what a well-fed kernel gets."""
    peak_share: float
    """Stands in for a max-achievable rate, as a share of the published peak, where none was measured."""
    tile_rate: float
    """An endless, very large tile's rate, as a share of the max-achievable one."""
    cache_speedup: float
    """How much faster than from memory the compute units together can load tiles from cache."""
    tile_overhead_k: float
    """A tile's start and its write-back, as extra steps along K."""
    overlap: float
    """The power in which compute and memory time combine: 1 adds them, and infinity takes the longer."""
    misaligned_slowdown: float
    convolution_slowdown: float
    convolution_extra_us: float
    """Each pass's helper kernels: layout changes, casts and clearing."""
    attention_rate: float
    """The forward pass's rate with very large heads, as a share of the max-achievable one."""
    attention_backward_slowdown: float
    softmax_cost: float
    """The softmax of one score, as extra steps along the head size."""


NVIDIA = Calibration(
    launch_us=3.3,
    bandwidth_share=0.9,
    peak_share=0.66,
    tile_rate=1.2,
    cache_speedup=5,
    tile_overhead_k=150,
    overlap=3.6,
    misaligned_slowdown=7.4,
    convolution_slowdown=1.2,
    convolution_extra_us=1.5,
    attention_rate=1.04,
    attention_backward_slowdown=1.1,
    softmax_cost=80,
)
AMD = replace(
    NVIDIA,
    launch_us=4,
    bandwidth_share=0.75,
    peak_share=0.7,
    tile_rate=0.98,
    tile_overhead_k=370,
    misaligned_slowdown=1.3,
    convolution_slowdown=4.3,
    convolution_extra_us=24,
    attention_rate=0.52,
)


def calibration_for(arch: Arch) -> Calibration:
    return AMD if arch.vendor == "amd" else NVIDIA
