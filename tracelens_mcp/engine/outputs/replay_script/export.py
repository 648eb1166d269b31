"""The replay script of an op in a trace."""

from pathlib import Path

import numpy as np

from tracelens_mcp.engine.analyses.inspect import locate
from tracelens_mcp.engine.errors import Notice, TraceLensError
from tracelens_mcp.engine.files import Destination
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.outputs.exporting import exported, output_file
from tracelens_mcp.engine.outputs.replay_script.script import replay_script
from tracelens_mcp.engine.results.export import Export
from tracelens_mcp.engine.text import duration, shorten
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.trace import Trace


def export_replay(job: Job, event_id: str, output: Path | str, destination: Destination, rank: int | None) -> Export:
    """The id of a GPU event or a launch stands for its op."""
    target, found = destination.check(output), locate(job, event_id, rank)
    trace = found.trace
    op = int(trace.gpu.op[found.row]) if found.on_gpu else _op_of_span(trace, found.row)
    if op < 0 or trace.metadata.format == "xplane":
        raise TraceLensError(
            "not_available",
            f"{shorten(event_id, 40)} is no PyTorch op, and none launched it. Pass an example_id of top_ops with "
            "by=shape; kernels of a graph need `capture`.",
        )
    events, name = _events_under(trace, op), trace.host_name(op)
    durations = (trace.gpu.end - trace.gpu.start)[events]
    kernels = Groups.by(trace.gpu.name[events])
    longest_first = events[kernels.first[np.argsort(-kernels.sum(durations), kind="stable")]]
    # A captured op runs once in every replay of its graph.
    runs = len(np.unique(trace.gpu.launch[events])) if trace.host.captured[op] else 1
    measured_us = int(durations.sum()) / runs / 1000 if len(events) else None
    script = replay_script(name, trace.host_args(op), measured_us, list(map(trace.gpu_name, longest_first.tolist())))
    with output_file(destination, target) as file:
        file.write(script.encode())
    idle = Notice("no_gpu_work", "This call has no GPU work in the trace, so the script has no time to compare with.")
    return exported(
        "replay",
        [target],
        f"a script that times {shorten(name, 80)}"
        + (f" ({duration(measured_us)} in the trace)" if len(events) else ""),
        [] if len(events) else [idle],
        next="Run it with python, on a machine that has PyTorch and the GPU.",
    )


def _op_of_span(trace: Trace, row: int) -> int:
    inside_an_op = trace.host.kind[row] >= HostKind.OP
    return int(trace.layer(HostKind.OP).around(np.array([row]))[0]) if inside_an_op else -1


def _events_under(trace: Trace, op: int) -> Ints:
    """Those of nested ops too, since the script times them all."""
    return np.flatnonzero(np.isin(trace.gpu.op, np.append(trace.descendants(op), op)))
