"""The time that a good library kernel takes: the roofline, slowed by tiles, waves and fixed costs."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil, prod

from tracelens_mcp.engine.analyses.estimate.calibration import Calibration, calibration_for
from tracelens_mcp.engine.analyses.estimate.tiling import Product, Tiling, misaligned
from tracelens_mcp.engine.analyses.least_time import limit_of
from tracelens_mcp.engine.costs.dtypes import SIZES
from tracelens_mcp.engine.costs.model import Cost
from tracelens_mcp.engine.hardware.arch import Arch

_TILES = (
    *((256, 256), (256, 192), (256, 128), (192, 128), (128, 128), (256, 64), (128, 64), (64, 64)),
    *((128, 32), (64, 32), (32, 32), (256, 16), (64, 16), (16, 16)),
)
_SPLITS = (1, 2, 4, 8, 16, 32, 64)
_PARTIAL_SUM_BYTES = 8  # split-K writes each partial sum as fp32, and reads it back
QUERY_TILE = 128
_ATTENTION_START_KEYS = 150  # a tile's start and write-back take as long as this many keys
_LEAST_KEYS_PER_SPLIT = 256
_NOT_MEASURED = 0.99  # a ceiling this close to the published peak is that peak under another name


@dataclass(frozen=True)
class Prediction:
    time_us: float
    tiling: Tiling | None
    """The fastest of the tilings tried. None if the arch does not give its compute units."""


@dataclass(frozen=True)
class _Machine:
    flops_per_us: float
    bytes_per_us: float
    element_bytes: float
    compute_units: int | None
    fit: Calibration
    slowness: float
    """How many times slower this math is than 16-bit math; at least 1."""

    def time_us(self, compute_us: float, moved_bytes: float, kernels: int = 1) -> float:
        power = self.fit.overlap
        overlapped: float = (compute_us**power + (moved_bytes / self.bytes_per_us) ** power) ** (1 / power)
        return kernels * self.fit.launch_us + overlapped


def predict(cost: Cost, arch: Arch) -> float | None:
    """Microseconds for one call. None unless it is a GEMM, attention or a convolution with a known ceiling."""
    found = prediction(cost, arch)
    return found.time_us if found else None


def prediction(cost: Cost, arch: Arch) -> Prediction | None:
    model = _MODELS.get(cost.model)
    ceiling = arch.ceiling(cost.math) if cost.math else None
    limit = limit_of(cost, arch)
    if model is None or ceiling is None or limit is None or not cost.flops:
        return None
    fit = calibration_for(arch)
    peak, peak_bandwidth = ceiling.peak_tflops, arch.peak_bandwidth_gb_per_s
    tflops = fit.peak_share * peak if peak and ceiling.tflops >= _NOT_MEASURED * peak else ceiling.tflops
    bandwidth = min(arch.bandwidth_gb_per_s, fit.bandwidth_share * (peak_bandwidth or arch.bandwidth_gb_per_s))
    half = arch.ceiling("matrix_fp16")
    slowness = max(half.tflops / ceiling.tflops, 1) if half else 1
    try:
        element_bytes = SIZES[cost.parameters["dtype"]]
        found = model(cost, _Machine(tflops * 1e6, bandwidth * 1e3, element_bytes, arch.compute_units, fit, slowness))
    except KeyError:  # a user's cost model may take a family's name without giving its sizes
        return None
    return replace(found, time_us=max(found.time_us, limit.time_ns / 1000 + fit.launch_us))


def _gemm(cost: Cost, machine: _Machine) -> Prediction:
    product = Product(*(cost.parameters[size] for size in "BMNK"))
    slowdown = (cost.flops or 0) / (2 * prod(product))  # complex numbers take four products
    aligned = _best_tiling(product, cost.bytes, slowdown, machine)
    if not misaligned(cost) or cost.math in ("matrix_fp32", "matrix_fp64"):
        return aligned
    # Slowed arithmetic hides every other cost, and would favour tiles smaller than any library uses.
    slowed = _best_tiling(product, cost.bytes, slowdown * machine.fit.misaligned_slowdown, machine)
    return replace(aligned, time_us=slowed.time_us)


def _convolution(cost: Cost, machine: _Machine) -> Prediction:
    """As an implicit GEMM for each group; each gradient is taken to cost what the forward pass does."""
    sizes = cost.parameters
    groups, taps = sizes["groups"], prod(sizes["filter_size"])
    pixels = sizes["N"] * prod(sizes["input_size" if sizes["transposed"] else "output_size"])
    product = Product(groups, pixels, sizes["C_out"] // groups, sizes["C_in"] // groups * taps)
    passes = max(round((cost.flops or 0) / (2 * prod(product))), 1)
    if groups > 1 and sizes["C_in"] == groups:  # depthwise kernels stream, and use no tiles
        streaming_us = machine.time_us(0, 2 * cost.bytes * machine.fit.convolution_slowdown, passes)
        return Prediction(streaming_us, None)
    one = _best_tiling(product, cost.bytes / passes, machine.fit.convolution_slowdown, machine)
    return replace(one, time_us=passes * (one.time_us + machine.fit.convolution_extra_us))


def _attention(cost: Cost, machine: _Machine) -> Prediction:
    """A tile is a block of one head's queries. With few of them, as in decoding, the keys are split too."""
    sizes, fit = cost.parameters, machine.fit
    sequences = sizes.get("sequences", 1)
    queries, keys = ceil(sizes["Sq"] / sequences), ceil(sizes["Sk"] / sequences)
    width = sizes["dqk"] + sizes["dv"]
    product = Product(sizes["B"] * sizes["Hq"] * sequences, queries, sizes["dv"], keys)
    units = machine.compute_units or 1
    tiling = Tiling(product, min(QUERY_TILE, 16 * ceil(queries / 16)), sizes["dv"], units)
    if queries < QUERY_TILE:
        tiling = replace(tiling, split_k=max(min(units // tiling.tiles, keys // _LEAST_KEYS_PER_SPLIT), 1))
    # A causal mask skips whole tiles only: each query sees half the keys, and half a tile more.
    needed = keys - min(queries, keys) / 2 if sizes["causal"] else keys
    steps = needed + _ATTENTION_START_KEYS + (QUERY_TILE / 2 if sizes["causal"] else 0)
    # The softmax takes the same time in any type, so it matters less beside slow products.
    rate = machine.flops_per_us * fit.attention_rate * width / (width + fit.softmax_cost / machine.slowness)
    compute_us = (cost.flops or 0) * steps / needed / rate / tiling.tile_fill / tiling.wave_fill
    for extra, slowdown in (("masked", fit.mask_slowdown), ("dropout", fit.dropout_slowdown)):
        if sizes[extra]:
            compute_us *= 1 + (slowdown - 1) / machine.slowness
    if sizes["backward"]:
        slowdown = fit.attention_backward_slowdown
        time_us = machine.time_us(compute_us * slowdown, cost.bytes * slowdown, kernels=3)
    else:
        time_us = machine.time_us(compute_us, cost.bytes, kernels=1 + (tiling.split_k > 1))
    return Prediction(time_us, tiling if machine.compute_units else None)


@lru_cache(maxsize=4096)
def _best_tiling(product: Product, moved_bytes: float, slowdown: float, machine: _Machine) -> Prediction:
    """Libraries hold many kernels and pick the fastest for a shape, so this does too."""
    units = machine.compute_units or 1
    tilings = []
    for long, short in _TILES:
        for tile_m, tile_n in dict.fromkeys(((long, short), (short, long))):
            whole = Tiling(product, tile_m, tile_n, units)
            splits = [split for split in _SPLITS if split == 1 or whole.tiles * split <= 2 * units]
            tilings += [Tiling(product, tile_m, tile_n, units, split) for split in splits]
    times = [_tiled_us(tiling, moved_bytes, slowdown, machine) for tiling in tilings]
    fastest = min(times)
    return Prediction(fastest, tilings[times.index(fastest)] if machine.compute_units else None)


def _tiled_us(tiling: Tiling, moved_bytes: float, slowdown: float, machine: _Machine) -> float:
    fit, (batch, m, n, k) = machine.fit, tiling.product
    area = tiling.tile_m * tiling.tile_n
    multiply_us = 2 * area * slowdown / (machine.flops_per_us * fit.tile_rate)
    loaded = (min(tiling.tile_m, m) + min(tiling.tile_n, n)) * machine.element_bytes
    load_us = loaded / (machine.bytes_per_us * fit.cache_speedup)  # small tiles reuse too little of what they load
    store_us = area * machine.element_bytes / (machine.bytes_per_us * fit.store_speedup)
    tile_us = (ceil(k / tiling.split_k) * max(multiply_us, load_us) + store_us) * tiling.compute_units
    if tiling.split_k == 1:
        return machine.time_us(tiling.waves * tile_us, moved_bytes)
    partial_sums = _PARTIAL_SUM_BYTES * batch * m * n * tiling.split_k
    return machine.time_us(tiling.waves * tile_us, moved_bytes + partial_sums, kernels=2)


_MODELS = {"gemm": _gemm, "convolution": _convolution, "attention": _attention}
