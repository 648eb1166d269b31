from tests.engine.costs.calls import BYTE, FP32, LONG, call, cost, t
from tracelens_mcp.engine.costs.registry import generic_cost


def test_a_lookup_is_never_charged_for_its_tables():
    lookup = call("fbgemm::split_embedding_codegen_lookup_sgd_function", t(10**9), t(100, dtype=LONG))
    assert generic_cost(lookup) is None


def test_permutes_and_conversions_move_each_element_once():
    assert cost("fbgemm::permute_pooled_embs", t(4, 10, dtype=FP32), t(3, dtype=LONG)).bytes == 320 + 24
    assert cost("fbgemm::FloatToHFP8Quantized", t(40, dtype=FP32)).bytes == 200
    assert cost("fbgemm::HFP8QuantizedToFloat", t(40, dtype=BYTE)).bytes == 200
