"""A weight or RoPE table that is kept in one type and used in another is converted again in every step."""

import re
from collections.abc import Iterator

import numpy as np

from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.analyses.workload import Unit, workload_of
from tracelens_mcp.engine.costs.operands import Operand, operands_of
from tracelens_mcp.engine.findings.compute.table import data_table
from tracelens_mcp.engine.findings.compute.work import Work
from tracelens_mcp.engine.findings.finding import Case, Evidence, Finding, Saving
from tracelens_mcp.engine.findings.serving.served import served
from tracelens_mcp.engine.text import duration, percent, plural
from tracelens_mcp.engine.trace.naming import named

_CAST = re.compile(r"aten::copy_|triton_poi_fused__to_copy(_t|_permute)?_\d+")
_ROPE_TABLE = 4  # its slot in rotary_embedding

_Kind = tuple[tuple[int, ...], str | None]  # sorted dimensions, since a weight is passed transposed, and type


def recast_constants(case: Case) -> Iterator[Finding]:
    if (steps := served(case.view)) is None:
        return
    workload, trace = workload_of(case.view), case.view.trace
    converts = named(trace.names, workload.signatures.name, lambda name: _CAST.fullmatch(name) is not None)
    units = workload.units.at(np.flatnonzero(converts).tolist())
    if not (units := [unit for unit in units if case.is_worth_scoring(case.unclaimed_us(unit.events))]):
        return
    constants = dict(filter(None, map(_constant, workload.units)))
    tokens = {*steps.tokens.tolist(), *trace.steps.graph_tokens.tolist()}
    for unit in units:
        cast = _cast(unit)
        # An activation can have a weight's shape, but only in a step with as many tokens as the weight has rows.
        if cast and (what := constants.get(_kind(cast[1]))) and cast[1].dims[0] not in tokens:
            yield _finding(case, unit, what, *cast, int(steps.present.sum()))


def _kind(tensor: Operand) -> _Kind:
    return tuple(sorted(tensor.dims)), tensor.dtype


def _constant(unit: Unit) -> tuple[_Kind, str] | None:
    if unit.category not in ("gemm", "rope_fwd") or not unit.cost or not unit.call:
        return None
    if unit.cost.model == "rope":
        return _kind(operands_of(unit.call.args).at(_ROPE_TABLE)), "the RoPE table"
    sizes = unit.cost.parameters
    is_linear = unit.cost.model == "gemm" and sizes["B"] == 1
    return (_kind(Operand((sizes["K"], sizes["N"]), sizes["dtype"])), "a weight") if is_linear else None


def _cast(unit: Unit) -> tuple[Operand, Operand] | None:
    """Its source and its result."""
    tensors = operands_of(unit.call.args).tensors if unit.call else []
    if len(tensors) != 2 or tensors[0].dims != tensors[1].dims or tensors[0].dtype == tensors[1].dtype:
        return None
    return (tensors[1], tensors[0]) if unit.name == "aten::copy_" else (tensors[0], tensors[1])


def _finding(case: Case, unit: Unit, what: str, source: Operand, result: Operand, steps: int) -> Finding:
    time_us, shape = case.unclaimed_us(unit.events), ",".join(map(str, result.dims))
    work = Work(case, unit, time_us)
    return Finding(
        tier="compute",
        kind="recast_constant",
        category=unit.category,
        title=f"Every step converts {what} to {result.dtype} again",
        insight=f"{unit.name} converts a ({shape}) tensor from {source.dtype} to {result.dtype}, the shape and type of "
        f"{what}: {plural(unit.count, 'call')} in {plural(steps, 'step')} take {duration(time_us)}, "
        f"{percent(case.share_pct(time_us))} of the timeline.",
        action=f"Convert it to {result.dtype} once, when the model loads and before it is compiled or captured.",
        time_us=time_us,
        saving=Saving(time_us, time_us),
        evidence=[Evidence("roofline", {"name": unit.name}), Evidence("top_ops", {"by": "source", "name": unit.name})],
        identification="Casts in serving steps whose result has the shape and type of a GEMM's weight or a RoPE table.",
        data=data_table([work]),
        reasoning="Its values do not change between steps, and its size does not follow the batch. A compiled or "
        "captured model replays the cast, even where eager code would have kept the result.",
        resolution=f"In a new trace, roofline should have no row that converts a ({shape}) tensor.",
        remedy=Remedy(unit.events, 0.0),
        events=unit.events,
        library=work.library,
        caveat="Matched by shape and type, as a trace does not hold the data flow.",
    )
