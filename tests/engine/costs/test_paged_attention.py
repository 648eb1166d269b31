from tests.engine.costs.calls import BYTE, FP8, call, cost, t, work
from tracelens_mcp.engine.costs.registry import depends_on_step, generic_cost

VLLM = ("vllm::unified_attention_with_output", t(16, 8, 64), t(16, 2, 64), t(16, 2, 64), t(16, 8, 64))
# One prefill of 10 tokens on 30 of context, and decodes on 100 and 200.
STEP = {"c_sq": 10, "c_sk": 30, "c_sqsq": 100, "c_sqsk": 300, "g_sq": 2, "g_sk": 300, "g_sqsq": 2, "g_sqsk": 300}


def test_the_step_gives_the_work_and_padding_does_not_count():
    assert work(*VLLM, context=STEP) == (4 * 8 * 64 * (250 + 300), 2 * 128 * (12 * 8 + 330 * 2))


def test_a_window_caps_each_decode():
    assert work(*VLLM, context={**STEP, "sliding_window": 50}) == (4 * 8 * 64 * 350, 2 * 128 * (12 * 8 + 130 * 2))


def test_an_fp8_cache_halves_its_bytes():
    cache = t(999, 1, 2, 64, dtype=FP8)
    arguments = t(16, 8, 64), t(10**9, dtype=BYTE), t(16, 8, 64), cache, cache
    found = cost("sglang_profiler::attention_paged_attention_ragged_100", *arguments, context=STEP)
    assert found.bytes == 128 * (2 * 12 * 8 + 330 * 2)


def test_without_context_lengths_there_is_no_cost_of_any_kind():
    assert (cost(*VLLM), generic_cost(call(*VLLM)), depends_on_step(call(*VLLM))) == (None, None, True)
