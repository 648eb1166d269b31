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
    store_speedup: float
    """The same for starting a tile and writing it back, which does not overlap its arithmetic."""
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
    mask_slowdown: float
    """Of 16-bit attention that is given a mask or a bias as a tensor."""
    dropout_slowdown: float


NVIDIA = Calibration(
    launch_us=3.3,
    bandwidth_share=0.9,
    peak_share=0.64,
    tile_rate=1.2,
    cache_speedup=5,
    store_speedup=1.4,
    overlap=3.6,
    misaligned_slowdown=8,
    convolution_slowdown=1.25,
    convolution_extra_us=1.5,
    attention_rate=1.04,
    attention_backward_slowdown=1.1,
    softmax_cost=80,
    mask_slowdown=1.7,
    dropout_slowdown=1.7,
)
NVIDIA_BEFORE_HOPPER = replace(NVIDIA, launch_us=5, misaligned_slowdown=3.9)
AMD = replace(
    NVIDIA,
    launch_us=4,
    bandwidth_share=0.75,
    peak_share=0.7,
    tile_rate=0.98,
    store_speedup=0.5,
    misaligned_slowdown=1.3,
    convolution_slowdown=6.2,
    convolution_extra_us=23,
    attention_rate=0.36,
)


def calibration_for(arch: Arch) -> Calibration:
    if arch.vendor == "amd":
        return AMD
    return NVIDIA_BEFORE_HOPPER if (arch.compute_capability or "").startswith(("6.", "7.", "8.")) else NVIDIA
