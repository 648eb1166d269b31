import pytest

from tests.engine.costs.calls import FP32, LONG, call, t
from tracelens_mcp.engine.costs.operands import NOTHING, describe_operands, operands_of


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0.", 0.0),
        ("False", False),
        ("-1", -1),
        ("[1, 1]", (1, 1)),
        ("(2,2)", (2, 2)),
        ("[]", ()),
        ("1e-05", 1e-5),
        ("[True, False]", (True, False)),
        ("", None),
        ("__import__('os')", None),
        ("[1, x]", None),
        ("2**9", None),
    ],
)
def test_scalars_are_parsed_and_never_evaluated(text, value):
    [operand] = operands_of({"Input Dims": [[]], "Input type": ["Scalar"], "Concrete Inputs": [text]})
    assert (operand.value, type(operand.value)) == (value, type(value))


def test_a_broadcast_dimension_takes_no_memory():
    [operand] = operands_of(call("op", t(8, 100, dtype=FP32, strides=(0, 1))).args)
    assert (operand.numel, operand.bytes) == (800, 400)


@pytest.mark.parametrize("dims", [[-1, 4], ["8"], [1.5], None, 7, [2**40, 2**40], [True]])
def test_a_damaged_shape_is_no_tensor(dims):
    assert operands_of({"Input Dims": [dims], "Input type": ["float"]}) == (NOTHING,)


def test_only_tensors_are_described():
    args = call("op", t(8, 64), 3, None, t(dtype=LONG), [t(1), t(2), t(3), t(4), t(5)]).args
    assert describe_operands(args) == ["(8,64) bf16", "() int64", "[(1) (2) (3) +2 more]"]
