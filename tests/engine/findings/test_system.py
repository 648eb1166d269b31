import pytest

from tracelens_mcp.engine.findings.ranking import rank_findings
from tracelens_mcp.engine.scope import Scope
from tracelens_mcp.synthetic import TraceBuilder, transformer_training

LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


@pytest.fixture
def examine(opened, ask):
    """The system findings by kind, and the case. Every piece of their evidence is run."""

    def run(builder):
        job = opened(builder)
        ranking = rank_findings(job, Scope())
        found = {each.finding.kind: each for each in ranking.findings if each.finding.tier == "system"}
        for each in found.values():
            for evidence in each.finding.evidence:
                ask(evidence.tool, trace=job.id, **evidence.arguments)
        return found, ranking.case

    return run


def figures(ranked):
    return pytest.approx((ranked.finding.time_us, ranked.finding.saving.mid_us, ranked.wall_saving_us), rel=0.02)


def test_a_slow_host_is_named_and_its_saving_is_an_upper_bound(examine):
    b = TraceBuilder()
    for _ in range(11):
        with b.frame("model.py", 9, "forward"):
            b.work(105)
            b.kernel("k", 10)
    ranked = examine(b)[0]["host_bound"]
    assert figures(ranked) == (1000, 800, 800)
    assert "model.py(9): forward" in ranked.finding.action
    assert "upper bound" in ranked.caveat


def test_input_time_is_not_also_host_bound(examine):
    b = TraceBuilder()
    for _ in range(3):
        b.kernel("k", 0)
        with b.annotation(LOADER):
            b.work(5000)
    found, _ = examine(b)
    assert list(found) == ["input_pipeline"]
    assert figures(found["input_pipeline"]) == (10_000, 9000, 9000)
    assert "raise num_workers" in found["input_pipeline"].finding.action


def test_a_read_back_in_the_loop_is_a_blocking_sync(examine):
    b = TraceBuilder()
    for _ in range(3):
        b.kernel("k", 1000)
        with b.frame("train.py", 4, "log"), b.op("aten::item"):
            b.stream_synchronize()
        b.work(195)
    found, _ = examine(b)
    assert list(found) == ["blocking_sync"]
    assert figures(found["blocking_sync"]) == (400, 400, 400)
    assert "train.py(4): log" in found["blocking_sync"].finding.action


@pytest.mark.parametrize("call", ["cuModuleLoad", "StreamSynchronize"])
def test_warm_up_and_unrecorded_work_claim_no_saving(examine, call):
    b = TraceBuilder()
    b.kernel("k", 95)
    b.api_call(call, 100_095)
    b.kernel("k", 100)
    found, case = examine(b)
    assert sum(each.finding.time_us for each in found.values()) == 5  # the second launch
    assert any("the total is 200.0 µs: 97.5% compute and 2.5% idle" in remark for remark in case.remarks)


@pytest.mark.parametrize(("communication_us", "hidable_us"), [(400, 400), (3000, 1000)])
def test_overlap_hides_no_more_than_there_is_computation(examine, communication_us, hidable_us):
    b = TraceBuilder(rank=0, world_size=2)
    b.kernel("k", 1000)
    b.collective("all_reduce", 1024, communication_us)
    ranked = examine(b)[0]["exposed_communication"]
    assert figures(ranked) == (communication_us, 0.7 * hidable_us, 0.7 * hidable_us)
    assert "one rank" in ranked.caveat


def test_hidden_communication_is_no_finding(examine):
    b = TraceBuilder(rank=0, world_size=2)
    b.collective("all_reduce", 1024, 400, wait=False, at=50)
    b.kernel("k", 1000)
    assert "exposed_communication" not in examine(b)[0]


def test_an_exposed_upload_can_be_hidden(examine):
    b = TraceBuilder()
    b.memcpy("HtoD", 10**7, 500)
    b.kernel("k", 1000)
    assert figures(examine(b)[0]["exposed_copies"]) == (500, 400, 400)


def test_a_graph_break_takes_its_gap_from_the_slow_host(examine):
    b = TraceBuilder()
    with b.op("Torch-Compiled Region: 0/0"):
        with b.op("CompiledFunction"):
            b.kernel("k", 0)
        b.work(300)
        with b.op("Torch-Compiled Region: 1/0"), b.op("CompiledFunction"):
            b.work(95)
            b.kernel("k", 10)
    found, _ = examine(b)
    assert (found["graph_break"].finding.time_us, found["host_bound"].finding.time_us) == (300, 100)


def test_a_recompile_is_reported_without_a_saving(examine):
    b = TraceBuilder()
    b.kernel("k", 0)
    with b.op("_compile.compile_inner (dynamo_timed)"):
        b.work(9000)
    with b.op("Torch-Compiled Region: 0/1"):
        b.kernel("k", 10)
    finding = examine(b)[0]["recompile"].finding
    assert (finding.time_us, finding.saving) == (9000, None)


def test_step_time_before_the_gpu_starts_is_stated_with_its_frame(examine):
    b = TraceBuilder()
    with b.step(0):
        with b.frame("video.py", 2, "preprocess"):
            b.work(695)
        b.kernel("k", 300)
    assert any("70.0%" in remark and "video.py(2): preprocess" in remark for remark in examine(b)[1].remarks)


def test_recompute_is_called_a_trade(examine):
    found, _ = examine(transformer_training(layers=2, steps=1, recompute=True))
    assert "memory" in found["recompute"].caveat


def test_a_healthy_run_has_no_system_finding(examine):
    assert not examine(transformer_training(layers=2, steps=2))[0]
