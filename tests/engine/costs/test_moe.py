from tests.engine.costs.calls import FP32, INT, call, cost, t
from tracelens_mcp.engine.costs.categories import category_of

# Two tokens choose two of four experts each: 4 · (1 − ½²) = 3 experts are read.
X, UP, DOWN, ROUTING = t(2, 256), t(4, 256, 256), t(4, 256, 128), t(2, 2, dtype=FP32)
MATRIX = 256 * 128


def test_fused_experts_read_the_weights_of_the_experts_in_use():
    found = cost("vllm::rocm_aiter_fused_moe", X, UP, DOWN, ROUTING)
    assert (found.flops, found.bytes) == (2 * 2 * 2 * 3 * MATRIX, 2 * (3 * 3 * MATRIX + 2 * 512))
    assert "evenly" in found.assumptions[0]


def test_the_two_stages_sum_to_the_fused_flops():
    up = cost("aiter::ck_moe_stage1", X, UP, DOWN, 2)
    down = cost("aiter::ck_moe_stage2", t(2, 2, 128), UP, DOWN, 2)
    assert (up.flops, down.flops) == (16 * MATRIX, 8 * MATRIX)


def test_a_layer_without_weights_is_sized_from_its_buffers():
    nested = call("aten::empty", [2, 2], 3), call("aten::empty", [4, 128], 15), call("aten::empty", [4, 256], 15)
    found = cost("vllm::moe_forward", X, t(2, 4), nested=nested, kernels=("_matmul_ogs_bf16xbf16xmxfp4_swiglu",))
    assert (found.flops, found.bytes, found.math) == (24 * MATRIX, 9 * MATRIX * 17 // 32 + 2048, "matrix_bf16")


def test_a_layer_whose_top_k_is_unknown_is_unmodelled():
    assert cost("vllm::moe_forward", X, t(2, 4), kernels=("fused_moe_kernel",)) is None


def test_a_layers_kernels_are_told_apart():
    kernels = ("fused_moe_kernel", "_matmul_ogs_NNT", "moe_align_block_size_kernel", "scaled_fp8_quant_kernel")
    categories = [category_of(call("vllm::moe_forward"), kernel) for kernel in kernels]
    assert categories == ["moe_fused", "moe_unfused", "moe_aux", "moe_aux"]


def test_under_expert_parallelism_a_gpu_has_its_share_of_the_tokens():
    """Of 8 experts, 8 · (1 − ¾²) = 3.5 are in use, and half of them are here."""
    found = cost("vllm::inplace_fused_experts", X, UP, DOWN, ROUTING, t(2, 2, dtype=INT), t(8, dtype=INT))
    assert (found.flops, found.parameters["weight_bytes"]) == (2 * 2 * 3 * MATRIX, 2 * 1.75 * 3 * MATRIX)
