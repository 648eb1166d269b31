"""From synthetic HLO modules and kernel events to ops and their costs."""

import json

import pytest

from benchmarks.writers.xplane import H100, Space, kernel_stats
from tests.engine.readers.loaded import notice_codes, read_one, rows
from tracelens_mcp.engine.costs.categories import category_of
from tracelens_mcp.engine.costs.model import OpCall
from tracelens_mcp.engine.costs.registry import cost_of
from tracelens_mcp.engine.trace.tables import HostKind


def record(space, folder, launches, host=()):
    """`launches` lists, for each launch call, its kernels as (name, hlo_op[, program id])."""
    kernels, calls = [], []
    for correlation, launch in enumerate(launches, 1):
        time = 10_000 * correlation
        name = "cuGraphLaunch (CudaGraph:2)" if launch[1:] else launch[0][0]
        calls.append((name, time, time + 900, {"correlation_id": correlation}))
        for index, (name, *tag) in enumerate(launch):
            kernels.append(
                (name, time + 1000 + 100 * index, time + 1050 + 100 * index, kernel_stats(correlation, *tag))
            )
    space.plane("/device:GPU:0", {"Stream #1": kernels}, H100)
    space.plane("/host:CPU", {"python": [*calls, *host]})
    return read_one(space.write(folder))


def calls_of(recording):
    return [OpCall(name, args or {}) for name, args in rows(recording, "host", "name args", HostKind.OP)]


def only_call(space, folder):
    (call,) = calls_of(record(space, folder, [[("kernel", "op")]]))
    return call


def add_gemm(entry, name, m, n, k):
    """The left operand is transposed."""
    config = {"gemm_backend_config": {"dot_dimension_numbers": {"lhs_contracting_dimensions": ["0"]}}}
    operands = entry.parameters(f"bf16[{k},{m}]", f"bf16[{k},{n}]")
    fields = {"target": b"__cublas$gemm", "config": json.dumps(config).encode()}
    entry.add(name, "custom-call", f"bf16[{m},{n}] s8[4096]", *operands, **fields)


def add_fusion(entry, name, **fields):
    body = entry.body()
    body.add(f"negate.{name}", "negate", "f32[8]", *body.parameters("f32[8]"))
    entry.add(name, "fusion", "f32[8]", *entry.parameters("f32[8]"), called_ids=[body.proto.id], **fields)


def test_modules_of_one_name_are_told_apart_by_program_id(tmp_path):
    space = Space()
    add_gemm(space.module(21), "op", 2, 3, 4)
    add_gemm(space.module(34), "op", 20, 30, 40)
    small, large = calls_of(record(space, tmp_path, [[("gemm", "op", 21)], [("gemm", "op", 34)]]))
    assert (cost_of(small).flops, cost_of(small).bytes, cost_of(large).flops) == (48, 2 * (8 + 12 + 6), 48_000)
    assert (small.name, category_of(small, "anything")) == ("xla::__cublas$gemm", "gemm")


def test_an_op_that_is_alone_in_its_program_begins_again_with_its_first_kernel(tmp_path):
    space = Space()
    add_gemm(space.module(1), "op", 2, 3, 4)
    recording = record(space, tmp_path, [[("gemm", "op")], [("reduce", "op")]] * 2)
    assert rows(recording, "host", "start end", HostKind.OP) == [(0, 10_900), (20_000, 30_900)]
    assert rows(recording, "host", "name", HostKind.API) == ["LaunchKernel"] * 4


def test_a_kernel_repeated_within_one_execution_is_not_counted_as_several(tmp_path):
    space = Space()
    entry = space.module(1)
    add_gemm(entry, "op", 2, 3, 4)
    add_fusion(entry, "fusion.1")
    recording = record(space, tmp_path, [[("gemm", "op")], [("gemm", "op")], [("fusion_1", "fusion.1")]] * 2)
    assert rows(recording, "gpu", "external_id") == [1, 1, 2, 3, 3, 4]


@pytest.mark.parametrize(("extra", "flops"), [([], [48, 240]), (["mystery"], [])])
def test_library_kernels_in_a_graph_follow_the_schedule_unless_the_counts_disagree(extra, flops, tmp_path):
    space = Space()
    entry = space.module(1)
    add_gemm(entry, "outside", 9, 9, 9)
    add_fusion(entry, "fusion.1")
    add_gemm(entry, "first", 2, 3, 4)
    add_gemm(entry, "second", 4, 5, 6)
    add_fusion(entry, "fusion.2")
    graph = [
        (name, "command_buffer_1") for name in ("fusion_1", "nvjet_a", "splitKreduce", *extra, "nvjet_b", "fusion_2")
    ]
    recording = record(space, tmp_path, [[("nvjet_c", "outside")], graph])

    costs = [cost for call in calls_of(recording)[1:] if (cost := cost_of(call)) and cost.flops]
    assert [cost.flops for cost in costs] == flops
    assert all("schedule" in cost.assumptions[0] for cost in costs)
    assert notice_codes(recording) == (["hlo_unmatched"] if extra else [])


@pytest.mark.parametrize(
    ("target", "shapes", "category"),
    [
        ("convForward", ("bf16[2,8,8,4]", "bf16[16,3,3,4]", "bf16[2,6,6,16]"), "conv_fwd"),
        ("convBackwardInput", ("bf16[2,6,6,16]", "bf16[16,3,3,4]", "bf16[2,8,8,4]"), "conv_bwd"),
        ("convBackwardFilter", ("bf16[2,8,8,4]", "bf16[2,6,6,16]", "bf16[16,3,3,4]"), "conv_bwd"),
    ],
)
def test_each_pass_of_a_convolution_counts_the_same(target, shapes, category, tmp_path):
    space = Space()
    entry = space.module(1)
    entry.add(
        "op", "custom-call", f"{shapes[2]} s8[99]", *entry.parameters(*shapes[:2]), target=b"__cudnn$" + target.encode()
    )
    call = only_call(space, tmp_path)
    assert (cost_of(call).flops, cost_of(call).bytes) == (2 * (2 * 6 * 6 * 16) * (3 * 3 * 4), 2 * (512 + 576 + 1152))
    assert category_of(call, "gemm") == category


@pytest.mark.parametrize(("precision", "math"), [(0, "matrix_tf32"), (2, "matrix_fp32")])
def test_a_dot_inside_a_fusion_is_found(precision, math, tmp_path):
    space = Space()
    entry = space.module(1)
    body, shapes = entry.body(), ("f32[5,2,7]", "f32[2,7,3]")
    dims = {"lhs_contracting": [2], "lhs_batch": [1]}
    body.add("dot", "dot", "f32[2,5,3]", *body.parameters(*shapes), dot_dims=dims, precision={"operands": [precision]})
    entry.add(
        "op", "fusion", "f32[2,5,3]", *entry.parameters(*shapes), called_ids=[body.proto.id], fusion_kind=b"kCustom"
    )
    cost = cost_of(only_call(space, tmp_path))
    assert ([cost.parameters[size] for size in "BMNK"], cost.flops, cost.math) == ([2, 5, 3, 7], 420, math)


def test_a_fusion_moves_only_the_slice_that_it_reads_and_the_slice_that_it_updates(tmp_path):
    space = Space()
    entry = space.module(1)
    body, shapes = entry.body(), ("f32[24,100]", "f32[24,100]", "s32[]")
    source, target, index = body.parameters(*shapes)
    layer = body.add("slice", "dynamic-slice", "f32[1,100]", body.add("view", "bitcast", "f32[24,100]", source), index)
    body.add("update", "dynamic-update-slice", "f32[24,100]", target, layer, index)
    entry.add("op", "fusion", "f32[24,100]", *entry.parameters(*shapes), called_ids=[body.proto.id])
    cost = cost_of(only_call(space, tmp_path))
    assert (cost.flops, cost.bytes) == (None, 400 + 4 + 400)


TE_CONFIG = (
    b"{attn_heads = 4 : i64, input_batch = 2 : i64, kv_max_seqlen = 64 : i64, mask_type = 2 : i64, num_gqa_groups = 2 "
    b": i64, q_max_seqlen = 64 : i64, qk_head_dim = 8 : i64, v_head_dim = 8 : i64, window_size_left = -1 : i64}"
)
CUDNN_CONFIG = json.dumps(
    {
        "cudnn_fmha_backend_config": {
            "intermediate_tensor_shape": {"dimensions": ["2", "4", "64", "64"]},
            "mask_type": "CAUSAL",
        }
    }
).encode()


@pytest.mark.parametrize(
    ("target", "config", "products"),
    [
        (b"te_fused_attn_forward_ffi", TE_CONFIG, 2),
        (b"te_fused_attn_backward_ffi", TE_CONFIG, 5),
        (b"__cudnn$fmhaSoftmax", CUDNN_CONFIG, 2),
        (b"__cudnn$fmhaSoftmaxBackward", CUDNN_CONFIG, 5),
    ],
    ids=range(4),
)
def test_causal_attention_counts_half_the_scores(target, config, products, tmp_path):
    space = Space()
    entry = space.module(1)
    qkv = entry.parameters("bf16[2,64,4,8]", "bf16[2,64,2,8]", "bf16[2,64,2,8]")
    entry.add("op", "custom-call", "bf16[2,64,4,8] s8[1]", *qkv, target=target, config=config)
    cost = cost_of(only_call(space, tmp_path))
    assert (cost.flops, cost.parameters["Hkv"]) == (products * 2 * (2 * 4) * (64 * 64 // 2) * 8, 2)


def test_an_unknown_custom_call_is_not_given_a_cost(tmp_path):
    space = Space()
    entry = space.module(1)
    entry.add("op", "custom-call", "f32[8]", *entry.parameters("f32[8]"), target=b"my_kernel")
    call = only_call(space, tmp_path)
    assert (cost_of(call), call.args["Input Dims"]) == (None, [[8]])


def test_scopes_sources_steps_and_keywords(tmp_path):
    space = Space()
    entry = space.module(1)
    add_fusion(entry, "op", origin={"scope": b"jit(step)/block_1/neg", "frame": 2})
    entry.module.stacks.MergeFrom(
        type(entry.module.stacks)(
            files=[b"model.py", b"site-packages/flax/linear.py"],
            functions=[b"block", b"__call__"],
            locations=[{"file": 1, "function": 1, "line": 12}, {"file": 2, "function": 2, "line": 80}],
            frames=[{"location": 1}, {"location": 2, "parent": 1}],
        )
    )
    host = [
        ("train", 5000, 20_000, {"step_num": 7}),
        ("$train.py:3 main", 5001, 19_000, {}),
        ("PjitFunction(step)", 6000, 18_000, {}),
        ("Handle inputs", 6100, 6200, {}),
    ]
    recording = record(space, tmp_path, [[("kernel", "op")]], host)

    assert rows(recording, "host", "name", HostKind.ANNOTATION) == ["ProfilerStep#7"]
    assert rows(recording, "host", "name", HostKind.FRAME) == ["train.py(3): main", "model.py(12): block"]
    assert rows(recording, "host", "name", HostKind.MODULE) == ["jit(step)/block_1"]
    (launch,) = rows(recording, "gpu", "args")
    assert (launch["hlo_op"], launch["hlo_module"], launch["scope"]) == ("op", "jit_step", "jit(step)/block_1/neg")


def test_without_hlo_kernels_still_have_their_ops(tmp_path):
    recording = record(Space(), tmp_path, [[("kernel", "fusion.3")]])
    assert ([call.name for call in calls_of(recording)], notice_codes(recording)) == (["xla::fusion"], ["hlo_missing"])
