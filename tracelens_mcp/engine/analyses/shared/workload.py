"""Works out what kind of job a trace shows, and which options it already runs with.

Each fact is yes, no or unknown, with its evidence. To add one, name it in `Trait` and list its function in `_FACTS`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial

import numpy as np
import re2

from tracelens_mcp.engine.analyses.shared.compile import compilation_of
from tracelens_mcp.engine.analyses.shared.host_threads import intervals_of
from tracelens_mcp.engine.analyses.shared.model import Model, dtypes_of, family_times, model_of
from tracelens_mcp.engine.analyses.shared.op_groups import OpGroup, op_groups_of
from tracelens_mcp.engine.analyses.shared.roofline_bound import vendor_of
from tracelens_mcp.engine.catalogue import kernels, ops, spans, workloads
from tracelens_mcp.engine.catalogue.categories import Category, Family
from tracelens_mcp.engine.catalogue.distributed import (
    CALLERS,
    FRAMEWORK_MARKS,
    RECV,
    SEND,
    SEND_RECV,
    UNKNOWN,
    collective_kind,
    described_parallelism,
)
from tracelens_mcp.engine.costs.operands import operands_of
from tracelens_mcp.engine.costs.parameters import AttentionParameters
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.hardware.catalog import fast_types_of
from tracelens_mcp.engine.results.terms import Parallelism
from tracelens_mcp.engine.runtime.text import shorten
from tracelens_mcp.engine.trace.arrays import Groups, distinct, named
from tracelens_mcp.engine.trace.columns import lookup
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.tables import CopyDirection, HostKind
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View

_MAJORITY = 0.5  # only what holds most of the time or of the launches may speak for the whole job
_MIN_GROWING_PASSES = 4  # three lengths in a row that grow by one can be chance
_MAX_ATTENTION_SHAPES = 64  # the first few show whether the length grows, and reading more only takes time


class Trait(Enum):
    """Something that a job has or lacks. Its value is the statement that holds if the job has it."""

    TRAINING = "the job trains a model"
    PYTORCH = "the job runs on PyTorch"
    JAX = "the job runs on JAX"
    TRANSFORMERS = "the model comes from Transformers"
    DIFFUSION = "the model is a diffusion model"
    LLM_SERVER = "an LLM server runs the model"
    VLLM = "vLLM runs the model"
    SGLANG = "SGLang runs the model"
    GENERATION = "the job generates text token by token"

    DDP = "the model is wrapped in DistributedDataParallel"
    FSDP = "FSDP shards the model"
    TENSOR_PARALLEL = "the job uses tensor parallelism"
    PIPELINE_PARALLEL = "the job uses pipeline parallelism"

    AMD = "the GPU is AMD's"
    BF16_GPU = "the GPU has BF16 matrix units"
    HOPPER_OR_BLACKWELL = "the GPU is a data-centre Hopper or Blackwell"

    HALF_PRECISION = "most matmuls and convolutions run in 16 bits or fewer"
    AUTOCAST = "autocast is on"
    COMPILED = "torch.compile covers most of the GPU time"
    USES_COMPILE = "the job uses torch.compile"
    GRAPHS = "graphs launch most kernels"
    FUSED_ATTENTION = "attention runs as one fused kernel"
    FUSED_OPTIMIZER = "the optimizer is fused"
    PINNED_MEMORY = "uploads come from pinned memory"
    DATALOADER = "a PyTorch DataLoader fetches the input"
    DATALOADER_WORKERS = "the DataLoader has worker processes"
    KV_CACHE = "generation keeps a KV cache"


@dataclass(frozen=True)
class Fact:
    """Whether a job has a trait, and what in the trace says so."""

    holds: bool | None
    """None where the trace does not show it."""
    evidence: str
    """A clause, which can follow "because"."""


class Workload:
    """The facts of the job that a view shows. Each is worked out once, when it is first asked for."""

    def __init__(self, view: View, arch: Arch | None = None) -> None:
        self.view = view
        self.arch = arch
        self._facts: dict[Trait, Fact] = {}

    def fact(self, trait: Trait) -> Fact:
        """Say whether the job has the trait, with the evidence."""
        if trait not in self._facts:
            self._facts[trait] = _FACTS[trait](self)
        return self._facts[trait]

    def has(self, trait: Trait) -> bool:
        """Tell whether the trace shows that the job has the trait."""
        return self.fact(trait).holds is True

    def lacks(self, trait: Trait) -> bool:
        """Tell whether the trace shows that the job lacks the trait. It neither has nor lacks an unknown one."""
        return self.fact(trait).holds is False

    @cached_property
    def model(self) -> Model:
        """The model's name, family and size."""
        return model_of(self.view)

    @cached_property
    def dtypes(self) -> list[str]:
        """The types in which the matrix work mostly runs, the commonest first. Empty if they are unknown."""
        return dtypes_of(self.view)

    @property
    def mode(self) -> str | None:
        """Serving, training or inference."""
        if self.has(Trait.LLM_SERVER):
            return "serving"
        return {True: "training", False: "inference", None: None}[self.fact(Trait.TRAINING).holds]

    def span_named(self, pattern: re.Pattern[str]) -> str | None:
        """Find the name of an annotation, op, module or Python frame that matches. RE2 must accept the pattern."""
        return _first_span_name(self.view.trace, pattern)

    def kernel_of(self, *libraries: str) -> str | None:
        """Find the name of a kernel of one of these libraries."""
        return next((name for name in self._kernel_names if kernels.library_of_kernel(name) in libraries), None)

    @cached_property
    def _kernel_names(self) -> list[str]:
        return [self.view.trace.names[name] for name in distinct(self.view.gpu.name).tolist()]


@memoised
def _first_span_name(trace: Trace, pattern: re.Pattern[str]) -> str | None:
    """Search all names as the lines of one text, which is ten times as fast as searching each."""
    options, lines = re2.Options(), _span_name_lines(trace)
    options.never_nl, options.case_sensitive = True, not pattern.flags & re.IGNORECASE
    found = re2.search(f"(?m){pattern.pattern}".encode(), lines, options)
    if found is None:
        return None
    return lines[lines.rfind(b"\n", 0, found.start()) + 1 : lines.index(b"\n", found.start())].decode()


@memoised
def _span_name_lines(trace: Trace) -> bytes:
    return "\n".join([*trace.span_names(), ""]).encode(errors="replace")


def _seen(name: str) -> Fact:
    return Fact(True, f"the trace has {shorten(name, 60)}")


def _unseen(workload: Workload, kind: HostKind, what: str) -> Fact:
    """Conclude from the absence of something that spans of this kind would show, if they were recorded."""
    if workload.view.trace.has(kind):
        return Fact(False, f"the trace has no {what}")
    return Fact(None, f"no {'Python frames' if kind == HostKind.FRAME else 'ops'} were recorded")


# What runs


def _training(workload: Workload) -> Fact:
    view = workload.view
    if view.gpu.backward.any() or any(Category(label).is_backward for label in op_groups_of(view).category.labels):
        return Fact(True, "a backward pass runs")
    if family_times(view)[Family.OPTIMIZER] or len(view.trace.rows_named(spans.is_optimizer_step)):
        return Fact(True, "an optimizer steps")
    if workload.has(Trait.LLM_SERVER):
        return Fact(False, Trait.LLM_SERVER.value)
    owned_ns = view.durations[(view.gpu.op >= 0) & (~view.gpu.in_graph | view.gpu.joined)].sum()
    if view.trace.metadata.capabilities.records_autograd and owned_ns > _MAJORITY * view.durations.sum():
        return Fact(False, "ops were recorded, and none belongs to a backward pass")
    return Fact(None, "most kernels have no op, so a backward pass may not show")


def _framework(framework: str, workload: Workload) -> Fact:
    if recorder := workload.view.trace.metadata.capabilities.framework:
        return Fact(recorder == framework, "that framework's own profiler recorded the trace")
    for owner, library in (("pytorch", "ATen"), ("jax", "XLA")):
        if workload.kernel_of(library):
            return Fact(owner == framework, f"{library}'s kernels run")
    return Fact(None, "no kernel is known as a framework's own")


def _transformers(workload: Workload) -> Fact:
    if workload.has(Trait.DIFFUSION):  # only its text encoders come from there
        return Fact(False, Trait.DIFFUSION.value)
    name = workload.span_named(workloads.TRANSFORMERS_MODEL_SPAN)
    return _seen(name) if name else _unseen(workload, HostKind.FRAME, "frame of a Transformers model")


def _diffusion(workload: Workload) -> Fact:
    name = workload.span_named(workloads.DIFFUSION_SPAN)
    return _seen(name) if name else _unseen(workload, HostKind.FRAME, "frame of a diffusion library")


def _llm_server(workload: Workload) -> Fact:
    if workload.has(Trait.DIFFUSION):
        return Fact(False, Trait.DIFFUSION.value)
    if any(step and step.phase for step in workload.view.trace.serving_steps()):
        return Fact(True, "its steps are prefill and decode steps")
    if workload.view.gpu.backward.any():  # a trainer may borrow a server's ops, or sample from one in its own process
        return Fact(False, "a backward pass runs")
    if name := workload.span_named(workloads.SGLANG_SPAN) or workload.span_named(workloads.VLLM_SPAN):
        return _seen(name)
    if family_times(workload.view)[Family.INFERENCE_ATTENTION]:
        return Fact(True, "attention reads a paged KV cache")
    return Fact(False, "the trace has no server's spans and no paged attention")


def _server(server: str, workload: Workload) -> Fact:
    """Tell which server it is. SGLang is asked first, since it calls some of vLLM's ops and kernels."""
    if not workload.has(Trait.LLM_SERVER):
        return workload.fact(Trait.LLM_SERVER)
    marks = {
        "SGLang": workload.span_named(workloads.SGLANG_SPAN) or workload.kernel_of("SGLang"),
        "vLLM": workload.span_named(workloads.VLLM_SPAN),
    }
    for owner, name in marks.items():
        if name:
            return Fact(owner == server, _seen(name).evidence)
    return Fact(None, "no span names the server")


def _generation(workload: Workload) -> Fact:
    if workload.has(Trait.LLM_SERVER):
        return Fact(True, Trait.LLM_SERVER.value)
    if name := workload.span_named(spans.GENERATE_FRAME):
        return _seen(name)
    if workload.has(Trait.TRAINING):
        return Fact(False, Trait.TRAINING.value)
    if _growing_attention(workload.view):
        return Fact(True, "attention has one more key in each pass")
    return Fact(None, "no attention is seen to grow by a token at a time")


def _kv_cache(workload: Workload) -> Fact:
    if workload.has(Trait.LLM_SERVER):
        return Fact(True, Trait.LLM_SERVER.value)
    if not workload.has(Trait.TRAINING) and (lengths := _growing_attention(workload.view)):
        queries, keys = lengths
        return Fact(queries < keys, f"attention grows by a token at a time, to queries × keys of {queries} × {keys}")
    if name := workload.span_named(spans.KV_CACHE_FRAME):
        return _seen(name)
    return Fact(None, "no attention is seen to grow by a token at a time")


def attention_lengths(view: View, most: int) -> Iterator[tuple[OpGroup, int, int]]:
    """Yield the first shapes of attention, fused or not, in the order of their use, with their queries and keys."""
    groups = op_groups_of(view)
    attends = groups.category.where(lambda label: Category(label).family in (Family.SDPA, Family.SOFTMAX))
    chosen = np.flatnonzero(attends)
    in_order = chosen[np.argsort(groups.signatures.events.firsts()[chosen])][:most]
    for group in groups.groups.at(in_order.tolist()):
        if sizes := group.cost and group.cost.parameters_as(AttentionParameters):
            yield group, sizes.Sq, sizes.Sk
        elif group.call and len((operands := operands_of(group.call.args)).at(0).dims) >= 3:
            first, second = operands.at(0).dims, operands.at(1).dims
            if Category(group.category).family == Family.SOFTMAX:
                yield group, first[-2], first[-1]
            elif ops.SDPA.search(group.name) and len(second) == len(first):
                yield group, first[-2], second[-2]


def _growing_attention(view: View) -> tuple[int, int] | None:
    """Return the queries and keys of the last attention read, if most passes have one key more than the one before."""
    queries_by_keys = {keys: queries for _, queries, keys in attention_lengths(view, _MAX_ATTENTION_SHAPES)}
    grows = np.diff(list(queries_by_keys)) == 1
    if grows.sum() < max(_MIN_GROWING_PASSES - 1, _MAJORITY * len(grows)):
        return None
    keys = list(queries_by_keys)[np.flatnonzero(grows)[-1] + 1]
    return queries_by_keys[keys], keys


# On how many GPUs, and on which


def _parallelism(kinds: tuple[Parallelism, ...], workload: Workload) -> Fact:
    """Look for these kinds of parallelism in the spans of this rank, and in the names of its process groups."""
    view = workload.view
    for kind in kinds:
        name = workload.span_named(FRAMEWORK_MARKS.get(kind) or CALLERS[kind])
        # A model keeps its tensor-parallel layers on one GPU too.
        if name and (kind in FRAMEWORK_MARKS or view.gpu.communication.any()):
            return _seen(name)
    if not view.gpu.communication.any():
        return Fact(False, "no collective runs")
    for group in view.trace.metadata.process_groups:
        if group.description and group.size != 1 and described_parallelism(group.description) in kinds:
            return Fact(True, f"a process group is described as {shorten(group.description, 60)}")
    if workload.has(Trait.LLM_SERVER) and "tensor" in kinds:
        return Fact(True, "a server runs collectives")
    if "pipeline" in kinds and (others := _collective_kinds(view)) and UNKNOWN not in others:
        if others & {SEND, RECV}:
            return Fact(True, "ranks send to each other and receive")
        if SEND_RECV not in others:  # an all-to-all runs that kernel too
            return Fact(False, "no rank sends to another")
    if "ddp" in kinds or "fsdp1" in kinds:  # PyTorch's wrappers always annotate their work
        return _unseen(workload, HostKind.OP, "annotation of that wrapper")
    return Fact(None, "collectives run, and nothing names their purpose")


def _collective_kinds(view: View) -> set[str]:
    """Tell the kinds of collective that run. A send and a receive share a kernel, so only its arguments tell."""
    rows = view.rows[view.gpu.communication]
    trace, kinds = view.trace, set()
    for members in Groups.by(trace.gpu.name[rows]).members():
        row = int(rows[members[0]])
        recorded = trace.gpu_args(row).get("Collective name")
        kinds.add(collective_kind(str(recorded)) if recorded else kernels.collective_of_kernel(trace.gpu_name(row)))
    return kinds


def _amd(workload: Workload) -> Fact:
    vendor = vendor_of(workload.view, workload.arch)
    return (
        Fact(vendor == "amd", f"its name or its API is {vendor.upper()}'s") if vendor else Fact(None, "it is not named")
    )


def _bf16_gpu(workload: Workload) -> Fact:
    if arch := workload.arch:
        return Fact(arch.ceiling("matrix_bf16") is not None, f"the GPU is {arch.name}")
    if types := fast_types_of(workload.view.device, vendor_of(workload.view, None)):
        return Fact("BF16" in types, f"its generation multiplies in {' and '.join(types)}")
    return Fact(None, "the GPU's model is not known")


def _hopper_or_blackwell(workload: Workload) -> Fact:
    if workload.has(Trait.AMD):
        return Fact(False, Trait.AMD.value)
    described = workload.arch or workload.view.device
    if capability := described and described.compute_capability:
        return Fact(capability.startswith(("9.", "10.")), f"its compute capability is {capability}")
    return Fact(None, "the GPU's model is not known")


# What is already on


def _half_precision(workload: Workload) -> Fact:
    if not workload.dtypes:
        return Fact(None, "neither shapes nor kernel names give the dtypes")
    main = workload.dtypes[0]
    return Fact(main not in ("fp64", "fp32", "tf32"), f"most of the matrix work is in {main.upper()}")


def _autocast(workload: Workload) -> Fact:
    trace = workload.view.trace
    casts = trace.rows_named(workloads.CAST_OP.search)
    callers = lookup(trace.host.parent, trace.host.parent[casts])
    if named(trace.names, trace.host.name[callers[callers >= 0]], workloads.AUTOCAST_OP.search).any():
        return Fact(True, "matmuls or convolutions cast their own operands")
    if workload.lacks(Trait.HALF_PRECISION):
        return workload.fact(Trait.HALF_PRECISION)
    if workload.has(Trait.COMPILED) or workload.has(Trait.GRAPHS):
        return Fact(None, "compiled code and graphs do not show who casts")
    return _unseen(workload, HostKind.OP, "matmul or convolution that casts its own operands")


def _uses_compile(workload: Workload) -> Fact:
    return Fact(bool(compilation_of(workload.view).compiled.any()), workload.fact(Trait.COMPILED).evidence)


def _compiled(workload: Workload) -> Fact:
    view = workload.view
    found = compilation_of(view)
    if not found.compiled.any():
        return Fact(False, "no kernel is Inductor's, or launched by its code")
    # A graph that holds Inductor's kernels holds the library calls between them too.
    compiled = found.compiled | found.unknown if view.gpu.in_graph[found.compiled].any() else found.compiled
    share = float(view.durations[compiled].sum() / max(view.durations[view.computation].sum(), 1))
    return Fact(share > _MAJORITY, f"compiled code launches {share:.0%} of the compute time")


def _graphs(workload: Workload) -> Fact:
    gpu = workload.view.gpu
    if not gpu.in_graph.any() and not (gpu.launch >= 0).any():
        return Fact(None, "no launch calls were recorded")
    share = float(gpu.in_graph.mean())
    return Fact(share > _MAJORITY, f"graphs launch {share:.0%} of the GPU events")


def _fused_attention(workload: Workload) -> Fact:
    times = family_times(workload.view)
    if times[Family.SDPA] + times[Family.INFERENCE_ATTENTION]:
        return Fact(True, "a fused attention kernel runs")
    return Fact(False, "no fused attention kernel runs")


def _fused_optimizer(workload: Workload) -> Fact:
    """Look for a fused kernel in the optimizer's step. An embedding table's own update does not count."""
    if name := workload.span_named(ops.FUSED_OPTIMIZER):
        return _seen(name)
    view, trace = workload.view, workload.view.trace
    steps = intervals_of(trace, trace.rows_named(spans.is_optimizer_step))
    launched = lookup(trace.host.start, view.gpu.launch)
    in_step = steps.overlap(launched, launched + 1) > 0
    if in_step.any():
        is_fused = bool(named(trace.names, view.gpu.name[in_step], _is_optimizer_kernel).any())
        return Fact(is_fused, f"the optimizer's step launches {'a' if is_fused else 'no'} fused kernel")
    multi_tensor = view.gpu.name[named(trace.names, view.gpu.name, kernels.MULTI_TENSOR_APPLY.search)]
    if named(trace.names, multi_tensor, _is_optimizer_kernel).any():
        return Fact(True, "a fused optimizer's kernel runs")
    return Fact(None, "no optimizer step was recorded")


def _is_optimizer_kernel(name: str) -> bool:
    return kernels.category_of_kernel(name) == Category.OPTIMIZER or bool(kernels.INDUCTOR_FOREACH.search(name))


def _pinned_memory(workload: Workload) -> Fact:
    view, times = workload.view, Counter[bool]()
    uploads = np.flatnonzero(view.copies & (view.gpu.direction == CopyDirection.HOST_TO_DEVICE))
    for is_pinned, marks in ((True, kernels.is_pinned), (False, kernels.is_pageable)):
        times[is_pinned] = int(view.durations[uploads][named(view.trace.names, view.gpu.name[uploads], marks)].sum())
    if not times.total():
        return Fact(None, "the uploads do not name their kind of memory" if len(uploads) else "nothing is uploaded")
    share = times[True] / times.total()
    return Fact(share > _MAJORITY, f"{share:.0%} of the upload time is from pinned memory")


def _dataloader(workload: Workload) -> Fact:
    name = workload.span_named(spans.SINGLE_PROCESS_LOADER) or workload.span_named(spans.MULTI_PROCESS_LOADER)
    return _seen(name) if name else _unseen(workload, HostKind.OP, "range of a DataLoader")


def _dataloader_workers(workload: Workload) -> Fact:
    if workload.span_named(spans.MULTI_PROCESS_LOADER):
        return Fact(True, "its iterator is the multi-process one")
    if workload.span_named(spans.SINGLE_PROCESS_LOADER):
        return Fact(False, "its iterator is the single-process one")
    return Fact(None, "no DataLoader was recorded")


_FACTS: Mapping[Trait, Callable[[Workload], Fact]] = {
    Trait.TRAINING: _training,
    Trait.PYTORCH: partial(_framework, "pytorch"),
    Trait.JAX: partial(_framework, "jax"),
    Trait.TRANSFORMERS: _transformers,
    Trait.DIFFUSION: _diffusion,
    Trait.LLM_SERVER: _llm_server,
    Trait.VLLM: partial(_server, "vLLM"),
    Trait.SGLANG: partial(_server, "SGLang"),
    Trait.GENERATION: _generation,
    Trait.DDP: partial(_parallelism, ("ddp",)),
    Trait.FSDP: partial(_parallelism, ("fsdp1", "fsdp2")),
    Trait.TENSOR_PARALLEL: partial(_parallelism, ("tensor",)),
    Trait.PIPELINE_PARALLEL: partial(_parallelism, ("pipeline",)),
    Trait.AMD: _amd,
    Trait.BF16_GPU: _bf16_gpu,
    Trait.HOPPER_OR_BLACKWELL: _hopper_or_blackwell,
    Trait.HALF_PRECISION: _half_precision,
    Trait.AUTOCAST: _autocast,
    Trait.COMPILED: _compiled,
    Trait.USES_COMPILE: _uses_compile,
    Trait.GRAPHS: _graphs,
    Trait.FUSED_ATTENTION: _fused_attention,
    Trait.FUSED_OPTIMIZER: _fused_optimizer,
    Trait.PINNED_MEMORY: _pinned_memory,
    Trait.DATALOADER: _dataloader,
    Trait.DATALOADER_WORKERS: _dataloader_workers,
    Trait.KV_CACHE: _kv_cache,
}
