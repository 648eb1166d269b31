"""GPU events whose end was stamped far too late, as ROCm sometimes does."""

import numpy as np

from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.text import plural
from tracelens_mcp.engine.trace.columns import Mask
from tracelens_mcp.engine.trace.tables import GpuEvents

# Dependent launches and timer jitter overlap the next kernel by microseconds; a late stamp, by far more.
OVERRUN_NS = 1_000_000


def clip_overruns(gpu: GpuEvents, ordered: Mask) -> tuple[GpuEvents, list[Notice]]:
    """Cut each event that outlasts two later ones of its stream at the next start there.

    `ordered` marks the events that a stream really runs one after another; a graph's branches do not.
    """
    rows = np.flatnonzero(ordered & (gpu.stream >= 0))
    rows = rows[np.lexsort((gpu.stream[rows], gpu.device[rows]))]
    event, following, second = rows[:-2], rows[1:-1], rows[2:]
    late = (
        (gpu.stream[event] == gpu.stream[second])
        & (gpu.device[event] == gpu.device[second])
        & (gpu.end[event] > np.maximum(gpu.end[following], gpu.end[second]) + OVERRUN_NS)
    )
    if not late.any():
        return gpu, []
    end = gpu.end.copy()
    end[event[late]] = gpu.start[following[late]]
    message = (
        f"{plural(int(late.sum()), 'GPU event')} overran later work on the same stream, a fault of the tracer. "
        "Each was clipped to the next start there, so its duration is an upper bound."
    )
    return gpu.replace(end=end), [Notice("clipped_durations", message)]
