"""Sliding-window layers, told by their times. Their arguments are those of the layers that see the whole context."""

import numpy as np

from tracelens_mcp.engine.analyses.workload.op_calls import costed_ops, modelled
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Floats, Mask
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.trace import Trace

_PERIODS = range(2, 9)  # every second layer sees the whole context in gpt-oss, every sixth in Gemma 3
_LEAST_REPEATS = 3
_SLOWER = 1.2


@memoised
def windowed(trace: Trace) -> Mask:
    """Of each GPU event. A layer is judged over all steps, so that no scope changes the answer."""
    costed, gpu, found = costed_ops(trace), trace.gpu, np.zeros(len(trace.gpu), np.bool_)
    rows = np.flatnonzero(modelled(trace, costed.op, lambda model: model.per_step) & (gpu.step >= 0))
    if not len(rows):
        return found
    calls = Groups.by(costed.call[rows])
    first, time_ns = rows[calls.first], calls.sum((gpu.end - gpu.start)[rows])
    name, device = trace.host.name[costed.op[first]], gpu.device[first]
    passes = Groups.by(name, device, gpu.step[first], trace.host.args[costed.op[first]])
    layers, is_quick = passes.sizes()[passes.of_row], np.zeros(len(calls), np.bool_)
    for members in Groups.by(name, device, layers).members():
        ordered = members[np.lexsort((gpu.start[first[members]], passes.of_row[members]))]
        by_layer = ordered.reshape(-1, layers[members[0]])
        is_quick[by_layer] = _quick_layers(time_ns[by_layer].sum(axis=0).astype(np.float64))
    found[rows] = is_quick[calls.of_row]
    return found


def _quick_layers(time_ns: Floats) -> Mask:
    """All but every n-th layer, if that one is clearly slower. Noise and throttling keep no such rhythm."""
    for period in _PERIODS:
        for offset in range(period if len(time_ns) >= _LEAST_REPEATS * period else 0):
            quick: Mask = np.arange(len(time_ns)) % period != offset
            if np.quantile(time_ns[~quick], 0.1) > _SLOWER * np.quantile(time_ns[quick], 0.9):
                return quick
    return np.zeros(len(time_ns), np.bool_)
