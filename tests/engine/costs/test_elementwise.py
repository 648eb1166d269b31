import pytest

from tests.engine.costs.calls import BOOL, FP32, LONG, t, work


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("add", (t(4, 10), t(10), 1), (40, 80 + 20 + 80)),
        ("add", (t(4, 10), t(4, 10, dtype=FP32), 1), (40, 80 + 160 + 160)),
        ("add_", (t(4, 10), t(4, 10, dtype=FP32), 1), (40, 80 + 160 + 80)),
        ("mul", (t(40), t(dtype="double")), (40, 160)),
        ("mul", (t(4, 10), t(4, 10, strides=(0, 1))), (40, 80 + 20 + 80)),
        ("lt", (t(40), 0), (40, 80 + 40)),
        ("div", (t(40, dtype=LONG), t(40, dtype=LONG)), (40, 640 + 160)),
        ("where", (t(40, dtype=BOOL), t(40), t(40)), (40, 40 + 240)),
        ("nan_to_num", (t(40), 0, None, None, t(40)), (40, 160)),
        ("fill_", (t(40), 0), (0, 80)),
        ("arange", (0, 10, 3, t(0, dtype=LONG)), (0, 32)),
        ("native_dropout", (t(40), 0.1, True), (40, 80 + 80 + 40)),
    ],
)
def test_inputs_are_read_once_and_the_result_is_written_in_its_own_type(name, arguments, expected):
    assert work(f"aten::{name}", *arguments) == expected
