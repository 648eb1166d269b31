import tracelens_mcp
from tests.synthetic import kernel_bundles


def test_a_capture_gives_its_stalls_sources_and_report(tmp_path):
    bundle = tracelens_mcp.open_bundle(kernel_bundles.bundle(tmp_path / "gemm"))

    stalls = bundle.bubbles()

    assert stalls.stall_taxonomy.by_class["vmcnt"].cycles == 2 * 2 * 300  # waves × trips × cycles
    assert bundle.map(code_line=stalls.hotspots[0].code_line).mappings[0].source == f"{kernel_bundles.LOOP}:22"
    assert bundle.bubbles(reference=bundle).verdict == "same"
    assert "vmcnt" in bundle.write_analysis(tmp_path / "report").read_text("utf-8")


def test_counters_are_read_from_a_pass(tmp_path):
    kernel_bundles.counter_pass(tmp_path / "1_counter_collection.csv", {"TCC_HIT_sum": 30, "TCC_MISS_sum": 10})
    assert tracelens_mcp.open_bundle(tmp_path).counters().memory.l2_hit_rate == 75
