import pytest

from tests.engine.costs.calls import t, work

X, C = t(4, 10), t(10)


def test_absent_parameters_cost_nothing():
    assert work("aten::native_layer_norm", X, [10], C, C, 1e-5) == (200, 200)
    assert work("aten::native_layer_norm", X, [10], None, None, 1e-5) == (200, 160)


@pytest.mark.parametrize(("training", "flops"), [(True, 200), (False, 80)])
def test_batch_norm_in_evaluation_only_scales_and_shifts(training, flops):
    assert work("aten::native_batch_norm", X, C, C, C, C, training, 0.1, 1e-5) == (flops, 240)


@pytest.mark.parametrize(("wanted", "moved"), [(True, 268), (False, 188)])
def test_backward_writes_the_inputs_gradient_only_if_wanted(wanted, moved):
    assert work("aten::_fused_rms_norm_backward", X, X, [10], t(4, 1), C, [wanted, True]) == (360, moved)
