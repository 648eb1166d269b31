import pytest

from tracelens_mcp.engine.costs.dtypes import canonical_dtype, dtype_in_kernels, promote


@pytest.mark.parametrize(
    ("spellings", "name"),
    [
        ("c10::BFloat16,BFloat16,c10::bfloat16,torch.bfloat16", "bf16"),
        ("float,Float,f32", "fp32"),
        ("long,long int,Long,s64", "int64"),
        ("c10::Float8_e5m2fnuz,f8e4m3fn", "fp8"),
        ("Scalar,TensorList,", None),
    ],
)
def test_spellings_share_one_name(spellings, name):
    assert {canonical_dtype(spelling) for spelling in spellings.split(",")} == {name}


@pytest.mark.parametrize(
    ("inputs", "result"), [(["bf16", "fp16"], "fp32"), (["int64", "fp16"], "fp16"), (["bool", "int32"], "int32")]
)
def test_promotion_follows_pytorch(inputs, result):
    assert promote(inputs) == result


def test_a_kernel_names_its_element_type():
    assert dtype_in_kernels(["memset", "apply<Metadata<2>, Functor<c10::Half, 2>, std::plus<float> >"]) == "fp16"
