"""Which library a kernel comes from, by its name. One rule set for every trace format."""

import re
from functools import lru_cache

from tracelens_mcp.engine.trace.kernel_categories import NAME_PREFIX

# The first match wins, on the lower-cased name.
_LIBRARY_RULES = (
    ("hipBLASLt/Tensile", r"^(custom_)?cijk_|^postgsu"),
    ("rocBLAS", r"rocblas"),
    ("RCCL", r"rccl"),
    ("NCCL", r"nccl"),
    ("AITER", r"aiter|paged_attention_ll4mi\w*<.*ck_tile::composedattention"),
    ("CK", r"^(void )?(\w+<)?ck(_tile)?::|^_zn(2ck|7ck_tile)|^ck_"),
    ("MIOpen", r"miopen|^igemm_|^naive_conv|^batched_transpose|^subtensorop|^(im2d2col|col2im)"),
    ("AOTriton", r"^attn_fwd|^bwd_(kernel_(dk_dv|dq|fuse)|preprocess)"),
    ("cuDNN", r"cudnn|xmma_(fprop|dgrad|wgrad)|implicit_convolve"),
    ("FlashInfer", r"flashinfer"),
    ("TensorRT-LLM", r"tensorrt_llm|moe::dev::|^fmhasm\d|^bmm_\w*e[245]m[123]"),
    ("FlashAttention", r"flash::|flash_(fwd|bwd)"),
    ("cuBLAS", r"cublas|nvjet|xmma_gemm|^(ampere|volta|turing|hopper)_\w*gemm|gemv2[nt]|gemvx|gemmk1|splitkreduce"),
    ("ATen", r"at::native|at::cuda|^_zn2at|softmax_warp_"),
    ("Transformer Engine", r"transformer_engine"),
    # Kernels derived from vLLM's keep its types among their template arguments.
    ("vLLM", r"^(void )?(cutlass::\w+<)?vllm::|^_zn4vllm|wvsplitk"),
    ("SGLang", r"sgl_|sglang"),
    ("FBGEMM", r"fbgemm|split_embedding"),
    ("DeepGEMM", r"deep_gemm"),
    ("CUTLASS", r"^(void )?(cutlass|fmha_cutlass)|^_zn7cutlass"),
    ("Triton", r"triton|^_matmul_ogs|^_finalize_matmul|^kernel_unified_attention|^reduce_segments|^fused_moe_kernel"),
    ("rocPRIM", r"rocprim"),
    ("CUB", r"cub::"),
    ("XLA", r"^(loop|input|wrapped|gemm)_\w*fusion|^wrapped_|^fusion(_\d+)?$|xla::"),
)
_LIBRARIES = [(library, re.compile(rule)) for library, rule in _LIBRARY_RULES]


@lru_cache(maxsize=65536)
def library_of_kernel(kernel_name: str) -> str | None:
    name = kernel_name[:NAME_PREFIX].lower()
    return next((library for library, rule in _LIBRARIES if rule.search(name)), None)
