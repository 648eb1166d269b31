"""The estimate for one problem on one GPU, with what explains it."""

from tracelens_mcp.engine.analyses.estimate.problem import Problem
from tracelens_mcp.engine.analyses.estimate.tiling import VECTOR_BYTES, Tiling, misaligned
from tracelens_mcp.engine.analyses.estimate.timing import prediction
from tracelens_mcp.engine.analyses.least_time import limit_of
from tracelens_mcp.engine.costs.model import Cost
from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.results.estimate import Estimate, Tiles
from tracelens_mcp.engine.text import size

_NEXT = "roofline gives the measured time of each shape in a trace; tile sizes a kernel of your own."


def estimate(problem: Problem, arch: Arch) -> Estimate:
    cost = problem.cost()
    flops, math = cost.flops or 0, cost.math or ""
    known = Estimate(
        op=problem.op,
        arch=arch.name,
        cost_parameters={
            name: value for name, value in cost.parameters.items() if value is not None and name != "bias"
        },
        flops=flops,
        bytes=cost.bytes,
        intensity=flops / max(cost.bytes, 1),
        math=math,
        bandwidth_gb_per_s=arch.bandwidth_gb_per_s,
        warnings=[*(Notice("assumed", text) for text in cost.assumptions), *_fit_notices(cost, arch)],
        next=_NEXT,
    )
    ceiling, limit, predicted = arch.ceiling(math), limit_of(cost, arch), prediction(cost, arch)
    if ceiling is None or limit is None or predicted is None:
        rates = ", ".join(sorted({*arch.peak_tflops, *arch.max_achievable_tflops}))
        message = f"{arch.name} has no known {math} rate, only {rates}. Pick another dtype, or pass an arch file."
        known.warnings.append(Notice("no_ceiling", message))
        return known
    timed = {
        "ceiling_tflops": ceiling.tflops,
        "ceiling_basis": ceiling.basis,
        "bound": limit.bound,
        "roofline_us": limit.time_ns / 1000,
        "predicted_us": predicted.time_us,
        "predicted_tflops": flops / predicted.time_us / 1e6,
        "tiling": predicted.tiling and _tiles(predicted.tiling),
    }
    return Estimate.model_validate(dict(known) | timed)


def _tiles(tiling: Tiling) -> Tiles:
    return Tiles(
        tile=(tiling.tile_m, tiling.tile_n),
        split_k=tiling.split_k,
        tiles=tiling.tiles,
        compute_units=tiling.compute_units,
        waves=tiling.waves,
        tile_fill_pct=100 * tiling.tile_fill,
        wave_fill_pct=100 * tiling.wave_fill,
    )


def _fit_notices(cost: Cost, arch: Arch) -> list[Notice]:
    notices = []
    if padded := misaligned(cost):
        advice = ", ".join(f"{name} from {cost.parameters[name]} to {to}" for name, to in padded.items())
        message = f"Rows that are no multiple of {VECTOR_BYTES} bytes rule out the fastest kernels. Pad {advice}."
        notices.append(Notice("misaligned", message))
    if arch.compute_units is None:
        message = f"{arch.name} gives no compute_units, so predicted_us leaves waves out. Add it to the arch file."
        notices.append(Notice("no_compute_units", message))
    if arch.vendor is None:
        message = f"{arch.name} gives no vendor, so predicted_us takes its kernels to behave as NVIDIA's do."
        notices.append(Notice("no_vendor", message))
    if arch.memory_gb and cost.bytes > arch.memory_gb * 2**30:
        message = f"The tensors take {size(cost.bytes)}, more than one {arch.name} holds. Estimate one GPU's share."
        notices.append(Notice("does_not_fit", message))
    if arch.vendor == "amd" and cost.model != "gemm":
        message = (
            f"On AMD, {cost.model} is fitted to few shapes, run by PyTorch's default kernels. "
            "A tuned library can come much closer to roofline_us."
        )
        notices.append(Notice("rough_estimate", message))
    return notices
