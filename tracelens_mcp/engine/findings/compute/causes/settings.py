"""The switches that several fixes name, for the vendor and framework that made the trace."""

from tracelens_mcp.engine.findings.compute.work import Work


def is_xla(work: Work) -> bool:
    return work.case.view.trace.metadata.format == "xplane"


def tune_gemms(work: Work) -> str:
    if is_xla(work):
        return "let XLA try other kernels (XLA_FLAGS=--xla_gpu_exhaustive_tiling_search=true)"
    if work.vendor == "amd":
        return "search hipBLASLt's and rocBLAS's kernels for this shape (PYTORCH_TUNABLEOP_ENABLED=1)"
    return 'search other kernels for this shape (torch.compile with mode="max-autotune")'


def tune_convolutions(work: Work) -> str:
    if is_xla(work):
        return "check that XLA's autotuning is on (--xla_gpu_autotune_level=4)"
    if work.vendor == "amd":
        return "let MIOpen tune this shape once (torch.backends.cudnn.benchmark = True with MIOPEN_FIND_ENFORCE=3)"
    return "let cuDNN time its algorithms for this shape (torch.backends.cudnn.benchmark = True)"


def half_precision(work: Work) -> str:
    arch = work.case.arch
    dtype = "float16" if arch and arch.ceiling("matrix_bf16") is None else "bfloat16"
    return f"cast the operands to jnp.{dtype}" if is_xla(work) else f'use torch.autocast("cuda", dtype=torch.{dtype})'


def compile_it(work: Work) -> str:
    return "keep it in one jax.jit with its neighbours" if is_xla(work) else "put its module under torch.compile"


def fuse_it(work: Work) -> str:
    """The compiler fuses only ATen's ops: a custom op, or a kernel with no op, is opaque to it."""
    if work.unit.name.startswith("aten::"):
        return f"{compile_it(work)} to fuse it with its neighbours"
    return "use a kernel that also does the work of those beside it"


def channels_last(work: Work) -> str:
    if is_xla(work):
        return "keep activations in NHWC throughout"
    is_norm = work.unit.category.startswith("norm")
    is_volume = any(len(operand.dims) == 5 for operand in work.operands[:2])
    layout = "channels_last_3d" if is_volume else "channels_last"
    switches = "PYTORCH_MIOPEN_SUGGEST_NHWC=1" + " PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM=1" * is_norm
    rocm = f" (with {switches})" if work.vendor == "amd" else ""
    return f"convert the model and its input with .to(memory_format=torch.{layout}){rocm}"
