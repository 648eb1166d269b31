"""What the code around a collective says it is for. The names are PyTorch's, Megatron's, vLLM's and SGLang's."""

import re

import numpy as np

from tracelens_mcp.engine.analyses.collectives.fsdp import FSDP1, FSDP2
from tracelens_mcp.engine.analyses.collectives.table import enclosing
from tracelens_mcp.engine.results.collective_report import Parallelism
from tracelens_mcp.engine.trace.columns import NONE, Ints
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.trace import Trace

_CALLERS: dict[Parallelism, re.Pattern[str]] = {
    "fsdp1": FSDP1,
    "fsdp2": FSDP2,
    "ddp": re.compile(r"(autograd::engine::evaluate_function: )?torch::autograd::AccumulateGrad"),
    "tensor": re.compile(
        r"(vllm|sglang)::\w*(all_reduce|all_gather|reduce_scatter)|_\w+(Model|Sequence)ParallelRegion"
        r"|(Row|Column)ParallelLinear|LinearWithGradAccumulation"
        r"|(Nested)?Redistribute(Backward)?$|_FromTorchTensorBackward$"  # DTensor
    ),
    "expert": re.compile(r".*(Mo[Ee]|MOE|(?<![a-zA-Z])moe|[Ee]xpert)"),
}
PURPOSES = tuple(_CALLERS)

_MARKERS: dict[Parallelism, re.Pattern[str]] = {
    "ddp": re.compile(r"DistributedDataParallel\.forward"),
    "fsdp1": re.compile(r"FullyShardedDataParallel\."),
    "fsdp2": FSDP2,
    "pipeline": re.compile(r"PP:\d"),
}


def purposes_of(trace: Trace, sites: Ints) -> Ints:
    """For each call site, the innermost caller's index in PURPOSES, else NONE."""
    callers = np.stack([enclosing(trace, sites, pattern) for pattern in _CALLERS.values()])
    return np.where(callers.max(axis=0, initial=NONE) >= 0, callers.argmax(axis=0), NONE)


def frameworks_in(trace: Trace) -> frozenset[Parallelism]:
    """Those that left their annotations, even if they ran no collective."""
    names = _span_names(trace)
    return frozenset(framework for framework, marker in _MARKERS.items() if any(map(marker.match, names)))


def uses_gloo(trace: Trace) -> bool:
    return any(name.startswith("gloo:") for name in _span_names(trace))


@memoised
def _span_names(trace: Trace) -> list[str]:
    ranges = np.unique(trace.host.name[np.isin(trace.host.kind, (HostKind.ANNOTATION, HostKind.OP))])
    return [trace.names[name] for name in ranges.tolist()]
