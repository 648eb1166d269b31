import pytest

from tests.synthetic.builder import TraceBuilder
from tests.synthetic.operands import tensor

GIB = 2**30
BATCH, TOKENS, WIDTH = 12, 1024, 4096
ACTIVATION, WEIGHT = [BATCH, TOKENS, WIDTH], [WIDTH, 2 * WIDTH]


def forward(b):
    """An upload of 100 µs, a GEMM of 1,200 and a ReLU of 100, all with the batch."""
    with b.op("aten::copy_", tensor(ACTIVATION), tensor(ACTIVATION), False):
        b.memcpy("HtoD", 2 * BATCH * TOKENS * WIDTH, 100)
    with b.op("aten::mm", tensor([BATCH * TOKENS, WIDTH]), tensor(WEIGHT)):
        b.kernel("gemm_kernel", 1200)
    with b.op("aten::relu", tensor(ACTIVATION)):
        b.kernel("vectorized_elementwise_kernel", 100)


def cast_weight(b):
    with b.op("aten::copy_", tensor(WEIGHT[::-1]), tensor(WEIGHT[::-1], "fp32"), False):
        b.kernel("vectorized_elementwise_kernel", 200)


def position_table(b):
    with b.op("aten::cos", tensor([1, TOKENS, 64], "fp32")):
        b.kernel("vectorized_elementwise_kernel", 200)


def optimizer(b):
    with b.annotation("Optimizer.step#SGD.step"), b.op("aten::add_", tensor([24, 48]), tensor([24, 48]), 1):
        b.kernel("vectorized_elementwise_kernel", 200)


def gradient_all_reduce(b):
    with b.backward(None, "MmBackward0"):
        b.kernel("vectorized_elementwise_kernel", 0.001)
    b.collective("all_reduce", 25_000_000, 200)


@pytest.fixture
def predict(ask, tmp_path):
    def call(parts, *changes, **settings):
        b = TraceBuilder(rank=0, world_size=2, **settings)
        for number in range(3):
            with b.step(number):
                for part in parts:
                    part(b)
                b.synchronize()
        return ask("what_if", trace=b.write(tmp_path / "trace.json"), changes=list(changes)).result

    return call


@pytest.mark.parametrize("scale", [0.5, 2, 8])
def test_large_work_on_activations_grows_in_proportion(predict, scale):
    result = predict([forward], {"batch_scale": scale})
    assert result.predicted_busy_us == pytest.approx(3 * 1400 * scale, rel=0.05)
    assert result.low_step_us < result.predicted_step_us < result.high_step_us
    assert result.projection.recorded_batch_size == BATCH
    assert result.projection.samples_per_s == pytest.approx(1e6 * BATCH * scale / result.predicted_unprofiled_step_us)


@pytest.mark.parametrize("fixed", [cast_weight, position_table, optimizer, gradient_all_reduce])
def test_work_without_the_batch_keeps_its_time(predict, fixed):
    alone, beside = (predict(parts, {"batch_scale": 4}) for parts in ([forward], [forward, fixed]))
    assert beside.predicted_busy_us - alone.predicted_busy_us == pytest.approx(3 * 200, abs=1)


def test_a_collective_of_activations_grows(predict):
    def tensor_parallel(b):
        b.collective("all_reduce", BATCH * TOKENS * WIDTH, 1000)

    alone = predict([forward, gradient_all_reduce], {"batch_scale": 2})
    beside = predict([forward, gradient_all_reduce, tensor_parallel], {"batch_scale": 2})
    assert beside.predicted_busy_us - alone.predicted_busy_us == pytest.approx(3 * 2000, rel=0.01)


def test_a_stall_in_a_collective_does_not_grow(predict):
    def gathers(b):
        for us in (1000, 1000, 50_000):
            b.collective("all_gather", 1_000_000, us)

    result = predict([gathers], {"batch_scale": 2})
    assert result.predicted_busy_us == pytest.approx(3 * (52_000 + 3 * 1000), rel=0.001)


def test_long_unmarked_host_work_grows_only_at_the_end_of_the_range(predict):
    result = predict([lambda b: b.work(50_000), forward], {"batch_scale": 2})
    assert result.predicted_step_us == pytest.approx(50_000 + 2 * 1400, rel=0.01)
    assert result.high_step_us > 2 * 50_000


def test_a_lookup_in_a_table_grows_though_its_indices_are_a_vector(predict):
    def lookup(b):
        with b.op("aten::index_select", tensor(WEIGHT), 0, tensor([BATCH * TOKENS], "int64")):
            b.kernel("indexSelectLargeIndex", 200)

    alone, beside = (predict(parts, {"batch_scale": 2}) for parts in ([forward], [forward, lookup]))
    assert beside.predicted_busy_us - alone.predicted_busy_us == pytest.approx(3 * 400, rel=0.05)


def test_the_rows_of_a_model_of_matrices_are_its_batch(predict):
    def linear(b):
        with b.op("aten::mm", tensor([96, WIDTH]), tensor(WEIGHT)):
            b.kernel("gemm_kernel", 50)

    assert predict([linear], {"batch_scale": 2}).projection.recorded_batch_size == 96


def test_a_matmul_that_waits_for_its_weights_hardly_grows(predict):
    def decode(b):
        with b.op("aten::mm", tensor([2, 8192]), tensor([8192, 32768])):
            b.kernel("gemm_kernel", 190)

    assert predict([decode], {"batch_scale": 8}).predicted_busy_us == pytest.approx(3 * 190, rel=0.03)


def test_loading_data_grows_and_other_host_work_does_not(predict):
    def load(b):
        with b.annotation("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"):
            b.work(50_000)
        b.work(10_000)

    result = predict([load, forward], {"batch_scale": 2})
    assert result.predicted_step_us - result.step_us == pytest.approx(50_000 + 1400, rel=0.01)
    assert result.projection.limited_by == "host"


@pytest.mark.parametrize("settings", [{"record_shapes": False}, {"gpu": "unknown"}])
def test_it_needs_neither_shapes_nor_a_known_gpu(predict, settings):
    result = predict([forward, optimizer], {"batch_scale": 2}, **settings)
    assert result.predicted_busy_us == pytest.approx(3 * (2 * 1400 + 200), rel=0.01)
    assert result.projection.modelled_pct == 0


@pytest.mark.parametrize(("scale", "fits"), [(2, True), (3.4, None), (4, False)])
def test_only_activations_grow_in_memory(predict, scale, fits):
    def with_memory(b):
        if not b.now:
            b.preallocate(10 * GIB)
        with b.op("aten::relu", tensor(ACTIVATION)):
            block = b.allocate(20 * GIB)
        forward(b)
        b.free(block)

    projection = predict([with_memory], {"batch_scale": scale}).projection
    assert (projection.peak_memory_bytes, projection.fits) == (round((10 + 20 * scale) * GIB), fits)


def test_a_one_off_stall_is_flagged_and_does_not_grow(ask, tmp_path):
    b = TraceBuilder()
    forward(b)
    b.api_call("cuModuleLoad", 100_000)
    forward(b)
    result = ask("what_if", trace=b.write(tmp_path / "trace.json"), changes=[{"batch_scale": 4}]).result
    assert "includes_one_off_time" in [notice.code for notice in result.warnings]
    assert result.high_step_us < 1.2 * (100_000 + 5 * 2 * 1400)


def test_throughput_is_that_of_a_step_without_its_warm_up(ask, tmp_path):
    def with_stall(stall_us):
        b = TraceBuilder()
        forward(b)
        b.synchronize()
        if stall_us:
            b.api_call("cuModuleLoad", stall_us)
        forward(b)
        return ask("what_if", trace=b.write(tmp_path / f"{stall_us}.json"), changes=[{"batch_scale": 4}]).result

    warm, cold = with_stall(0), with_stall(100_000)

    assert warm.warm_step_us is None
    assert cold.predicted_warm_step_us == pytest.approx(warm.predicted_unprofiled_step_us, rel=0.02)
    assert cold.projection.throughput_ratio == pytest.approx(warm.projection.throughput_ratio, rel=0.02)


def test_less_than_one_sample_is_flagged(predict):
    for scale, codes in ((1 / BATCH, []), (1 / 16, ["batch_below_one"])):
        assert [notice.code for notice in predict([forward], {"batch_scale": scale}).warnings] == codes


def test_the_largest_batch_is_given_in_samples(ask, tmp_path):
    b = TraceBuilder()
    b.preallocate(10 * GIB)
    with b.op("aten::relu", tensor(ACTIVATION)):
        b.allocate(BATCH * GIB)
    forward(b)
    batch = ask("memory", trace=b.write(tmp_path / "trace.json")).result.largest_batch
    assert (batch.recorded_batch_size, batch.batch_size) == (BATCH, batch.capacity_bytes // GIB - 10)


def test_a_batch_combines_with_a_gpu_and_a_fix(predict):
    def streaming(b):
        with b.op("aten::relu", tensor([16, GIB // 16])):
            b.kernel("vectorized_elementwise_kernel", 1428)

    result = predict([streaming], {"gpu": "H200"}, {"batch_scale": 3}, {"op": "aten::relu", "speedup": 2})
    assert result.predicted_busy_us == pytest.approx(3 * 1428 * 3 * (3350 / 4800) / 2, rel=0.01)
    assert [row.change for row in result.changes] == ["on H200-SXM", "3× the batch", "op aten::relu 2× as fast"]
