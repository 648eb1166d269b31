"""Runs of elementwise ops in which each could be reading what the one before wrote."""

from collections.abc import Iterator, Sequence

from tracelens_mcp.engine.analyses.fusion.match import Match, WithinRun, streamed
from tracelens_mcp.engine.analyses.fusion.ops import Op, Role, shape_of
from tracelens_mcp.engine.costs.dtypes import SIZES
from tracelens_mcp.engine.results.base import Confidence

_LONGEST = 16
_COMPILED = "one kernel, by putting it under torch.compile"
_ASSUMPTION = "Traces hold no data flow: each op of a chain is taken to read the last one's output, as its size fits."

# Activations of one tensor, by the ops that spell them out.
_ACTIVATIONS = {
    "mul sigmoid mul": "one kernel, by putting x * sigmoid(c * x) under torch.compile",
    "mul pow mul add mul tanh add mul": 'F.gelu(x, approximate="tanh")',
    "pow mul add mul tanh add mul mul": 'F.gelu(x, approximate="tanh")',
    "mul mul mul mul add mul tanh add mul": 'F.gelu(x, approximate="tanh")',
    "mul div erf add mul": "F.gelu(x)",
    "softplus tanh mul": "F.mish(x)",
}
_SPELLINGS = [(names.split(), replacement) for names, replacement in _ACTIVATIONS.items()]


def _is_link(op: Op) -> bool:
    if op.role not in (Role.POINTWISE, Role.COPY) or op.accumulates:
        return False
    return not op.operands or (op.cost is not None and op.cost.model in ("elementwise", "copy") and bool(op.inputs))


def _activations(run: Sequence[Op]) -> Iterator[Match]:
    """Casts may lie anywhere inside: autocast widens the input of `pow` and `softplus`."""
    spelt = [index for index, op in enumerate(run) if not op.is_cast]
    names = [run[index].name for index in spelt]
    for start, name in enumerate(names):
        for spelling, replacement in _SPELLINGS:
            if name != spelling[0] or names[start : start + len(spelling)] != spelling:
                continue
            members = range(spelt[start], spelt[start + len(spelling) - 1] + 1)
            first = run[members[0]]
            if len(first.inputs) > 1 or not all(run[index].covers(first.elements) for index in members):
                continue
            read = first.size("input_bytes")
            yield Match(
                "activation",
                members,
                first.place,
                shape_of(first.largest),
                "high" if read or first.mentions("gelu", "mish") else "medium",
                replacement,
                streamed("elementwise", 2 * read or None),
                streamed("elementwise", 3 * read or None),
            )


def _chains(run: Sequence[Op]) -> Iterator[Match]:
    start = 0
    while start < len(run) - 1:
        length = _length(run, start)
        members = run[start : start + length]
        if len({op.name for op in members}) > 1:
            yield _chain(members, start)
        start += length


def _length(run: Sequence[Op], start: int) -> int:
    """Of the chain that starts here. In a loop it is one turn at most, since turns may be independent."""
    length = 1
    while length < _LONGEST and (at := start + length) < len(run) and _feeds(run[at - 1], run[at]):
        if run[at + 1 : at + 2] == run[at : at + 1] or run[start:at] == run[at : at + length]:
            break
        length += 1
    return length


def _feeds(producer: Op, consumer: Op) -> bool:
    if producer.role is consumer.role is Role.COPY or {producer.name, consumer.name} == {"cos", "sin"}:
        return False  # these come side by side, not one from the other
    if not (producer.inputs and consumer.inputs):
        return not (producer.operands or consumer.operands) and producer.place == consumer.place
    return consumer.elements == producer.elements and any(
        operand.dims == producer.largest.dims and operand.numel * SIZES[operand.type] == producer.size("output_bytes")
        for operand in consumer.inputs
    )


def _chain(members: Sequence[Op], start: int) -> Match:
    """Every operand but the one handed on is counted as a read of its own, though some may be the same tensor."""
    first, known = members[0], all(op.cost for op in members)
    handed_on = sum(op.size("output_bytes") for op in members[:-1])
    written = members[-1].size("output_bytes")
    read = max(sum(op.size("input_bytes") for op in members) - handed_on, first.size("input_bytes"))
    one_function = first.place.known and all(op.place.source == first.place.source for op in members)
    confidence: Confidence = "medium" if known and one_function else "low"
    return Match(
        "elementwise_chain",
        range(start, start + len(members)),
        first.place,
        shape_of(first.largest),
        confidence,
        _COMPILED,
        streamed("elementwise", read + written if known else None),
        streamed("elementwise", 2 * read + written if known else None),
        _ASSUMPTION if known else None,
    )


ACTIVATIONS = WithinRun(lambda op: op.role is Role.POINTWISE or op.is_cast, _activations)
FORWARD = WithinRun(lambda op: not op.backward and _is_link(op), _chains)
BACKWARD = WithinRun(lambda op: op.backward and _is_link(op), _chains)
"""What the forward chains' own gradients leave: custom backward functions, mostly."""
