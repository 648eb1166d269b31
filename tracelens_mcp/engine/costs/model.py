"""What a cost model is given and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class OpCall:
    """An op and its recorded arguments. Calls that agree in all of this are costed once."""

    name: str
    args: Mapping[str, Any]
    """The op's blob: see `trace.tables`."""
    kernels: tuple[str, ...] = ()
    """Distinct names of the GPU events that it owns, longest-running first."""
    parent: "OpCall | None" = None
    """The op around it, whose `kernels` are not filled in."""
    context: Mapping[str, Any] = field(default_factory=dict)
    """Facts that are not in the arguments, such as the token statistics of a serving step."""
    nested: "tuple[OpCall, ...]" = ()
    """The ops inside it in time order, filled in only for models registered with `reads_nested`."""


@dataclass(frozen=True)
class Cost:
    """The least work that one call must do."""

    flops: int | None
    """None where only the bytes are known."""
    bytes: int
    math: str | None
    """The ceiling that applies, as arch files name it: "matrix_bf16", "vector_fp32"."""
    model: str
    """Which model answered: "gemm", "attention", or "generic" for the bytes-only fallback."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """The sizes behind the figures, such as M, N and K."""
    assumptions: tuple[str, ...] = ()
    unrated: str | None = None
    """Why no rate, efficiency or saving follows from these figures, where the op cannot come near them."""
