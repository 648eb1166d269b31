"""Gated activations: act(gate) * up, where the product that makes `up` may run in between."""

from collections.abc import Sequence

from tracelens_mcp.engine.analyses.fusion.match import AroundAnchor, Match, streamed, walk
from tracelens_mcp.engine.analyses.fusion.ops import Op, Role, shape_of

_GATES = {"silu": "SwiGLU", "gelu": "GeGLU", "relu": "ReGLU", "sigmoid": "GLU"}
_MOST_BETWEEN = 5  # the product, its bias, and autocast's casts


def _match(ops: Sequence[Op], at: int) -> Match | None:
    gate = ops[at]
    between = walk(ops, at, 1, lambda op: op.role is Role.PRODUCT or op.is_cast or op.name == "add", _MOST_BETWEEN)
    products = [ops[index] for index in between if ops[index].role is Role.PRODUCT]
    last = at + len(between) + 1
    scaling = ops[last]
    if scaling.name != "mul" or len(products) > 1 or (between and not products):
        return None
    if not all(op.covers(gate.elements) for op in (*products, scaling)):
        return None
    if scaling.operands and [operand.stored for operand in scaling.inputs] != [gate.elements] * 2:
        return None
    known = gate.cost is not None and scaling.cost is not None
    read, written = scaling.size("input_bytes"), scaling.size("output_bytes")
    return Match(
        "gated_activation",
        [at, last],
        scaling.place,
        shape_of(gate.largest),
        "high" if known and (products or scaling.mentions("mlp", "glu", "feedforward", "ffn")) else "medium",
        _replacement(gate, bool(products)),
        streamed("elementwise", read + written if known else None),
        streamed("elementwise", 2 * read + written if known else None),
    )


def _replacement(gate: Op, has_own_product: bool) -> str:
    compiled = f"one {_GATES[gate.label]} kernel, by putting {gate.label}(gate) * up under torch.compile"
    return (
        f"{compiled}; F.silu, if they are one tensor" if gate.label == "sigmoid" and not has_own_product else compiled
    )


PATTERN = AroundAnchor(lambda op: op.label in _GATES, _MOST_BETWEEN + 1, _match)
