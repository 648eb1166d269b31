"""The cost of ops whose work depends on the serving step that they run in."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tracelens_mcp.engine.costs.model import Cost, OpCall
from tracelens_mcp.engine.costs.paged_attention import STEP_STATISTICS
from tracelens_mcp.engine.costs.registry import cost_of
from tracelens_mcp.engine.trace.columns import Ints
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.step_names import ServingStep
from tracelens_mcp.engine.trace.trace import Trace

_GIVEN_CONTEXT = "Every request is taken to have the context length passed as context_tokens."


@memoised
def step_contexts(trace: Trace, context_tokens: int | None) -> list[Mapping[str, float] | None]:
    """Each step's token statistics, or None where they are not known."""
    return [_context(step, context_tokens) if step else None for step in trace.serving_steps()]


def mean_cost(call: OpCall, contexts: Sequence[Mapping[str, float] | None], step_of_call: Ints) -> Cost | None:
    """The mean over calls, so that cost × count is their total."""
    steps, calls = np.unique(step_of_call, return_counts=True)
    used = [(contexts[step] if step >= 0 else None) or {} for step in steps.tolist()]
    costs = [cost for context in used if (cost := cost_of(replace(call, context={**call.context, **context})))]
    if len(costs) < len(used):
        return None

    def mean(values: Sequence[int]) -> int:
        return round(
            sum(value * count for value, count in zip(values, calls.tolist(), strict=True)) / len(step_of_call)
        )

    first = costs[0]
    parameters = {
        key: mean([cost.parameters.get(key, value) for cost in costs]) if type(value) is int else value
        for key, value in first.parameters.items()
    }
    flops = None if first.flops is None else mean([cost.flops or 0 for cost in costs])
    assumptions = first.assumptions + ((_GIVEN_CONTEXT,) if any("context_tokens" in each for each in used) else ())
    moved = mean([cost.bytes for cost in costs])
    return replace(first, flops=flops, bytes=moved, parameters=parameters, assumptions=assumptions)


def _context(step: ServingStep, context_tokens: int | None) -> Mapping[str, float] | None:
    known: dict[str, float] = dict(step.statistics)
    if not known and step.tokens and step.phase in ("prefill", "decode"):
        known["c_sq" if step.phase == "prefill" else "g_sq"] = step.tokens
    if not any(known.values()):
        return None
    for group in "cg":
        keys = [key for key in STEP_STATISTICS if key[0] == group]
        tokens = known.get(f"{group}_sq", 0)
        if not tokens:
            known |= dict.fromkeys(keys, 0)
        elif not known.keys() >= set(keys):
            if context_tokens is None:
                return None
            requests = _requests(step, group, known)
            context = max(context_tokens, tokens / requests)
            estimates = (tokens, round(requests * context), tokens * tokens / requests, tokens * context)
            known = dict(zip(keys, estimates, strict=True)) | known | {"context_tokens": context_tokens}
    return known


def _requests(step: ServingStep, group: str, known: Mapping[str, float]) -> float:
    """In a mixed step, each decode request is taken to have one token."""
    if step.phase != "mixed":
        return step.requests or 1
    decodes = known.get("g_sq", 0)
    return decodes if group == "g" else max((step.requests or 0) - decodes, 1)
