"""The sizes behind a cost, with one class for each family of ops.

Code reads them by attribute, through `Cost.parameters_as`. Each is also a mapping from a field's name to its value,
which is how results and the Python API show it, so the names of the fields are public.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Literal, Self, dataclass_transform

MemoryFormat = Literal["channels_first", "channels_last"]


@dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False, field_specifiers=(field,))
class Parameters(Mapping[str, Any]):
    """The base of each family's parameters. A subclass is a frozen dataclass with keyword-only fields.

    A field that defaults to None applies to only some ops of the family, and is left out of the mapping while it is
    None. Any other field that is None is unknown, and is shown.
    """

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False)(cls)

    def __getitem__(self, name: str) -> Any:
        value = vars(self)[name]
        if value is None and name in _optional_fields(type(self)):
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        optional = _optional_fields(type(self))
        return (name for name, value in vars(self).items() if value is not None or name not in optional)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def replaced(self, **changes: Any) -> Self:
        """Return a copy with these fields changed."""
        return type(self)(**(vars(self) | changes))


@cache
def _optional_fields(family: Any) -> frozenset[str]:
    return frozenset(each.name for each in fields(family) if each.default is None)


class _MatmulParameters(Parameters):
    B: int
    M: int
    N: int
    K: int
    dtype: str
    bias: bool | None = None
    transposes: str | None
    """Such as "NT": the first factor is row-major and the second column-major, as in a linear layer."""
    input_bytes: int
    output_bytes: int
    weight_bytes: int | None = None
    """The bytes of the second factor. XLA does not record them."""


class GemmParameters(_MatmulParameters):
    """B independent matmuls of (M, K) by (K, N)."""


class GroupedGemmParameters(_MatmulParameters):
    """A grouped GEMM. Where G is given, the groups share the rows or columns of each two-dimensional factor."""

    G: int | None = None
    weight_dtype: str | None = None


class AttentionParameters(Parameters):
    """Attention of B sequences: Hq heads of Sq queries, over Hkv heads of Sk keys, with head sizes dqk and dv."""

    B: int
    Hq: int
    Hkv: int
    Sq: int
    Sk: int
    dqk: int
    dv: int
    causal: bool
    dtype: str
    backward: bool
    input_bytes: int
    output_bytes: int
    masked: bool
    """Whether a mask or a bias is passed as a tensor."""
    dropout: bool
    sequences: int | None = None
    """How many sequences of varying length are packed into Sq and Sk."""
    max_flops: int | None = None
    """The most work that packed sequences can be, given the longest of them."""


class PagedAttentionParameters(Parameters):
    """Attention of one serving step's tokens over a paged KV cache."""

    tokens: int
    context_tokens: int
    Hq: int
    Hkv: int
    dqk: int
    dv: int
    window: int | None
    dtype: str
    cache_dtype: str
    cache_bytes: int
    input_bytes: int
    output_bytes: int


class ConvolutionParameters(Parameters):
    """A convolution of a batch of N, in the terms of its forward pass. Sizes have one entry for each spatial axis."""

    N: int
    C_in: int
    C_out: int
    groups: int
    input_size: tuple[int, ...]
    filter_size: tuple[int, ...]
    output_size: tuple[int, ...]
    transposed: bool
    layout: MemoryFormat | None
    dtype: str
    weight_bytes: int
    bias: bool | None = None
    backward: bool
    input_bytes: int
    output_bytes: int
    stride: tuple[int, ...] | None
    padding: tuple[int, ...] | None
    dilation: tuple[int, ...] | None


class XlaConvolutionParameters(Parameters):
    """A convolution as XLA records it: whole shapes, whose axes may be in any order."""

    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    C_out: int
    backward: bool
    dtype: str
    input_bytes: int
    output_bytes: int


class MoeParameters(Parameters):
    """The expert GEMMs of a mixture-of-experts layer on one GPU."""

    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    gated: bool
    shards: int
    """With expert parallelism, how many GPUs hold `experts` each."""
    active_experts: float
    """How many of this GPU's experts get a token under even routing."""
    dtype: str
    weight_dtype: str
    weight_bytes: int
    input_bytes: int
    output_bytes: int


class LinearLayerParameters(Parameters):
    """A layer that runs its matmuls and the kernels around them under one op."""

    tokens: int
    weight_shapes: tuple[tuple[int, ...], ...]
    """One (N, K) for each matmul that a token goes through."""
    groups: int
    """How many experts share the tokens, each with weights of its own."""
    passes: int
    """2 where a backward pass computes the gradients of both the input and the weights; else 1."""
    dtype: str
    weight_bytes: int


class LinearAttentionParameters(Parameters):
    """Linear attention, in which each head keeps a state of dk by dv for each sequence."""

    tokens: int
    heads: int
    dk: int
    dv: int
    backward: bool
    dtype: str


class RecurrentParameters(Parameters):
    """An RNN, LSTM or GRU that a library runs whole."""

    tokens: int
    hidden: int
    layers: int
    directions: int
    dtype: str


class StreamingParameters(Parameters):
    """An op that is judged by the bytes that it moves, such as an elementwise op, a copy or a norm."""

    elements: int | None = None
    tensors: int | None = None
    source_dtype: str | None = None
    strided: bool | None = None
    residual: bool | None = None
    backward: bool | None = None
    dtype: str | None
    input_bytes: int | None = None
    output_bytes: int | None = None


class ReductionParameters(Parameters):
    """A reduction of `elements` values to `outputs` values."""

    elements: int
    outputs: int
    dtype: str
    input_bytes: int
    output_bytes: int


class SoftmaxParameters(Parameters):
    """The forward pass of a softmax."""

    elements: int
    row_length: int | None
    dtype: str
    input_bytes: int
    output_bytes: int


class EmbeddingGradientParameters(Parameters):
    """The dense gradient of an embedding table."""

    backward: bool = True
    table_bytes: int | None
    dtype: str
    input_bytes: int
    output_bytes: int
