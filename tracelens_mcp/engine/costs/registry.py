"""Finds the cost model for an op. Every module of this package registers its own when imported."""

import importlib
import importlib.metadata
import logging
import os
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache

from tracelens_mcp.engine.catalogue.categories import Category
from tracelens_mcp.engine.catalogue.kernels import category_of_kernel
from tracelens_mcp.engine.costs.build import allocations, total_bytes
from tracelens_mcp.engine.costs.model import Cost, OpCall
from tracelens_mcp.engine.costs.operands import Operands, UnknownWorkError, UnreadableError, operands_of
from tracelens_mcp.engine.costs.parameters import StreamingParameters
from tracelens_mcp.engine.runtime.errors import TraceLensError

ENTRY_POINT_GROUP = "tracelens_mcp.cost_models"
MODULES_VARIABLE = "TRACELENS_COST_MODELS"

CostFunction = Callable[[OpCall, Operands], Cost | None]
Categoriser = Callable[[OpCall, str], Category | None]

_MAX_WORK = 2**100  # beyond this a figure comes from damaged shapes, and would overflow a float's sums
# SGLang numbers the ops that it registers for profiling, and all the numbers share one model.
_NUMBERED = re.compile(r"^(sglang_profiler::.*)_\d+$")
# References to groups, their names and flags would change their meaning among other patterns.
_NOT_JOINABLE = re.compile(r"\\\d|\(\?[^:=!<]")
# What a model's arithmetic raises on arguments that are not those it was written for.
_MISFITS = (UnreadableError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CostModel:
    """A registered cost function and its options, which `cost_model` explains."""

    function: CostFunction
    category: Category | Categoriser | None
    per_step: bool
    wraps: bool
    reads_nested: bool
    reads_forward: bool
    reads_backward: bool
    reads_job: bool


_by_name: dict[str, CostModel] = {}
_by_pattern: list[tuple[re.Pattern[str], CostModel]] = []
_by_argument: dict[str, CostModel] = {}


def cost_model(
    *names: str,
    pattern: str | None = None,
    argument: str | None = None,
    category: Category | Categoriser | None = None,
    per_step: bool = False,
    wraps: bool = False,
    reads_nested: bool = False,
    reads_forward: bool = False,
    reads_backward: bool = False,
    reads_job: bool = False,
) -> Callable[[CostFunction], CostFunction]:
    """Register the decorated function as a cost model. It may raise `UnknownWorkError` or return None.

    It serves ops with one of `names`, else those whose `args` have the key `argument`, else those whose
    whole name matches `pattern`. `category` is that of the op's kernels, or a function of the call and a
    kernel's name; None leaves it to the kernel's name. `per_step` says that the cost reads a serving
    step's token statistics. `wraps` says that it covers the kernels of nested ops that have no model.
    `reads_nested` asks for `OpCall.nested`, whose arguments may show sizes that the op's own leave out.
    `reads_forward` asks for `OpCall.forward`, and for the count of matmuls launched in `context["matmuls"]`.
    `reads_backward` asks for `OpCall.backward`, whose first argument has the shape of the op's result.
    `reads_job` asks for `context["world_size"]` and `context["routed_experts"]`.
    """

    def register(function: CostFunction) -> CostFunction:
        model = CostModel(function, category, per_step, wraps, reads_nested, reads_forward, reads_backward, reads_job)
        _by_name.update(dict.fromkeys(names, model))
        if pattern:
            _by_pattern.insert(0, (re.compile(pattern), model))
        if argument:
            _by_argument[argument] = model
        _named_model.cache_clear()
        _any_pattern.cache_clear()
        return function

    return register


def register_cost_model(
    name: str | re.Pattern[str], function: CostFunction, *, category: str | None = None, per_step: bool = False
) -> None:
    """Give your own op a cost model, or replace a built-in one. See docs/cost-models.md."""
    _load_built_in()
    own = Category(category) if isinstance(category, str) else category
    if isinstance(name, str):
        cost_model(name, category=own, per_step=per_step, wraps=True)(function)
    else:
        cost_model(pattern=name.pattern, category=own, per_step=per_step, wraps=True)(function)


def model_for(call: OpCall) -> CostModel | None:
    """Find the model registered for this op, whether or not it can read the arguments."""
    _load_all()
    if call.name not in _by_name:
        for key, model in _by_argument.items():
            if key in call.args:
                return model
    return _named_model(call.name)


def model_named(name: str) -> CostModel | None:
    """Find the model of ops with this name. A call that has one of `telling_arguments` may have another."""
    _load_all()
    return _named_model(name)


def telling_arguments() -> list[str]:
    """List the keys of `OpCall.args` whose presence chooses a model."""
    _load_all()
    return list(_by_argument)


def depends_on_step(call: OpCall) -> bool:
    """Tell whether equal calls can cost differently in different serving steps."""
    model = model_for(call)
    return model is not None and model.per_step


def cost_of(call: OpCall) -> Cost | None:
    """Cost a call by its op's own model. Return None if it has none, or if its arguments cannot be read."""
    model = model_for(call)
    if model is None:
        return None
    try:
        cost = model.function(call, operands_of(call.args))
    except _MISFITS as error:
        _log.debug("No cost for %r: %r", call.name, error)
        return None
    if cost is None or not (0 <= cost.bytes < _MAX_WORK and 0 <= (cost.flops or 0) < _MAX_WORK):
        return None
    return cost


def unrecorded_work(call: OpCall) -> str | None:
    """Say what the call's work depends on and the trace does not record, if that is why its model gives no cost."""
    try:
        if model := model_for(call):
            model.function(call, operands_of(call.args))
    except _MISFITS as error:
        return str(error) if isinstance(error, UnknownWorkError) else None
    return None


def generic_cost(call: OpCall) -> Cost | None:
    """Cost a call that has shapes and no model: it moves each tensor argument once, and writes what it allocates.

    An op whose own model declined gets no cost, because that model knows that the arguments do not tell the work. Nor
    does one that runs matrix kernels, which bytes alone would misjudge.
    """
    if model_for(call) or any(category_of_kernel(kernel).is_matrix for kernel in call.kernels):
        return None
    tensors = [tensor for tensor in operands_of(call.args).tensors if tensor.bytes]
    if not tensors:
        return None
    largest = max(tensors, key=lambda tensor: tensor.bytes)
    moved = sum(tensor.bytes for tensor in tensors)
    results = total_bytes(buffer for buffer in allocations(call) if buffer.dtype != "uint8")  # bytes are workspace
    assumption = "No model for this op: each tensor that it is passed or allocates counts once; FLOPs are unknown."
    parameters = StreamingParameters(dtype=largest.dtype, input_bytes=moved, output_bytes=results or None)
    return Cost(None, moved + results, None, "generic", parameters, (assumption,))


@lru_cache(maxsize=4096)
def _named_model(name: str) -> CostModel | None:
    if numbered := _NUMBERED.match(name):
        name = numbered[1]
    if name in _by_name:
        return _by_name[name]
    if _any_pattern().fullmatch(name) is None:
        return None
    for pattern, model in _by_pattern:
        if pattern.fullmatch(name):
            return model
    return None


@cache
def _any_pattern() -> re.Pattern[str]:
    """Join the patterns into one, which turns most names away several times as fast as trying each."""
    patterns = [pattern.pattern for pattern, _ in _by_pattern]
    return re.compile("(?s).*" if any(map(_NOT_JOINABLE.search, patterns)) else "|".join(patterns))


@cache
def _load_built_in() -> None:
    """Import every module of this package, which registers its models."""
    package = importlib.import_module(__name__.rpartition(".")[0])
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


@cache
def _load_all() -> None:
    """Import the built-in models, then the user's.

    Only the installation or the environment names a user's module, never a tool call or a trace.
    """
    _load_built_in()
    modules = [point.module for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)]
    modules += os.environ.get(MODULES_VARIABLE, "").replace(",", " ").split()
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise TraceLensError(
                "bad_argument",
                f"The cost model module {module!r} failed to import ({type(error).__name__}: {error}). Fix it, or "
                f"remove it from {MODULES_VARIABLE} or the {ENTRY_POINT_GROUP} entry points.",
            ) from error
