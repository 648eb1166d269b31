"""The switches that several fixes name, for the vendor and framework that made the trace."""

import re

from tracelens_mcp.engine.findings.compute.work import Work

COMPILED_OPTIMIZER = "torch.compile(optimizer.step) on an optimizer built without fused=True"
_LEFT_TO_ATEN = re.compile(r"embedding_bag|::_fused_(ada|sgd)|sort|topk|unique|nonzero|_fft_|linalg_(?!vector)|rnn")


def is_xla(work: Work) -> bool:
    return work.case.view.trace.metadata.format == "xplane"


def tune_gemms(work: Work) -> str:
    if is_xla(work):
        return "let XLA try other kernels (XLA_FLAGS=--xla_gpu_exhaustive_tiling_search=true)"
    if work.runs("^triton_tem"):  # max-autotune chose it
        return "widen Inductor's search (TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_SEARCH_SPACE=EXHAUSTIVE)"
    if work.vendor == "amd":
        return "search hipBLASLt's and rocBLAS's kernels for this shape (PYTORCH_TUNABLEOP_ENABLED=1)"
    return 'search other kernels for this shape (torch.compile with mode="max-autotune")'


def tune_convolutions(work: Work) -> str:
    if is_xla(work):
        return "check that XLA's autotuning is on (--xla_gpu_autotune_level=4)"
    if work.vendor == "amd":
        return "let MIOpen tune this shape once (torch.backends.cudnn.benchmark = True with MIOPEN_FIND_ENFORCE=3)"
    if work.unit.name == "aten::cudnn_convolution" and work.operands.flag(6):  # benchmark is on already
        return "let cuDNN time all its algorithms, not only the first ten (torch.backends.cudnn.benchmark_limit = 0)"
    return "let cuDNN time its algorithms for this shape (torch.backends.cudnn.benchmark = True)"


def half_precision(work: Work) -> str:
    arch = work.case.arch
    dtype = "float16" if arch and arch.ceiling("matrix_bf16") is None else "bfloat16"
    return f"cast the operands to jnp.{dtype}" if is_xla(work) else f'use torch.autocast("cuda", dtype=torch.{dtype})'


def compile_it(work: Work, gain: str = "") -> str:
    """`gain` goes on with the sentence, and says what compiling does for this work."""
    if is_xla(work):
        return f"keep it in one jax.jit with its neighbours{gain}"
    if work.is_compiled:
        return "find why torch.compile left it outside its own kernels (TORCH_LOGS=output_code shows the call)"
    return f"put {'its module' if work.module else 'the code around it'} under torch.compile{gain}"


def can_be_generated(work: Work) -> bool:
    """Inductor writes kernels for most of ATen's ops. A custom op, or a kernel with no op, is opaque to it."""
    return work.unit.name.startswith("aten::") and not _LEFT_TO_ATEN.search(work.unit.name)


def fuse_it(work: Work) -> str:
    if can_be_generated(work):
        return compile_it(work, " to fuse it with its neighbours")
    return "use a kernel that also does the work of those beside it"


def channels_last(work: Work) -> str:
    if is_xla(work):
        return "keep activations in NHWC throughout"
    is_norm = work.unit.category.startswith("norm")
    is_volume = any(len(operand.dims) == 5 for operand in work.operands[:2])
    layout = "channels_last_3d" if is_volume else "channels_last"
    switches = "PYTORCH_MIOPEN_SUGGEST_NHWC=1" + " PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM=1" * is_norm
    rocm = f" (with {switches})" if work.vendor == "amd" else ""
    if _is_one_dimensional(work):
        layer = "BatchNorm2d" if is_norm else "its 2-D form"
        return f"run it as {layer} on (N, C, 1, L) tensors kept in torch.channels_last, which 3-D tensors lack{rocm}"
    return f"convert the model and its input with .to(memory_format=torch.{layout}){rocm}"


def _is_one_dimensional(work: Work) -> bool:
    """PyTorch adds a dimension before it calls the library, so only the op's callers may tell."""
    return len(work.operands.at(0).dims) == 3 or any(re.search(r"(conv|transpose|pool)1d", op) for op in work.callers)
