"""An op's sizes under the names that TraceLens gives them, beside the cost model's own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tracelens_mcp.engine.costs.model import Cost
from tracelens_mcp.engine.outputs.workbook.sheet import Row

_RENAMED = {
    **{"Hq": "H_Q", "Hkv": "H_KV", "Sq": "N_Q", "Sk": "N_KV", "dqk": "d_h_qk", "dv": "d_h_v"},
    "transposed": "transposed_conv",
}
_NOT_TENSORS = ("", "Scalar", "ScalarList", "TensorList")


class _Tensor(NamedTuple):
    """As the trace spells it."""

    dims: Any = None
    dtype: Any = None
    strides: Any = None


def parameters_of(name: str, family: str, cost: Cost, inputs: Mapping[str, Any]) -> Row:
    own = {_RENAMED.get(key, key): value for key, value in cost.parameters.items()}
    tensors = _tensors(inputs)
    # A gradient or a bias comes before the two tensors that TraceLens names.
    skipped = (cost.model == "gemm" and "add" in name) or (family.startswith("CONV") and name.endswith("backward"))
    a, b, *_ = *tensors[skipped:], _Tensor(), _Tensor()
    if cost.model == "gemm" and name.startswith("aten::") and name != "aten::linear":
        layout = own.get("transposes")  # BLAS is column-major, so it sees the factors swapped
        transpose = (layout[1] == "T", layout[0] == "T") if layout else None
        own |= {"stride_A": a.strides, "stride_B": b.strides, "dtype_A_B": (a.dtype, b.dtype), "transpose": transpose}
    elif cost.model == "convolution" and name.startswith("aten::"):
        own |= {"convNd": f"conv{len(own['filter_size'])}d", "input_shape": a.dims, "filter_shape": b.dims}
        own |= {"dtype_input_weight": (a.dtype, b.dtype), "input_stride": a.strides, "weight_stride": b.strides}
    elif cost.model == "attention":
        own["dtype_A_B"] = (a.dtype, b.dtype)
    elif family == "BinaryElementwise":
        own |= {"shape_in1": a.dims, "shape_in2": b.dims, "dtype_in1_in2_out": (a.dtype, b.dtype, None)}
        own |= {"stride_input1": a.strides, "stride_input2": b.strides}
    elif family in ("UnaryElementwise", "Normalization", "Reduce_fwd"):
        source, result = (b, a) if name == "aten::copy_" else (a, _Tensor())
        own |= {"op_shape": a.dims, "dtype_in_out": (source.dtype, result.dtype)}
        own |= {"stride_input": source.strides, "stride_output": result.strides}
    return own


def _tensors(inputs: Mapping[str, Any]) -> list[_Tensor]:
    dims, types, strides = (
        column if isinstance(column := inputs[key], tuple) else ()
        for key in ("Input Dims", "Input type", "Input Strides")
    )
    slots = zip(dims, types, strides or (None,) * len(dims), strict=False)
    return [_Tensor(*slot) for slot in slots if slot[1] not in _NOT_TENSORS]
