"""Checks that a capture belongs to a replay, beyond what kernel names can tell."""

import re
from collections.abc import Sequence

import numpy as np

from tracelens_mcp.engine.text import shorten
from tracelens_mcp.engine.trace.capture.graphs import COPY, FILL, Graph, matrix_dims
from tracelens_mcp.engine.trace.kernel_categories import MATRIX_CATEGORIES, category_of_kernel
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.naming import is_communication, named
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.trace import Trace

_GEMM_OP = re.compile(r"aten::(_scaled_|_int_|add|b|badd)?mm|aten::_addmm_activation")
_INDUCTOR_OP = re.compile(r"triton_(poi|red|per|tem|for)_")
# The first that matches an op's name gives the categories of which its call must run at least one kernel.
_EXPECTED = (
    (_GEMM_OP, ("gemm", "groupedgemm")),
    (re.compile(r"aten::\w*convolution\w*"), ("conv", "gemm")),
    (re.compile(r"aten::\w*attention\w*"), ("sdpa", "inferenceattention")),
    (re.compile(r"aten::\w*(layer|rms|batch|group)_norm\w*"), ("norm", "rmsnorm")),
    (re.compile(r"aten::_(log_)?softmax\w*"), ("softmax",)),
    (re.compile(r"\w+::\w*(gemm(?!a)|_mm$|unified_attention|paged_attention)\w*"), (*MATRIX_CATEGORIES, "triton")),
)
_STREAMING = ("elementwise", "reduce", "indexing", "norm", "rmsnorm", "softmax", "sort", "pooling", "rope", "kv_cache")


def fits_by_position(work: Sequence[str], graph: Graph) -> bool:
    """Whether each kernel is of a kind that the op at its position could have launched."""
    kernels_by_op: dict[int, list[str]] = {}
    for ran, node, op in zip(work, graph.nodes, graph.ops.tolist(), strict=True):
        if (node.work is not None or ran in (COPY, FILL)) and ran != node.work:
            return False
        if node.work is None and op >= 0:
            kernels_by_op.setdefault(op, []).append(ran)
    delegating = set(graph.capture.layer(HostKind.OP).parent_of(graph.ops).tolist())
    return all(
        _could_launch(graph.capture.host_name(op), kernels)
        for op, kernels in kernels_by_op.items()
        if op not in delegating
    )


def _could_launch(op: str, kernels: list[str]) -> bool:
    if _INDUCTOR_OP.match(op):  # the op is named after its kernel
        return all(kernel.startswith(op) for kernel in kernels)
    if op.startswith("aten::") and any(map(is_communication, kernels)):
        return False
    ran = [category_of_kernel(kernel) for kernel in kernels]
    if expected := next((categories for pattern, categories in _EXPECTED if pattern.fullmatch(op)), None):
        return any(category.startswith((*expected, "other")) for category in ran)
    # The rules for kernels' names also tell the ops that only stream through memory.
    return not (category_of_kernel(op).startswith(_STREAMING) and all(c.startswith(MATRIX_CATEGORIES) for c in ran))


def has_other_gemms(work: Sequence[str], graph: Graph) -> bool:
    """Libraries pick a GEMM's kernel by its shape, so if most differ, so do the shapes of the kernels that do not."""
    captured = {node.work for node in graph.nodes}
    gemms = [kernel for kernel in work if category_of_kernel(kernel) == "gemm"]
    strangers = sum(kernel not in captured for kernel in gemms)
    return strangers > max(1, len(gemms) / 2)


def other_run(replay: Trace, capture: Trace) -> str | None:
    """What shows that the two were not recorded from one server, if anything does."""
    ours, theirs = ({device.name for device in each.metadata.devices if device.name} for each in (replay, capture))
    if ours and theirs and not ours & theirs:
        return f"it was recorded on {shorten(min(theirs), 60)}, and the trace on {shorten(min(ours), 60)}"
    here, there = replay.metadata.world_size, capture.metadata.world_size
    if here and there and here != there:
        return f"its world size is {there}, and the trace's is {here}"
    widths = _eager_gemm_widths(replay)
    if widths and (sizes := _operand_widths(capture)) and not widths & sizes:
        return f"the trace's GEMMs outside graphs have inputs {min(widths)} wide, and no captured op has that size"
    return None


@memoised
def _eager_gemm_widths(replay: Trace) -> set[int]:
    """A serving step computes its logits outside the graph, from the hidden states that the graph leaves."""
    gpu, host = replay.gpu, replay.host
    if not any(replay.serving_steps()):
        return set()
    ops = gpu.op[(gpu.op >= 0) & (gpu.step >= 0) & np.isin(gpu.step, gpu.step[gpu.in_graph])]
    blobs = np.unique(host.args[ops[named(replay.names, host.name[ops], _GEMM_OP.fullmatch)]])
    return {matrices[0][-1] for blob in blobs.tolist() if (matrices := matrix_dims(replay, blob))}


def _operand_widths(capture: Trace) -> set[int]:
    blobs = np.unique(capture.host.args[capture.host.kind == HostKind.OP])
    return {dims[-1] for blob in blobs.tolist() for dims in matrix_dims(capture, blob)}
