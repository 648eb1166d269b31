"""The graphs in a capture trace: the launches between each StreamBeginCapture and its StreamEndCapture."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracelens_mcp.engine.trace.capture.labels import Label, label_of_annotation
from tracelens_mcp.engine.trace.columns import Ints, lookup
from tracelens_mcp.engine.trace.kernel_categories import ROCM_COPY_KERNEL, ROCM_FILL_KERNEL
from tracelens_mcp.engine.trace.launch_links import stream_captures
from tracelens_mcp.engine.trace.naming import is_kernel_launch, named
from tracelens_mcp.engine.trace.nesting import Layer
from tracelens_mcp.engine.trace.tables import GpuKind, HostKind
from tracelens_mcp.engine.trace.trace import Trace

COPY, FILL = "<copy>", "<fill>"
# Inside a graph, either runtime may run a copy or a memset as a kernel of its own.
_COPY_KERNEL = re.compile(rf"{ROCM_COPY_KERNEL}|^memcpy\d+")
_FILL_KERNEL = re.compile(rf"{ROCM_FILL_KERNEL}|^memset\d+")


@dataclass(frozen=True)
class Node:
    """What a captured launch says of itself. Equal nodes can stand in for each other."""

    work: str | None
    """The kernel's name, COPY or FILL. None where the launch names no kernel, as on CUDA."""
    op: str | None
    arguments: bytes


@dataclass(frozen=True, eq=False)
class Graph:
    capture: Trace
    start: int
    """When its capture began."""
    launches: Ints
    ops: Ints
    """Host rows, one for each node."""
    nodes: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class GraphSet:
    """The graphs of one forward pass, in order: one if it is full, many if piecewise."""

    label: Label
    graphs: tuple[Graph, ...]


def work_of(kind: int, name: str) -> str:
    """A GPU event as `Node.work` spells it."""
    if kind == GpuKind.MEMCPY or _COPY_KERNEL.search(name):
        return COPY
    return FILL if kind == GpuKind.MEMSET or _FILL_KERNEL.search(name) else name


def graph_sets(capture: Trace, label: Label | None, kernel_name: Callable[[str], str]) -> list[GraphSet]:
    """Labelled by the annotation around them, else by `label`, else by their shapes."""
    host, calls = capture.host, _captured_calls(capture)
    opens, closes = stream_captures(capture.recording)
    low, high = (np.searchsorted(host.start[calls], host.start[edge]) for edge in (opens, closes))
    ops = capture.layer(HostKind.OP).around(calls)
    nodes = _nodes(capture, calls, ops, kernel_name)
    marks = host.kind == HostKind.ANNOTATION
    marks[marks] = named(capture.names, host.name[marks], label_of_annotation)
    by_mark: dict[int, list[Graph]] = {}
    for begin, mark, first, stop in zip(opens, Layer(host, marks).around(opens).tolist(), low, high, strict=True):
        part = slice(first, stop)
        graph = Graph(capture, int(host.start[begin]), calls[part], ops[part], tuple(nodes[part]))
        by_mark.setdefault(mark, []).append(graph)

    sets = []
    for mark, graphs in by_mark.items():
        known = label_of_annotation(capture.host_name(mark)) if mark >= 0 else label
        for own, members in [(known, graphs)] if known else _by_shapes(graphs):
            sets.append(GraphSet(replace(own, piecewise=len(members) > 1), tuple(members)))
    return sets


def _captured_calls(capture: Trace) -> Ints:
    """In time order, on any thread. A call whose work ran was on a stream that was not being captured."""
    host, layer = capture.host, capture.layer(HostKind.API)
    calls = layer.rows[named(capture.names, host.name[layer.rows], _becomes_node)]
    calls = calls[~np.isin(layer.parent_of(calls), calls)]  # a runtime call and the driver call in it are one
    calls = calls[~np.isin(calls, np.append(capture.gpu.launch, layer.parent_of(capture.gpu.launch)))]
    return calls[np.argsort(host.start[calls], kind="stable")]


def _becomes_node(api: str) -> bool:
    return (is_kernel_launch(api) or "Memcpy" in api or "Memset" in api) and "Graph" not in api


def _nodes(capture: Trace, calls: Ints, ops: Ints, kernel_name: Callable[[str], str]) -> list[Node]:
    host, blobs = capture.host, capture.recording.blobs

    def node(api: int, launch_args: int, op: int, op_args: int) -> Node:
        name, kernel = capture.names[api], capture.blob(launch_args).get("kernel")
        if is_kernel_launch(name):
            work = work_of(GpuKind.KERNEL, kernel_name(kernel)) if kernel and isinstance(kernel, str) else None
        else:
            work = COPY if "Memcpy" in name else FILL
        return Node(work, capture.names[op] if op >= 0 else None, blobs[op_args] if op_args >= 0 else b"")

    columns = (host.name[calls], host.args[calls], lookup(host.name, ops), lookup(host.args, ops))
    keys = list(zip(*(column.tolist() for column in columns), strict=True))
    distinct = {key: node(*key) for key in set(keys)}
    return [distinct[key] for key in keys]


def _by_shapes(graphs: list[Graph]) -> list[tuple[Label, list[Graph]]]:
    """Graphs of about one size are a model at several batch sizes; a piecewise pass starts with a short one."""
    sizes = [len(graph.nodes) for graph in graphs]
    if 2 * min(sizes) < max(sizes):
        return [(Label(_commonest_rows(graphs)), graphs)]
    runs = itertools.groupby(graphs, lambda graph: _commonest_rows([graph]))
    return [(Label(batch), list(members)) for batch, members in runs]


def _commonest_rows(graphs: Sequence[Graph]) -> int | None:
    """The commonest first dimension of the ops' first matrix."""
    counts: Counter[int] = Counter()
    for graph in graphs:
        for args, uses in Counter(lookup(graph.capture.host.args, graph.ops).tolist()).items():
            if matrices := matrix_dims(graph.capture, args):
                counts[matrices[0][0]] += uses
    return counts.most_common(1)[0][0] if counts else None


def matrix_dims(trace: Trace, blob: int) -> list[list[int]]:
    """The sizes of an op's arguments that have two dimensions or more."""
    dims = trace.blob(blob).get("Input Dims")
    return [
        sizes
        for sizes in (dims if isinstance(dims, list) else [])
        if isinstance(sizes, list) and len(sizes) > 1 and all(type(size) is int and 0 < size < 2**31 for size in sizes)
    ]
