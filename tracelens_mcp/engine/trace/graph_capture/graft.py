"""Copies the captured spans that matter into a replay, points its graph events at them, and says what is left."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tracelens_mcp.engine.catalogue.steps import PROFILER_STEP
from tracelens_mcp.engine.runtime.errors import Notice
from tracelens_mcp.engine.runtime.text import plural, runs, shorten
from tracelens_mcp.engine.trace.arrays import Groups, named
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.extended import ExtendedRecording
from tracelens_mcp.engine.trace.graph_capture.graphs import Graph
from tracelens_mcp.engine.trace.graph_capture.matching import GraphLaunch, GraphMatch
from tracelens_mcp.engine.trace.link import backward_nodes, model_locations
from tracelens_mcp.engine.trace.nesting import SpanLayer
from tracelens_mcp.engine.trace.tables import HostKind, Recording
from tracelens_mcp.engine.trace.trace import Trace

CAPTURE_PID = "graph capture"
_COLUMNS = ("op", "module", "source", "annotation", "backward", "args")

Columns = dict[str, NDArray[Any]]


def graft(replay: Trace, launches: Sequence[GraphLaunch]) -> Recording:
    """Give each matched graph event the op, module, source line and grid of its captured launch."""
    by_match: dict[GraphMatch, list[Ints]] = {}
    for launch in launches:
        if isinstance(launch.outcome, GraphMatch):
            by_match.setdefault(launch.outcome, []).append(launch.events)
    by_capture: dict[Trace, list[Graph]] = {}
    for graph in dict.fromkeys(match.graph for match in by_match):
        by_capture.setdefault(graph.capture, []).append(graph)
    extended = ExtendedRecording(replay.recording, CAPTURE_PID)
    of_graph: dict[Graph, Columns] = {}
    for capture, graphs in by_capture.items():
        of_graph |= _add_graphs(extended, capture, graphs)

    gpu = replay.gpu
    changed = {name: np.array(getattr(gpu, name)) for name in (*_COLUMNS, "joined")}
    has_grid = replay.recording.has_key(gpu.args, "grid")
    for match, replays in by_match.items():
        paired = match.alignment.node >= 0
        events, nodes = np.stack(replays)[:, paired], match.alignment.node[paired]
        changed["joined"][events] = True
        for name, of_node in of_graph[match.graph].items():
            captured, own = of_node[nodes], changed[name][events]
            if name == "args":  # a kernel's own grid is better than its launch's
                captured = np.where(has_grid[events], NONE, captured)
            if name == "op":  # the op around the graph launch did not launch this kernel, so it never stays
                changed[name][events] = captured
            else:
                changed[name][events] = np.where(captured == NONE, own, captured)

    joined, op = changed["joined"], changed["op"]
    within = np.where(joined, np.where(op >= 0, op, -1 - np.arange(len(op))), gpu.call)
    call = Groups.by(np.where(joined, gpu.launch, NONE), within).of_row
    steps = replay.steps.replace(graph_tokens=_graph_tokens(replay, launches))
    return dataclasses.replace(extended.recording(), gpu=gpu.replace(call=call, **changed), steps=steps)


def _graph_tokens(replay: Trace, launches: Sequence[GraphLaunch]) -> Ints:
    """Build the `graph_tokens` column: the tokens that each serving step's graph was captured for."""
    tokens, serving = np.full(len(replay.steps), NONE, np.int64), replay.serving_steps()
    for launch in launches:
        if isinstance(launch.outcome, GraphMatch) and launch.step >= 0 and (step := serving[launch.step]):
            tokens[launch.step] = launch.outcome.source.label.tokens_in(step) or NONE
    return tokens


def _add_graphs(extended: ExtendedRecording, capture: Trace, graphs: list[Graph]) -> dict[Graph, Columns]:
    """Append the spans around these graphs' launches, and give the values that each graph's events take."""
    host, sizes = capture.host, [len(graph.nodes) for graph in graphs]
    sites = np.concatenate([graph.launches for graph in graphs])
    rows = model_locations(host, capture.names, sites, backward_nodes(host, capture.names))
    backward = rows.pop("backward")
    rows["op"] = np.concatenate([graph.ops for graph in graphs])
    # An annotation around the whole capture says less than the one around the replay.
    in_graph = lookup(host.start, rows["annotation"]) > np.repeat([graph.start for graph in graphs], sizes)
    rows["annotation"] = np.where(in_graph, rows["annotation"], NONE)

    forward = lookup(host.forward, rows["op"])
    new_row = extended.append(capture, _spans_around(capture, np.append(sites, forward[forward >= 0])))
    columns = {name: lookup(new_row, old) for name, old in rows.items()}
    columns |= {"backward": backward, "args": _launch_shapes(extended, capture, sites)}
    bounds = np.cumsum([0, *sizes])
    return {
        graph: {name: values[bounds[at] : bounds[at + 1]] for name, values in columns.items()}
        for at, graph in enumerate(graphs)
    }


def _launch_shapes(extended: ExtendedRecording, capture: Trace, sites: Ints) -> Ints:
    """Make a blob of each launch's grid. ROCm records it with the launch, so a replayed kernel has none."""
    alike = Groups.by(capture.host.name[sites], capture.host.args[sites])
    shapes = [capture.shape_in_launch(row) for row in sites[alike.first].tolist()]
    blobs = [orjson.dumps({"grid": shape.grid, "block": shape.block}) for shape in shapes]
    known = np.array([at if shape.grid else NONE for at, shape in enumerate(shapes)], np.int64)
    return extended.add_blobs(known, blobs)[alike.of_row]


def _spans_around(capture: Trace, sites: Ints) -> Mask:
    """Mark the spans that enclose a launch, and every op inside those ops, since some cost models read nested ones."""
    host = capture.host
    kept = np.zeros(len(host), np.bool_)
    for thread in np.unique(host.thread[sites]).tolist():
        own, rows = np.sort(sites[host.thread[sites] == thread]), np.flatnonzero(host.thread == thread)
        following = lookup(own, _none_past_end(np.searchsorted(host.start[own], host.start[rows]), len(own)))
        kept[rows] = (following >= 0) & (host.start[following] < host.end[rows])
    is_op = host.kind == HostKind.OP
    kept[is_op] = SpanLayer(host, kept & is_op).around(np.flatnonzero(is_op)) >= 0
    kept[kept] = ~named(capture.names, host.name[kept], PROFILER_STEP.fullmatch)
    wanted: Mask = kept & (host.kind != HostKind.API)
    return wanted


def _none_past_end(positions: Ints, count: int) -> Ints:
    return np.where(positions < count, positions, NONE)


# The code and text of the notice for each method of alignment that leaves some doubt.
_BY_METHOD = {
    "position": (
        "capture_unverified",
        "joined by position, since this capture's launches name no kernels (CUDA's do not). Counts and kinds of "
        "kernel agree, but the join is unverified: it is right only if the capture is of this model and batch size.",
    ),
    "reordered": (
        "capture_reordered",
        "in graphs that ran in another order than they were captured in. Each name's n-th kernel took its n-th "
        "launch, so two parallel branches that run the same kernel may have each other's shapes.",
    ),
}


def join_notices(replay: Trace, launches: Sequence[GraphLaunch], batches: Sequence[int]) -> list[Notice]:
    """Say how far the join of a replay with its graph capture can be trusted, and why events stayed unjoined."""
    paired: Counter[str] = Counter()
    missed: Counter[str] = Counter()
    for launch in launches:
        if isinstance(launch.outcome, GraphMatch):
            count = launch.outcome.alignment.paired
            paired[launch.outcome.alignment.method] += count
            missed["differ"] += len(launch.events) - count
        else:
            missed[launch.outcome] += len(launch.events)
    notices = [
        Notice(code, f"{plural(paired[method], 'graph event')} {text}")
        for method, (code, text) in _BY_METHOD.items()
        if paired[method]
    ]
    if not missed.total():
        return notices
    reasons = _reasons(replay, launches, batches)
    why = " ".join(f"{count:,} {reasons[miss]}" for miss, count in missed.most_common() if count)
    if not paired.total():
        return [Notice("capture_not_used", f"The capture explains no graph event, so none has an op or shapes. {why}")]
    share = f"{missed.total():,} of {missed.total() + paired.total():,}"
    return [*notices, Notice("capture_partial", f"{share} graph events are not joined and stay unattributed. {why}")]


def _reasons(replay: Trace, launches: Sequence[GraphLaunch], batches: Sequence[int]) -> dict[str, str]:
    """Word each reason for which events stay unjoined, to follow their count."""
    serving = replay.serving_steps()
    lacking = [serving[launch.step] for launch in launches if launch.outcome == "no_batch" and launch.step >= 0]
    sizes = shorten(runs(sorted({step.tokens for step in lacking if step and step.tokens})), 60)
    return {
        "differ": "differ from the captured kernel at their place, or could be either of two.",
        "no_match": "are in launches that match no captured graph: the capture is of another model, build or "
        "batch size, or the recording cut them short. Pass the capture from this server's start-up.",
        "no_step": "were launched outside any step, so their batch size is not known.",
        "ambiguous": "fit several captured graphs with different shapes, and no step annotation gives the batch "
        "size. Pass the one capture file that was replayed.",
        "no_batch": f"have no usable captured graph for their mode and size (steps' tokens: {sizes}; captured "
        f"batches: {shorten(runs(batches), 60)}). Pass the whole capture folder from this server's start-up.",
    }
