"""The category and the cost of each signature."""

from dataclasses import replace

import numpy as np

from tracelens_mcp.engine.analyses.owners import Labelling
from tracelens_mcp.engine.analyses.workload.op_calls import costed_ops, modelled, named_models, op_call
from tracelens_mcp.engine.analyses.workload.signatures import Signatures
from tracelens_mcp.engine.analyses.workload.step_costs import mean_cost, step_contexts
from tracelens_mcp.engine.costs.categories import category_of
from tracelens_mcp.engine.costs.model import Cost, OpCall
from tracelens_mcp.engine.costs.registry import cost_of, generic_cost, telling_arguments
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints, Mask, lookup
from tracelens_mcp.engine.trace.kernel_categories import MATRIX_CATEGORIES, category_of_kernel
from tracelens_mcp.engine.trace.naming import named
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View

_FASTEST_BYTES_PER_NS = 10_000  # 10 TB/s, beyond any GPU's memory
_LIST_CATEGORIES = ("multi_tensor_apply", "optimizer")
_FULL_LAUNCH_BLOCKS = 320
_MOSTLY = 0.75


class Costing:
    """Categories need few ops' arguments, so all are worked out at once; a cost waits until it is asked for.

    It does not keep the view, which keeps it.
    """

    def __init__(self, view: View, signatures: Signatures) -> None:
        self._trace, self._rows, self._signatures = view.trace, view.rows, signatures
        self._contexts = step_contexts(view.trace, view.scope.context_tokens)
        by_argument = np.zeros(len(signatures), np.bool_)
        for key in telling_arguments():
            by_argument |= view.trace.has_argument(signatures.op, key)
        self.category = self._categories(by_argument)
        """Of each signature."""
        # Matrix work has no generic cost, so without a model there is no need to read its arguments.
        no_model = ~by_argument & ~modelled(view.trace, signatures.op)
        unknown = no_model & self.category.where(lambda label: label.startswith(MATRIX_CATEGORIES))
        self._has_no_cost = (signatures.op < 0) | signatures.partial | unknown

    def kernels(self, unit: int) -> tuple[str, ...]:
        return tuple(map(self._trace.names.__getitem__, self._signatures.kernels[unit].tolist()))

    def call(self, unit: int) -> OpCall | None:
        row = self._signatures.op.item(unit)
        call = op_call(self._trace, row, self.kernels(unit)) if row >= 0 else None
        return replace(call, context={"windowed": True}) if call and self._signatures.windowed[unit] else call

    def cost(self, unit: int) -> Cost | None:
        if self._has_no_cost[unit] or (call := self.call(unit)) is None:
            return None
        if not self._signatures.per_step[unit]:
            return cost_of(call) or self._fallback_cost(unit, call)
        rows = self._rows[self._signatures.events[unit]]
        firsts = rows[np.unique(costed_ops(self._trace).call[rows], return_index=True)[1]]
        return mean_cost(call, self._contexts, self._trace.gpu.step[firsts])

    def _categories(self, by_argument: Mask) -> Labelling:
        """As `category_of` gives them, but with no call made where a model or a kernel's name says it all."""
        trace, op, kernels = self._trace, self._signatures.op, self._signatures.kernels
        models, model_of_row = named_models(trace)
        fixed = [model.category if model and isinstance(model.category, str) else None for model in models] + [None]
        reads_call = by_argument | modelled(trace, op, lambda model: callable(model.category))
        columns = (reads_call, lookup(model_of_row, op), kernels.firsts())
        return Labelling.of(
            category_of(self.call(unit), trace.names[kernel])
            if reads
            else fixed[model] or category_of_kernel(trace.names[kernel])
            for unit, (reads, model, kernel) in enumerate(zip(*(each.tolist() for each in columns), strict=True))
        )

    def _fallback_cost(self, unit: int, call: OpCall) -> Cost | None:
        count, time_ns = self._signatures.count.item(unit), self._signatures.time_ns.item(unit)
        if self.category.label(unit) in _LIST_CATEGORIES:
            blocks = _list_blocks(self._trace, self._rows[self._signatures.events[unit]])
            return cost_of(replace(call, context={"blocks": blocks / count}))
        # An op that was too quick to have moved all its arguments touched only part of them.
        generic = generic_cost(call)
        return generic if generic and generic.bytes * count <= _FASTEST_BYTES_PER_NS * time_ns else None


def _list_blocks(trace: Trace, rows: Ints) -> int:
    """Blocks of multi-tensor kernels; 0 unless most are in full launches, which only large tensors fill."""
    gpu = trace.gpu
    rows = rows[named(trace.names, gpu.name[rows], lambda name: "multi_tensor_apply" in name)]
    alike = Groups.by(gpu.args[rows], lookup(trace.host.args, gpu.launch[rows]))
    grids = [trace.launch_shape(row).grid or [0] for row in rows[alike.first].tolist()]
    blocks = [(grid[0], launches) for grid, launches in zip(grids, alike.sizes().tolist(), strict=True)]
    total = sum(size * launches for size, launches in blocks)
    in_full = sum(size * launches for size, launches in blocks if size >= _FULL_LAUNCH_BLOCKS)
    return total if in_full >= _MOSTLY * total else 0
