from tests.engine.costs.calls import BOOL, INT, LONG, cost, t, work


def test_a_fused_loop_moves_each_tensor_once_in_its_own_type():
    assert work("triton_poi_fused_add_0", t(40, dtype=INT), t(40, dtype=LONG), t(40, dtype=BOOL), 40) == (40, 520)


def test_a_table_is_charged_for_the_rows_looked_up():
    arguments = t(4, dtype=LONG), t(50_000, 10), t(4, 10)
    assert cost("triton_poi_fused_embedding_0", *arguments, 40).bytes == 32 + 160
    assert cost("triton_poi_fused_0", *arguments).bytes == 32 + 160


def test_a_matmul_template_is_a_gemm():
    assert work("triton_tem_fused_addmm_1", t(16), t(8, 32), t(32, 16), t(8, 16)) == (8192, 1792 + 32)
