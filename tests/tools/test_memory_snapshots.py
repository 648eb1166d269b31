import gzip
import mmap
import os
import pickle
import sys

import pytest

import tracelens_mcp
from tests.synthetic.builder import TraceBuilder
from tests.synthetic.snapshots import MB, SnapshotBuilder, backward_and_update, forward, train, with_model
from tracelens_mcp.engine.loading import snapshots
from tracelens_mcp.engine.runtime.errors import TraceLensError

# Four layers keep 20 MB each, beside 12 MB of weights and 24 MB of moments. The backward pass starts with 1 + 3 MB.
PEAK = (80 + 12 + 24 + 4) * MB


@pytest.fixture
def memory(ask, tmp_path):
    def call(snapshot, **arguments):
        path = tmp_path / "s.pickle"
        path.write_bytes(pickle.dumps(snapshot.content() if isinstance(snapshot, SnapshotBuilder) else snapshot))
        return ask("memory", trace=path, **arguments).result

    return call


def trained(steps=1, batch=1):
    b = with_model(SnapshotBuilder())
    for _ in range(steps):
        train(b, batch)
    return b


def megabytes(result):
    return {row.kind: row.size_bytes / MB for row in result.by_kind if row.size_bytes}


def freed(result):
    return {each.fix: each.freed_bytes / MB for each in result.findings}


def test_sizes_give_away_what_is_older_than_the_history(memory):
    b = trained()
    b.held[2**41] = 7 * MB, []
    result = memory(b)
    assert (result.peak_allocated_bytes, result.peak_reserved_bytes) == (PEAK + 7 * MB, 200 * MB)
    kinds = {"parameters": 12, "gradients": 3, "optimizer_state": 24, "activations": 80, "temporary": 1, "unknown": 7}
    assert megabytes(result) == kinds
    assert sum(row.size_bytes for row in result.rows) == result.peak_allocated_bytes


def test_rows_by_module_and_source(memory):
    first = memory(trained(), by="source").rows[0]
    assert (first.name, first.count, first.size_bytes) == ("model.py(40): softmax", 4, 40 * MB)
    modules = {row.name: row.size_bytes for row in memory(trained(), by="module").rows}
    assert modules["module called at model.py(10)"] == modules["module called at model.py(30)"] == 40 * MB


def test_findings_take_their_blocks_out_of_the_whole_curve(memory):
    found = freed(memory(trained()))
    # Checkpointed, one layer's 20 MB and four inputs of 2 MB stay; but two layers on, two more gradients are there too.
    assert found["checkpoint_activations"] == 80 - 28 - 2 * 3
    assert found["fused_attention"] == 40
    assert not found.keys() & {"set_to_none", "no_grad", "shard_optimizer", "release_tensors", "fused_loss"}


def test_gradients_that_are_freed_only_after_the_next_forward_pass(memory):
    b, gradients = with_model(SnapshotBuilder()), []
    for _ in range(2):
        saved = forward(b)
        b.free(*gradients)
        gradients = backward_and_update(b, saved)
    result = memory(b)
    assert freed(result)["set_to_none"] * MB == result.peak_allocated_bytes - PEAK == 8 * MB


def test_a_large_loss(memory):
    b = with_model(SnapshotBuilder())
    saved = forward(b)
    saved[-1] += [b.allocate(50 * MB, 60), b.allocate(50 * MB, 61, "cross_entropy")]
    b.free(*backward_and_update(b, saved))
    assert freed(memory(b))["fused_loss"] == 100


def test_ddp_is_offered_a_sharded_optimizer(memory):
    b = with_model(SnapshotBuilder())
    with b.inside(("torch/nn/parallel/distributed.py", 1, "forward")):
        train(b)
    assert freed(memory(b))["shard_optimizer"] == 12


def test_a_forward_pass_that_keeps_its_graph(memory):
    b = with_model(SnapshotBuilder(), moments=0)
    b.free(*(block for kept in forward(b) for block in kept))
    result = memory(b)
    assert result.findings[0].fix == "no_grad"
    assert result.growth_per_step_bytes is None  # its layers are not steps
    assert megabytes(result)["unknown"] == 12


@pytest.mark.parametrize(
    ("request_mb", "expandable", "cause", "advised"),
    [(50, False, "fragmentation", True), (50, True, "fragmentation", False), (100, False, "size", False)],
)
def test_why_it_ran_out(memory, request_mb, expandable, cause, advised):
    b = with_model(SnapshotBuilder())
    b.segment = {"is_expandable": expandable}
    forward(b)
    b.event("oom", request_mb * MB, device_free=5 * MB)
    result = memory(b)
    failure = result.out_of_memory
    assert (failure.cause, failure.requested_bytes, failure.device_free_bytes) == (cause, request_mb * MB, 5 * MB)
    assert (failure.allocated_bytes, failure.reserved_bytes) == (116 * MB, 200 * MB)
    assert ("expandable_segments" in freed(result)) == advised
    assert "no_grad" not in freed(result)
    assert result.largest_batch.batch_scale is None


@pytest.mark.parametrize("trains", [True, False])
def test_a_leak_is_placed_and_blamed(memory, trains):
    b = with_model(SnapshotBuilder())
    for _ in range(5):
        if trains:
            train(b)
        else:
            b.free(*(block for kept in forward(b) for block in kept))
        b.allocate(6 * MB, 99, "log_outputs")
    b.event("oom", 10 * MB, device_free=0)
    result = memory(b)
    assert (result.out_of_memory.cause, result.growth_per_step_bytes) == ("leak", 6 * MB)
    assert [(row.source, row.delta_bytes) for row in result.growing] == [("model.py(99): log_outputs", 6 * MB)]
    assert result.findings[0].fix == "release_tensors"


def test_steady_training_does_not_grow(memory):
    result = memory(trained(steps=5))
    assert (result.growth_per_step_bytes, result.growing, result.out_of_memory) == (0, [], None)


def test_reserved_memory_follows_segments_and_mappings(memory):
    b = trained()
    for action, size in (("segment_map", 60), ("segment_alloc", 40), ("segment_unmap", 60), ("segment_free", 10)):
        b.event(action, size * MB, addr=0)
    assert memory(b).peak_reserved_bytes == 270 * MB


def test_two_snapshots(memory, tmp_path):
    result = memory(trained(batch=2), reference=trained().write(tmp_path / "before.pickle"))
    assert result.peak_delta_bytes == 80 * MB
    assert {row.kind: row.delta_bytes for row in result.by_kind if row.delta_bytes} == {"activations": 80 * MB}
    assert (result.changes[0].source, result.changes[0].delta_bytes) == ("model.py(40): softmax", 40 * MB)


def test_the_largest_batch_scales_activations_and_temporaries(memory):
    assert memory(trained()).largest_batch.batch_scale is None
    batch = memory(trained(), gpu="H100-SXM").largest_batch
    assert batch.batch_scale == pytest.approx((batch.capacity_bytes - 39 * MB) / (81 * MB), rel=1e-4)


def test_the_largest_batch_is_unknown_where_the_history_hides_the_activations(memory):
    def reason(content):
        batch = memory(content, gpu="H100-SXM").largest_batch
        assert batch.batch_scale is None
        return batch.basis

    late = with_model(SnapshotBuilder())
    saved = forward(late)
    late.forget()
    backward_and_update(late, saved)
    assert "whole step" in reason(late)

    only_state = with_model(SnapshotBuilder())  # context="state": only the blocks that are left have stacks
    train(only_state)
    with only_state.module(1):
        only_state.allocate(MB)
    only_state.events = [event | {"frames": []} for event in only_state.events]
    assert "no known purpose" in reason(only_state)

    graphed = trained()
    graphed.segment = {"segment_pool_id": (0, 1)}
    assert "private pools" in reason(graphed)


def test_a_servers_snapshot_gives_no_largest_batch_and_no_advice_on_autograd(memory):
    b = with_model(SnapshotBuilder())
    with b.inside(("site-packages/vllm/v1/worker/gpu_model_runner.py", 1002, "execute_model")):
        forward(b)
    result = memory(b, gpu="H100-SXM")
    assert (result.largest_batch.batch_scale, "KV cache" in result.largest_batch.basis) == (None, True)
    assert "no_grad" not in [each.fix for each in result.findings]


def test_what_fsdp_gathers_does_not_grow_with_the_batch(memory):
    b = with_model(SnapshotBuilder())
    with (
        b.module(1),
        b.inside(("site-packages/torch/distributed/fsdp/_fully_shard/_fsdp_param.py", 9, "alloc_storage")),
    ):
        gathered = b.allocate(50 * MB)
    saved = forward(b)
    saved[0].append(gathered)
    backward_and_update(b, saved)
    batch = memory(b, gpu="H100-SXM").largest_batch
    assert batch.batch_scale == pytest.approx((batch.capacity_bytes - 89 * MB) / (81 * MB), rel=1e-4)


def test_a_private_pool_is_not_fragmentation(memory):
    b = with_model(SnapshotBuilder())
    b.segment = {"segment_pool_id": (0, 1)}
    forward(b)
    b.event("oom", 50 * MB, device_free=0)
    result = memory(b)
    assert result.out_of_memory.cause == "size"
    assert "keep 84.00 MB" in result.out_of_memory.explanation
    assert "expandable_segments" not in freed(result)


def test_running_out_in_the_first_forward_pass_is_offered_checkpointing(memory):
    b = with_model(SnapshotBuilder())
    forward(b)
    b.event("oom", 100 * MB, device_free=0)
    result = memory(b)
    assert freed(result)["checkpoint_activations"] == 80 - 28
    assert "no_grad()" in result.findings[0].effect


def test_an_evaluation_that_keeps_its_graphs(memory):
    b = trained(steps=5)
    with b.inside(("train.py", 70, "evaluate")):
        for _ in range(3):
            forward(b)
    b.event("oom", 10 * MB, device_free=0)
    result = memory(b)
    assert (result.out_of_memory.cause, result.growth_per_step_bytes) == ("leak", pytest.approx(80 * MB, rel=1e-3))
    assert "no_grad" in freed(result)
    assert "checkpoint_activations" not in freed(result)


def test_the_optimizers_first_step_is_no_growth(memory):
    b = with_model(SnapshotBuilder(), moments=0)
    train(b)
    with b.inside(("torch/optim/adam.py", 1, "step")):
        b.allocate(24 * MB)
    train(b)
    train(b)
    assert memory(b).growth_per_step_bytes is None
    train(b)
    assert memory(b).growth_per_step_bytes == 0


def test_a_backward_pass_that_ran_out_is_no_step(memory):
    b = trained(steps=3)
    forward(b)
    with b.inside():
        b.allocate(MB)
        b.allocate(MB)
        b.event("oom", 100 * MB, device_free=0)
    result = memory(b)
    assert (result.out_of_memory.cause, result.growth_per_step_bytes) == ("size", 0)


def test_without_a_history_the_segments_are_read(memory):
    b = SnapshotBuilder()
    b.segment = {"segment_pool_id": (0, 1)}
    with b.inside(("torch/nn/modules/module.py", 1, "convert")):
        b.allocate(9 * MB)
    for content in (b.content() | {"device_traces": [[]]}, b.content()["segments"]):
        result = memory(content, plot=True)
        assert (megabytes(result), result.peak_us) == ({"parameters": 9}, None)
        assert [notice.code for notice in result.warnings] == ["no_history", "private_pools"]


def test_the_fullest_gpu_is_the_default(memory):
    small, large = trained().content(), trained(batch=2).content()
    large["segments"][0]["device"] = 1
    both = {key: small[key] + large[key] for key in small}
    assert (memory(both).scope.device, memory(both, device=0).peak_allocated_bytes) == (1, PEAK)
    with pytest.raises(TraceLensError, match="It has: 0, 1"):
        memory(both, device=2)


def test_nothing_in_a_pickle_runs(memory, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(TraceLensError, match=r"unsupported_format.*mkdir"):
        memory({"segments": [MakesAFolder()]})
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("segments", [None, [3], [{"blocks": []}], [{"address": 0, "total_size": -1, "blocks": []}]])
def test_wrong_content_is_refused(memory, segments):
    with pytest.raises(TraceLensError, match="corrupt_trace"):
        memory({"segments": segments})


def test_packed_cut_and_oversized_files(ask, tmp_path, monkeypatch):
    content, path = pickle.dumps(trained().content()), tmp_path / "s.pickle.gz"
    path.write_bytes(gzip.compress(content))
    assert ask("memory", trace=path).result.peak_allocated_bytes == PEAK
    path.write_bytes(content[:-50])
    with pytest.raises(TraceLensError, match=r"corrupt_trace.*cut short"):
        ask("memory", trace=path)
    monkeypatch.setenv("TRACELENS_MAX_INPUT_BYTES", "500")
    path.write_bytes(content)
    with pytest.raises(TraceLensError, match="too_large"):
        ask("memory", trace=path)


def test_a_folder_with_a_trace_and_snapshots(ask, tmp_path):
    folder, b = tmp_path / "run", TraceBuilder()
    folder.mkdir()
    b.kernel("k", 10)
    b.write(folder / "rank0.json")
    for rank in (0, 1):
        trained(batch=1 + rank).write(folder / f"rank{rank}.snapshot.pickle")
    assert ask("memory", trace=folder).result.peak_allocated_bytes == PEAK
    assert [row.format for row in ask("list_traces", path=folder).result.rows].count("memory-snapshot") == 2
    assert ask("timeline_breakdown", trace=folder).result.busy_us == 10
    with pytest.raises(TraceLensError, match="is a memory snapshot"):
        ask("timeline_breakdown", trace=folder / "rank0.snapshot.pickle")


def test_a_script_gets_the_report_and_the_page(tmp_path):
    b = with_model(SnapshotBuilder())
    with b.module(1):
        b.allocate(90 * MB, 2, "<script>")
    snapshot = tracelens_mcp.open_snapshot(b.write(tmp_path / "s.pickle"))
    assert snapshot.memory(reference=snapshot).peak_delta_bytes == 0
    report = snapshot.write_analysis(tmp_path / "out")
    assert "peaks at 126.00 MB" in report.read_text()
    assert "<script>" not in report.read_text()
    assert report.with_suffix(".html").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_small_pickle_that_needs_much_memory(ask, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACELENS_MAX_SNAPSHOT_BYTES", str(10**9))
    path = tmp_path / "s.pickle"
    path.write_bytes(b"\x80\x02\x8c\x08segmentsr\xff\xff\xff\x0f.")  # stores a string in slot 2**28 - 1 of the memo
    with pytest.raises(TraceLensError, match=r"too_large.*MAX_SNAPSHOT_BYTES"):
        ask("memory", trace=path)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_the_limit_on_memory_leaves_out_what_a_reused_process_already_holds(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACELENS_MAX_SNAPSHOT_BYTES", str(10**8))
    path = tmp_path / "s.pickle"
    path.write_bytes(pickle.dumps(trained().content()))
    held = mmap.mmap(-1, 10**9, mmap.MAP_PRIVATE)  # counts against the limit, and takes no memory

    with held:
        (snapshot,) = snapshots._read_within_limit(path)

    assert snapshot.history.allocated.max() == PEAK
