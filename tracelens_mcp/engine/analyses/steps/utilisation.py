"""Model and hardware FLOPs utilisation."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.recompute import recomputed
from tracelens_mcp.engine.analyses.workload import Unit, workload_of
from tracelens_mcp.engine.analyses.workload.op_calls import costed_ops
from tracelens_mcp.engine.analyses.workload.step_costs import mean_cost, step_contexts
from tracelens_mcp.engine.costs.registry import model_for
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.trace.columns import Floats, Ints
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.view import View

LEAST_COVERAGE_PCT = 50  # with less of the time modelled, a utilisation would mislead


@dataclass(frozen=True, eq=False)
class StepWork:
    """One value per step. Only matrix FLOPs count: those of GEMMs, convolutions and attention."""

    flops: Floats
    recomputed_flops: Floats
    compute_ns: Floats
    modelled_ns: Floats
    math: str | None

    def coverage_pct(self, steps: Ints) -> float | None:
        compute = float(self.compute_ns[steps].sum())
        return 100 * float(self.modelled_ns[steps].sum()) / compute if compute else None

    def peak_tflops(self, arch: Arch | None) -> float | None:
        ceiling = arch.ceiling(self.math) if arch and self.math else None
        return ceiling.peak_tflops if ceiling else None

    def utilisation_pct(self, steps: Ints, time_ns: int, arch: Arch | None) -> tuple[float | None, float | None]:
        """MFU and HFU."""
        peak = self.peak_tflops(arch)
        if not peak or not time_ns or (self.coverage_pct(steps) or 0) < LEAST_COVERAGE_PCT:
            return None, None
        possible, done = peak * 1000 * time_ns, float(self.flops[steps].sum())
        return 100 * (done - float(self.recomputed_flops[steps].sum())) / possible, 100 * done / possible


@memoised
def step_work(view: View) -> StepWork:
    flops, modelled, by_math = np.zeros(len(view)), np.zeros(len(view), np.bool_), Counter[str]()
    calls = costed_ops(view.trace).call[view.rows]
    for unit in workload_of(view).units:
        if unit.cost and unit.cost.unrated and _varies(unit):
            continue  # under a sliding window of unknown size, the FLOPs are only an upper bound
        modelled[unit.events] = unit.cost is not None
        if unit.cost and unit.cost.flops and unit.cost.math and unit.cost.math.startswith("matrix"):
            firsts = unit.events[np.unique(calls[unit.events], return_index=True)[1]]
            flops[firsts] = _flops_of_calls(view, unit, view.gpu.step[firsts]) if _varies(unit) else unit.cost.flops
            by_math[unit.cost.math] += unit.cost.flops * unit.count

    def per_step(values: Floats | Ints) -> Floats:
        return np.bincount(view.gpu.step + 1, values, len(view.trace.steps) + 1)[1:].astype(np.float64)

    return StepWork(
        flops=per_step(flops),
        recomputed_flops=per_step(flops * recomputed(view)),
        compute_ns=per_step(view.durations * view.computation),
        modelled_ns=per_step(view.durations * modelled),
        math=by_math.most_common(1)[0][0] if by_math else None,
    )


def _varies(unit: Unit) -> bool:
    model = model_for(unit.call) if unit.call else None
    return model is not None and model.per_step


def _flops_of_calls(view: View, unit: Unit, step_of_call: Ints) -> Floats:
    """A unit has the mean cost of its calls, but paged attention's work differs from step to step."""
    contexts = step_contexts(view.trace, view.scope.context_tokens)
    steps, position = np.unique(step_of_call, return_inverse=True)
    costs = [unit.call and mean_cost(unit.call, contexts, np.array([step])) for step in steps.tolist()]
    return np.array([(cost and cost.flops) or 0 for cost in costs], np.float64)[position]
