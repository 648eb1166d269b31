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
    half_rate_edge: float
    """A square tile with this edge runs at half that rate, since it reuses too little of what it loads."""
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
    launch_us=3.4,
    bandwidth_share=0.9,
    peak_share=0.7,
    tile_rate=1.2,
    half_rate_edge=6,
    tile_overhead_k=140,
    overlap=3,
    misaligned_slowdown=6.7,
    convolution_slowdown=1.2,
    convolution_extra_us=1.8,
    attention_rate=1.04,
    attention_backward_slowdown=1.2,
    softmax_cost=75,
)
AMD = replace(
    NVIDIA,
    launch_us=4,
    bandwidth_share=0.75,
    tile_rate=0.94,
    tile_overhead_k=270,
    misaligned_slowdown=1.3,
    convolution_slowdown=5,
    convolution_extra_us=17.5,
    attention_rate=0.43,
)


def calibration_for(arch: Arch) -> Calibration:
    return AMD if arch.vendor == "amd" else NVIDIA
