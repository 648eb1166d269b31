import pytest

from tests.engine.costs.calls import BOOL, FP16, INT, LONG, t, work


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("mean", (t(4, 10), [-1], True, None), (40, 80 + 8)),
        ("sum", (t(4, 10), 6), (40, 80 + 4)),
        ("sum", (t(4, 10, dtype=BOOL), [0], False, None), (40, 40 + 80)),
        ("linalg_vector_norm", (t(4, 10), 2, [0], False, None), (40, 80 + 20)),
        ("max", (t(4, 10), 0, False), (40, 80 + 20 + 80)),
        ("argmax", (t(4, 10), 1, False), (40, 80 + 32)),
        ("cumsum", (t(10, dtype=INT), 0, None), (10, 40 + 80)),
        ("topk", (t(4, 10), 2, -1, True, True), (0, 80 + 16 + 64)),
        ("_softmax", (t(4, 10), -1, False), (200, 160)),
        ("_softmax", (t(4, 10, dtype=FP16), -1, True), (200, 240)),
        ("_softmax_backward_data", (t(4, 10), t(4, 10), -1, 15), (160, 240)),
        ("nll_loss_forward", (t(4, 1000), t(4, dtype=LONG), None, 1, -100), (4, 32 + 8)),
        ("mse_loss_backward", (t(), t(40), t(40), 1, t(40)), (80, 2 + 240)),
    ],
)
def test_the_result_has_the_size_and_type_that_the_op_gives_it(name, arguments, expected):
    assert work(f"aten::{name}", *arguments) == expected
