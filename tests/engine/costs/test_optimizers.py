import pytest

from tests.engine.costs.calls import cost, t

LIST = [t(10), t(3, 10)]
KERNELS = ("multi_tensor_apply_kernel<TensorListMetadata<2>, Functor<float, 2> >",)


@pytest.mark.parametrize(
    ("name", "lists", "streams"),
    [
        ("_fused_adamw_", 4, 7),
        ("_foreach_add_", 2, 3),
        ("_foreach_addcmul_", 3, 3),
        ("_foreach_copy_", 2, 2),
        ("_foreach_norm", 1, 1),
        ("_foreach_zero_", 1, 1),
    ],
)
def test_each_list_is_one_stream_in_or_out(name, lists, streams):
    assert cost(f"aten::{name}", *[LIST] * lists, kernels=KERNELS).bytes == streams * 160


def test_a_list_too_long_to_be_recorded_is_unmodelled():
    assert cost("aten::_foreach_add_", None, None, 1, kernels=KERNELS) is None


def test_a_list_of_scalars_held_as_tensors_is_not_as_large_as_the_first():
    found = cost("aten::_foreach_div_", [t(100), t(50)], [t(1), t(1)], kernels=("multi_tensor_apply_kernel<float>",))
    assert found.bytes == 4 * (2 * 150 + 2)
