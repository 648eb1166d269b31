"""What the page is given. tests/browser has what it does with that."""

import json

import pytest

from tests.engine.outputs.page.unpacking import content_of, unpack
from tests.synthetic import jobs
from tests.synthetic.builder import TraceBuilder
from tests.synthetic.operands import tensor
from tests.synthetic.viewed import MARKUP, many_launches, training
from tracelens_mcp.engine.findings.ranking import rank_findings
from tracelens_mcp.engine.outputs.page import pages, runs
from tracelens_mcp.engine.outputs.page.packing import pack
from tracelens_mcp.engine.outputs.page.runs import Allowance
from tracelens_mcp.engine.runtime.errors import TraceLensError
from tracelens_mcp.engine.runtime.text import duration
from tracelens_mcp.engine.trace.scope import Scope


@pytest.fixture
def page_of(ask, tmp_path):
    def write(trace, **arguments):
        path = trace.write(tmp_path / "trace.json") if isinstance(trace, TraceBuilder) else trace
        ask("write_analysis", trace=path, output_dir=tmp_path / "out", **arguments)
        return content_of(tmp_path / "out" / "analysis.html")

    return write


def track_of(run, kind):
    return next(track for track in run["timeline"]["tracks"] if track["kind"] == kind)


def names_of(track):
    return [track["name"]["labels"][code] for code in track["name"]["of_event"]]


def test_each_kernel_has_its_time_and_its_launch(page_of):
    (run,) = page_of(training())["runs"]
    gpu, host = track_of(run, "gpu"), track_of(run, "host")

    assert list(zip(names_of(gpu), gpu["duration"], strict=True)) == [("Cijk_gemm", 4_000_000), (MARKUP, 500_000)] * 4
    launched_by = dict(zip(host["row"], names_of(host), strict=True))
    assert {launched_by[row] for row in gpu["links"]["launch"]} == {"hipLaunchKernel"}


def test_a_kernels_box_names_its_op_first_and_drops_what_most_kernels_share(page_of):
    b = TraceBuilder()
    with b.op("aten::_softmax", tensor([64, 64])):
        b.kernel("void at::native::(anonymous namespace)::softmax_warp_forward<float>(float*)", 10)
    with b.op("triton_poi_fused_add_0"):
        b.kernel("triton_poi_fused_add_0", 10)

    caption = track_of(page_of(b)["runs"][0], "gpu")["caption"]

    assert set(caption["labels"]) == {"_softmax · softmax_warp_forward<float>(float*)", "triton_poi_fused_add_0"}


def test_the_flame_graph_sums_gpu_time_by_module(page_of):
    (run,) = page_of(training())["runs"]

    assert {node["name"]: node["time_us"] for node in run["flame"]} == {
        "All GPU work": 18_000,
        "Block": 18_000,
        "Linear": 16_000,
        "aten::mm": 16_000,
        "ReLU": 2000,
        "aten::relu": 2000,
    }


def test_the_flame_graph_sums_the_shortest_of_very_many_ops(page_of, monkeypatch):
    monkeypatch.setattr(runs, "_MOST_OPS", 2)
    b = TraceBuilder()
    for time_us in (10, 40, 20, 30):
        with b.module("Block_0"), b.op(f"mine::op_{time_us}"):
            b.kernel("kernel", time_us)

    times = {node["name"]: node["time_us"] for node in page_of(b)["runs"][0]["flame"]}

    assert times == {"All GPU work": 100, "Block": 100, "mine::op_40": 40, "mine::op_30": 30, "Other ops": 30}


def test_nothing_from_the_metadata_is_in_the_page(page_of, tmp_path):
    document = training().document() | {"env": {"TOKEN": "canary"}, "traceName": "/home/canary", "host_name": "canary"}
    (tmp_path / "leaky.json").write_text(json.dumps(document))

    assert "canary" not in json.dumps(page_of(tmp_path / "leaky.json"))


def test_a_scope_and_notes_reach_the_page(page_of):
    page = page_of(training(), step="2", notes=[{"finding": "compute-p1", "text": "See model.py."}])

    assert track_of(page["runs"][0], "steps")["row"] == [2]
    assert len(track_of(page["runs"][0], "gpu")["row"]) == 2
    assert {each["id"]: each["notes"] for each in page["findings"] if each["notes"]} == {
        "compute-p1": ["See model.py."]
    }


def test_a_trace_without_gpu_work_has_its_host(page_of):
    b = TraceBuilder()
    with b.op("aten::add"):
        b.work(10)

    (run,) = page_of(b)["runs"]

    assert names_of(track_of(run, "host")) == ["aten::add"]
    assert run["ops"] == []


def test_a_large_trace_keeps_its_slowest_step_whole_and_the_time_of_the_rest(opened):
    ranking = rank_findings(opened(many_launches(launches=200)), Scope())
    allowance = Allowance(whole=1000, overview=400, detail=1000, gpu_detail=1000, instance=0)

    (run,) = unpack(pack(pages.ranking_page(ranking, allowance=allowance)))["runs"]

    gpu, host, regions = track_of(run, "gpu"), track_of(run, "host"), run["timeline"]["regions"]
    assert regions[2]["label"] == "step 5 (slowest)"
    assert gpu["shortest_ns"][:3] == [4001, 0, 0]  # a fifth of the 1,600 kernels take 5 µs, and as many 4 µs
    assert names_of(gpu).count("add_in_step_5") == 200
    assert sum(gpu["duration"]) + sum(gpu["left_out"]["busy_ns"]) == 1600 * 3000
    launches = {row for row, name in zip(gpu["links"]["launch"], names_of(gpu), strict=True) if name == "add_in_step_5"}
    assert launches <= set(host["row"])


def test_a_set_of_changes_is_replayed_together(page_of, ask, tmp_path):
    plan = page_of(training())["plan"]
    loader = next(2**at for at, change in enumerate(plan["changes"]) if "DataLoader" in change["change"])
    step_us = {each["chosen"]: each["step_us"] for each in plan["predictions"]}

    assert list(step_us) == list(range(2 ** len(plan["changes"])))
    assert step_us[0] == pytest.approx(7500, abs=50)
    rows = ask("findings", trace=tmp_path / "trace.json").result.rows
    (alone_pct,) = (row.step_saving_pct for row in rows if row.fix == "dataloader_workers")
    assert 4500 <= step_us[loader] == pytest.approx(step_us[0] * (1 - alone_pct / 100), abs=1)
    assert step_us[max(step_us)] < step_us[loader]


def test_the_plan_has_the_reports_times_which_leave_out_the_profiler(page_of, tmp_path):
    page = page_of(many_launches(steps=4, launches=300))
    report = (tmp_path / "out" / "analysis.md").read_text(encoding="utf-8")
    now, *_, whole_plan = page["plan"]["predictions"]

    assert (page["plan"]["subject"], page["plan"]["conditions"]) == ("Step time", "without the profiler")
    assert page["figures"][1]["value"] == duration(now["step_us"]) != page["figures"][0]["value"]
    assert f"{whole_plan['step_us'] / 1000:.2f} ms ({whole_plan['saving_pct']:.1f}% less)" in report


def test_a_graphs_kernels_do_not_take_the_shapes_of_the_op_around_its_launch(page_of):
    b = TraceBuilder(gpu="MI300X")
    with b.op("CompiledFunction", tensor([4, 256], "bf16")):
        b.graph_launch([("Cijk_gemm", 100)])

    (run,) = page_of(b)["runs"]

    assert track_of(run, "gpu")["facts"]["Shapes"]["labels"] == [""]
    assert "pass it as capture" in run["ops"][0]["caveat"]


def test_a_rank_waits_until_the_late_one_arrives(page_of, tmp_path):
    ranks = track_of(page_of(jobs.job(tmp_path / "job", jobs.data_parallel(late_rank=2), 4))["runs"][0], "ranks")
    events = list(zip(ranks["lane"], names_of(ranks), ranks["duration"], strict=True))

    assert [event[1:] for event in events if event[0] == 0] == [
        ("all_reduce: waiting for rank 2", 4_000_000),
        ("all_reduce", 1_000_000),
    ] * jobs.STEPS
    assert [event[1:] for event in events if event[0] == 2] == [("all_reduce", 1_000_000)] * jobs.STEPS
    assert ranks["lanes"][2]["label"] == "rank 2 (late)"


def test_the_typical_steps_of_two_runs_start_together(page_of, tmp_path):
    page = page_of(training(), reference=training(gemm_us=1000).write(tmp_path / "faster.json"))
    trace, reference = page["runs"]

    assert trace["typical"]["start_ns"] == reference["typical"]["start_ns"] + reference["offset_ns"]
    assert (page["changes"]["rows"][0]["name"], page["changes"]["rows"][0]["change"]) == ("aten::mm", "slower_calls")


def test_a_users_own_page_is_kept_and_nothing_is_written(page_of, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "analysis.html").write_text("mine")

    with pytest.raises(TraceLensError, match="did not write it"):
        page_of(training())
    assert [(path.name, path.read_text()) for path in (tmp_path / "out").iterdir()] == [("analysis.html", "mine")]
