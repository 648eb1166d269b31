"""Describes the model that a trace shows: its name, its family, its layers and its dtypes."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.shared.cost_columns import cost_columns_of
from tracelens_mcp.engine.analyses.shared.op_groups import op_groups_of
from tracelens_mcp.engine.analyses.shared.owners import module_classes
from tracelens_mcp.engine.catalogue.categories import Category, Family
from tracelens_mcp.engine.catalogue.kernels import EMBEDDING_TABLES, math_of_kernel
from tracelens_mcp.engine.catalogue.spans import ATTENTION_MODULE, LAYER_MODULE, SINGLE_OP_MODULE, WRAPPER_MODULE
from tracelens_mcp.engine.trace.arrays import Groups, named
from tracelens_mcp.engine.trace.columns import NONE, Ints, lookup
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.view import View

# These three are judgements: they keep a stray op from naming the model, and let a minor but real part count.
_MIN_FAMILY_SHARE = 0.03  # of kernel time, for GEMMs or experts
_MIN_CONVOLUTION_SHARE = 0.15  # higher, since a vision transformer has a convolution for its patches
_MIN_CONVOLUTIONS = 3  # distinct shapes; fewer are a benchmark of one layer
_DOMINANT_SHARE = 0.5  # Only what holds most of the time may speak for the whole job.
_MIN_DTYPE_SHARE = 0.1  # Less is the odd FP32 op that every mixed-precision job has.


@dataclass(frozen=True)
class Model:
    """A model. What the trace does not show is None."""

    name: str | None
    family: str | None
    scale: str | None
    """The layers that it repeats, such as "24 × DecoderLayer"."""


def model_of(view: View) -> Model:
    """Describe the model that a view shows."""
    levels = list(view.trace.layer(HostKind.MODULE).outwards(view.gpu.module))
    return Model(_name(view, levels), _family(view), _layer_counts(view, levels))


@memoised
def family_times(view: View) -> Counter[Family]:
    """Sum the kernel time of each family of ops, in nanoseconds."""
    op_groups, times = op_groups_of(view), Counter[Family]()
    categories, group_ns = op_groups.category, op_groups.signatures.time_ns
    for code, label in enumerate(categories.labels):
        times[Category(label).family] += int(group_ns[categories.of_event == code].sum())
    return times


def _name(view: View, levels: list[Ints]) -> str | None:
    """Name the outermost module that is no wrapper, if it holds most of the computation and is more than one layer."""
    classes, outermost = module_classes(view.trace), np.full(len(view), NONE)
    is_wrapper = np.array([bool(WRAPPER_MODULE.search(label)) for label in classes.labels], np.bool_)
    for level in levels:
        own = lookup(classes.of_event, level)
        outermost = np.where(lookup(is_wrapper, own, True), outermost, own)
    groups = Groups.by(outermost)
    times = groups.sum(view.durations * view.computation)
    dominant = outermost[groups.first[times > _DOMINANT_SHARE * times.sum()]]
    names = [classes.labels[each] for each in dominant.tolist() if each != NONE]
    return next((name for name in names if not SINGLE_OP_MODULE.search(name)), None)


def _family(view: View) -> str | None:
    """Name the kind of network, from where its kernel time goes."""
    op_groups, times = op_groups_of(view), family_times(view)
    categories, total = op_groups.category, times.total()

    has_attention_module = any(ATTENTION_MODULE.search(name) for name in module_classes(view.trace).labels)
    has_attention = has_attention_module or times[Family.SDPA] + times[Family.INFERENCE_ATTENTION] > 0
    convolves = times[Family.CONV] > _MIN_CONVOLUTION_SHARE * total
    if has_attention and times[Family.GEMM] + times[Family.MOE] > _MIN_FAMILY_SHARE * total:
        if times[Family.MOE] > _MIN_FAMILY_SHARE * total:
            return "mixture-of-experts transformer"
        return "transformer with convolutions" if convolves else "transformer"
    convolutions = categories.where(lambda label: Category(label).family == Family.CONV).sum()
    if convolves and convolutions >= _MIN_CONVOLUTIONS:
        return "convolutional network"
    if named(view.trace.names, op_groups.signatures.name, EMBEDDING_TABLES.search).any():
        return "recommender with embedding tables"
    return None


def dtypes_of(view: View) -> list[str]:
    """Name the dtypes of the matrix work, or of all work if there is none, the commonest first.

    Where shapes do not give them, kernel names may. A few ops with known dtypes must not speak for the rest.
    """
    op_groups = op_groups_of(view)
    is_matrix = op_groups.category.where(lambda label: Category(label).is_matrix)
    deciding = np.flatnonzero(is_matrix) if is_matrix.any() else np.arange(len(is_matrix))
    times, group_ns = Counter[str](), op_groups.signatures.time_ns[deciding].tolist()
    kernels = op_groups.signatures.kernels.firsts()[deciding].tolist()
    costs = cost_columns_of(view).take(deciding)
    recorded = np.array(costs.dtype.labels, object)[costs.dtype.of_event]
    recorded[costs.math.where("matrix_tf32".__eq__)] = "tf32"
    for own, kernel, time_ns in zip(recorded.tolist(), kernels, group_ns, strict=True):
        if dtype := own or math_of_kernel(view.trace.names[kernel]):
            times[dtype] += time_ns
    if times.total() < _MIN_DTYPE_SHARE * sum(group_ns):
        return []
    return [dtype for dtype, time in times.most_common() if time >= _MIN_DTYPE_SHARE * times.total()]


def _layer_counts(view: View, levels: list[Ints]) -> str | None:
    """Name the two layer classes with the most instances."""
    classes, rows = module_classes(view.trace), np.concatenate([np.empty(0, np.int64), *levels])
    rows = rows[rows >= 0]
    instances = rows[Groups.by(view.trace.host.name[rows]).first]
    counts = zip(classes.labels, np.bincount(classes.of_event[instances]).tolist(), strict=False)
    layers = Counter({name: count for name, count in sorted(counts) if count > 1 and LAYER_MODULE.search(name)})
    return ", ".join(f"{count} × {name}" for name, count in layers.most_common(2)) or None
