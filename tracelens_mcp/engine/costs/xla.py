"""XLA instructions, from the sizes that the XPlane reader takes from their HLO and files under "XLA"."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

from tracelens_mcp.engine.costs.attention import AttentionShape, attention_cost, visible_pairs
from tracelens_mcp.engine.costs.ceilings import matrix_math
from tracelens_mcp.engine.costs.dtypes import canonical_dtype
from tracelens_mcp.engine.costs.model import Cost, OpCall
from tracelens_mcp.engine.costs.operands import Operands, UnreadableError
from tracelens_mcp.engine.costs.registry import cost_model

Facts = Mapping[str, Any]

_MATCHED_BY_ORDER = "Ran in a command buffer, and was matched to its HLO op by the order of the schedule."


def _category(call: OpCall, kernel: str) -> str | None:
    work = call.args["XLA"]
    if not isinstance(work, Mapping):
        return None
    if isinstance(attention := work.get("attention"), Mapping):
        return "sdpa_bwd" if attention.get("backward") else "sdpa_fwd"
    if "convolutions" in work:
        return "conv_bwd" if "Backward" in call.name else "conv_fwd"
    return "gemm" if "dots" in work else "reduce" if work.get("reduces") else "elementwise"


@cost_model(argument="XLA", category=_category)
def instruction(call: OpCall, operands: Operands) -> Cost:
    work = call.args["XLA"]
    if "attention" in work:
        cost = _attention(work["attention"], call.kernels)
    elif "convolutions" in work:
        cost = _matrix_cost("convolution", [_convolution(one) for one in work["convolutions"]], work, call.kernels)
    elif "dots" in work:
        cost = _matrix_cost("gemm", [_dot(one) for one in work["dots"]], work, call.kernels)
    else:
        dtype = max(operands.tensors, key=lambda tensor: tensor.bytes).dtype if operands.tensors else None
        cost = Cost(None, sum(_traffic(work).values()), None, "fusion", {"dtype": dtype, **_traffic(work)})
    if call.args.get("Matched by order"):
        cost = replace(cost, assumptions=(*cost.assumptions, _MATCHED_BY_ORDER))
    return cost


def _dtype(facts: Facts) -> str:
    if dtype := canonical_dtype(facts["dtype"]):
        return dtype
    raise UnreadableError


def _traffic(work: Facts) -> dict[str, int]:
    return {key: int(work[key]) for key in ("input_bytes", "output_bytes")}


def _dot(dot: Facts) -> tuple[int, Facts]:
    dtype = _dtype(dot)
    flops = 2 * prod(int(dot[size]) for size in "BMNK") * (4 if dtype.startswith("complex") else 1)
    return flops, {**dot, "dtype": dtype}


def _convolution(convolution: Facts) -> tuple[int, Facts]:
    """Each gradient takes as many operations as the forward pass."""
    filter_size = prod(convolution["weight"]) // convolution["out_channels"]
    parameters = {f"{array}_shape": tuple(convolution[array]) for array in ("input", "weight", "output")}
    backward = convolution["pass"] != "forward"
    return 2 * prod(convolution["output"]) * filter_size, {
        **parameters,
        **{"C_out": convolution["out_channels"], "backward": backward, "dtype": _dtype(convolution)},
    }


def _matrix_cost(model: str, parts: list[tuple[int, Facts]], work: Facts, kernels: tuple[str, ...]) -> Cost:
    """A fusion may hold several products; its sizes are those of the largest."""
    largest = dict(max(parts, key=lambda part: part[0])[1])
    math = "matrix_tf32" if largest.pop("tf32", False) else matrix_math(largest["dtype"], kernels)
    traffic = _traffic(work)
    return Cost(sum(flops for flops, _ in parts), sum(traffic.values()), math, model, largest | traffic)


def _attention(facts: Facts, kernels: tuple[str, ...]) -> Cost:
    shape, causal = AttentionShape(*facts["sizes"]), facts["causal"]
    pairs = visible_pairs(shape.Sq, shape.Sk, causal=causal, top_left=facts["top_left"], window=facts["window"])
    cost = attention_cost(shape, _dtype(facts), causal=causal, backward=facts["backward"], pairs=pairs, kernels=kernels)
    padding = "Sequences are padded and their lengths are not recorded: each is taken at full length, an upper bound."
    return replace(cost, assumptions=(padding,)) if facts["padded"] else cost
