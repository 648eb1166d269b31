"""What kind of job a trace shows: the model, training or inference, and the precision."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.workload import workload_of
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import Ints, lookup
from tracelens_mcp.engine.trace.kernel_categories import MATRIX_CATEGORIES
from tracelens_mcp.engine.trace.naming import module_class, named
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.view import View

_WRAPPERS = re.compile(
    r"DistributedDataParallel|DataParallel|FullyShardedDataParallel|OptimizedModule|GraphModule(Impl)?|Sequential"
    r"|Module(List|Dict)|Float16Module|CheckpointWrapper|DeepSpeedEngine|jit\(.*"
)
_LAYER = re.compile(r"Layer$|Block$|Bottleneck$")
_TELLING_SHARE = 0.03  # of kernel time, for a kind of op to say something about the model
_DOMINANT_SHARE = 0.5
_DTYPE_SHARE = 0.1


@dataclass(frozen=True)
class Character:
    """What the trace does not show is None."""

    model: str | None
    family: str | None
    mode: str | None
    precision: str | None
    scale: str | None


def character_of(view: View) -> Character:
    levels = _module_levels(view)
    return Character(_model(view, levels), _family(view), _mode(view), _precision(view), _scale(view, levels))


def _module_levels(view: View) -> list[Ints]:
    """The name of each event's module, of that module's parent, and so on."""
    layer, rows, levels = view.trace.layer(HostKind.MODULE), view.gpu.module, []
    while (rows >= 0).any():
        levels.append(lookup(view.trace.host.name, rows))
        rows = layer.parent_of(rows)
    return levels


def _model(view: View, levels: list[Ints]) -> str | None:
    """The outermost module that is no wrapper, if one holds most of the computation."""
    names, outermost = view.trace.names, np.full(len(view), -1)
    for level in levels:
        usable = level >= 0
        usable[usable] = named(names, level[usable], lambda name: not _WRAPPERS.fullmatch(module_class(name)))
        outermost[usable] = level[usable]
    groups, by_class = Groups.by(outermost), Counter[str]()
    times = groups.sum(view.durations * view.computation)
    for name, time in zip(outermost[groups.first].tolist(), times.tolist(), strict=True):
        if name >= 0:
            by_class[module_class(names[name])] += time
    return next((name for name, time in by_class.most_common(1) if time > _DOMINANT_SHARE * times.sum()), None)


def _family(view: View) -> str | None:
    times, units = Counter[str](), workload_of(view).units
    for unit in units:
        times[unit.category.partition("_")[0]] += unit.time_ns
    total = sum(times.values()) or 1
    has_attention_module = any("Attention" in name for name in view.trace.names_of(HostKind.MODULE))
    attention = times["sdpa"] + times["inferenceattention"] > 0 or has_attention_module
    if attention and times["gemm"] + times["moe"] > _TELLING_SHARE * total:
        if times["moe"] > _TELLING_SHARE * total:
            return "mixture-of-experts transformer"
        return "transformer with convolutions" if times["conv"] > 5 * _TELLING_SHARE * total else "transformer"
    if times["conv"] > 5 * _TELLING_SHARE * total and sum(unit.category.startswith("conv") for unit in units) > 2:
        return "convolutional network"
    if any("fbgemm" in unit.name or "embedding_bag" in unit.name for unit in units):
        return "recommender with embedding tables"
    return None


def _mode(view: View) -> str | None:
    if any(view.trace.serving_steps()):
        return "serving"
    if view.gpu.backward.any() or any(unit.category.endswith("_bwd") for unit in workload_of(view).units):
        return "training"
    owned = view.durations[(view.gpu.op >= 0) & (~view.gpu.in_graph | view.gpu.joined)].sum()
    sees_autograd = view.trace.metadata.format == "pytorch" and owned > _DOMINANT_SHARE * view.durations.sum()
    return "inference" if sees_autograd else None


def _precision(view: View) -> str | None:
    """Of the matrix work, or of all work where there is none. A few ops must not speak for a graph that hides it."""
    units = workload_of(view).units
    telling = [unit for unit in units if unit.category.startswith(MATRIX_CATEGORIES)] or units
    times = Counter[str]()
    for unit in telling:
        if unit.cost and (dtype := "tf32" if unit.cost.math == "matrix_tf32" else unit.cost.parameters.get("dtype")):
            times[dtype] += unit.time_ns
    if times.total() < _DTYPE_SHARE * sum(unit.time_ns for unit in telling):
        return None
    main = [dtype.upper() for dtype, time in times.most_common() if time >= _DTYPE_SHARE * times.total()]
    return " and ".join(main) or None


def _scale(view: View, levels: list[Ints]) -> str | None:
    instances = np.unique(np.concatenate(levels)).tolist() if levels else []
    classes = Counter(module_class(view.trace.names[name]) for name in instances if name >= 0)
    layers = sorted((-count, name) for name, count in classes.items() if count > 1 and _LAYER.search(name))
    return ", ".join(f"{-count} × {name}" for count, name in layers[:2]) or None
