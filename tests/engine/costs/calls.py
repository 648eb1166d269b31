"""Builds op calls as torch.profiler records them."""

from typing import NamedTuple

from tracelens_mcp.engine.costs.model import OpCall
from tracelens_mcp.engine.costs.registry import cost_of

BF16, FP16, FP32, FP8 = "c10::BFloat16", "c10::Half", "float", "c10::Float8_e4m3fn"
LONG, INT, BOOL, BYTE = "long int", "int", "bool", "unsigned char"


class Tensor(NamedTuple):
    dims: tuple
    dtype: str
    strides: tuple | None


def t(*dims, dtype=BF16, strides=None):
    return Tensor(dims, dtype, strides)


def _slot(argument):
    if isinstance(argument, Tensor):
        return list(argument.dims), argument.dtype, list(argument.strides or ()), ""
    if argument is None:
        return [], "", [], ""
    if isinstance(argument, list) and argument and isinstance(argument[0], Tensor):
        return [list(tensor.dims) for tensor in argument], "TensorList", [], ""
    return [], "ScalarList" if isinstance(argument, list) else "Scalar", [], str(argument)


def call(name, *arguments, **fields):
    columns = map(list, zip(*map(_slot, arguments), strict=True))
    keys = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")
    return OpCall(name, dict(zip(keys, columns, strict=False)), **fields)


def cost(name, *arguments, **fields):
    return cost_of(call(name, *arguments, **fields))


def work(name, *arguments, **fields):
    """(FLOPs, bytes)"""
    found = cost(name, *arguments, **fields)
    return found.flops, found.bytes
