import pytest

from tests.engine.costs.calls import cost, t, work

X = t(1, 2, 7, 7)


@pytest.mark.parametrize(("ceil", "outputs"), [(False, 18), (True, 32)])
def test_max_pooling_writes_values_and_positions(ceil, outputs):
    found = work("aten::max_pool2d_with_indices", X, [2, 2], [], [0, 0], [1, 1], ceil)
    assert found == (4 * outputs, 196 + 10 * outputs)


def test_backward_writes_the_whole_input():
    assert cost("aten::max_pool2d_with_indices_backward", t(1, 2, 3, 3), X).bytes == 180 + 196


def test_resampling_writes_the_size_asked_for():
    assert cost("aten::upsample_nearest2d", X, [14, 14]).bytes == 196 + 784
    assert cost("aten::upsample_nearest2d_backward", t(1, 2, 14, 14), [14, 14], [1, 2, 7, 7]).bytes == 196 + 784
