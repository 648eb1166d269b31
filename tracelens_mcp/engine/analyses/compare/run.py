"""All that a comparison knows of one side. A baseline file stores these types, field for field."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Protocol

from pydantic import Field

from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.results.base import Model
from tracelens_mcp.engine.results.scope import Covered
from tracelens_mcp.engine.results.top_ops import Grouping
from tracelens_mcp.engine.text import NAME_WIDTH, printable

Whole = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[int, Field(gt=0, lt=2**63)]
Amount = Annotated[float, Field(ge=0, le=1e40)]

Tallied = Literal[Grouping, "kernel_category"]
"""`kernel_category` goes by kernel names alone, as a trace without ops must."""

SpanKind = Literal["annotation", "module", "frame", "pass", "op"]
Span = tuple[SpanKind, str]
Place = tuple[Span, ...]
"""Where in the program work was launched, outermost first."""

BACKWARD: Span = ("pass", "backward")


@dataclass(frozen=True, slots=True)
class Tally:
    """One row of a grouping."""

    category: str
    count: Whole
    time_ns: Whole
    spread_ns: Amount | None
    """Standard deviation of its time per step."""


@dataclass(frozen=True, slots=True, eq=False)
class Leaf:
    """The launches of one kernel from one place, on one set of shapes."""

    place: Place
    shapes: str
    kernel: str
    category: str
    kernel_category: str
    calls: Whole
    """Calls of its op that start with this kernel, so that a sum over leaves counts each call once."""
    launches: Whole
    time_ns: Whole
    credited_ns: Whole
    """Its share of the timeline: less than `time_ns` where events overlap."""
    flops: Amount | None
    """Its share, by time, of the cost of its op's calls."""
    bytes: Amount | None
    math: str | None
    autotuning: bool
    """Launched while code was being compiled, so it is no part of the workload."""


class Pace(Model):
    """The steps that have GPU work. Spreads are standard deviations per step, among steady steps."""

    steps: Whole = 0
    uneven: bool = False
    """Some work is in warm-up steps, in cut steps or outside any."""
    gaps: Whole = 0
    between_ns: Whole = 0
    """Idle time from one step's last event to the next one's first, summed over `gaps`."""
    step_ns: Amount | None = None
    """Mean duration of a step, host time included."""
    freedom: Whole = 0
    """Degrees of freedom of every spread."""
    spread_ns: Amount | None = None
    busy_spread_ns: Amount | None = None
    idle_spread_ns: Amount | None = None
    range_ns: tuple[Amount, Amount] | None = None
    """The shortest and the longest of those steps, where there are three or more."""


class Waiting(Model):
    """How long a job's ranks wait for each other in collectives, with no computation beside it."""

    straggler_rank: int | None
    share: Amount
    """Of a rank's total: the mean over all ranks but the one that waits least."""


class Facts(Model):
    name: str
    """The file's name, without its folder."""
    format: str
    arch: str | None
    world_size: Whole | None
    scope: Covered
    total_ns: Positive
    idle_ns: Whole
    computation_ns: Whole
    exposed_comm_ns: Whole
    summed_ns: Whole
    """All durations, with concurrent events each in full."""
    launches: Whole
    unrecorded_launches: Whole
    """Launch calls in scope whose kernel is not in the trace."""
    compiling_ns: Whole
    """Host time. Here and in the next, steady steps stand for the whole recording, since they leave compilation out."""
    recompiling_steps: Whole
    """Steps after the first in which code is compiled."""
    autotuning_ns: Whole
    """The timeline's share of the kernels launched while compiling."""
    op_share: Amount
    """Of the summed time, the share that has an op."""
    graph_share: Amount
    stacks: bool
    matrix_flops: Amount | None
    """Null unless nearly all matrix work has a cost."""
    matrix_shapes: list[tuple[str, str, Whole]]
    """Op, dimensions and nanoseconds of the longest matrix ops."""
    modules: list[str]
    phases: list[str]
    tokens_per_step: Amount | None
    pace: Pace
    notices: list[Notice]


class Run(Protocol):
    @property
    def facts(self) -> Facts: ...

    @property
    def arch(self) -> Arch | None: ...

    def idle_causes(self) -> Mapping[str, int]:
        """Idle nanoseconds by cause."""

    def tallies(self, by: Tallied) -> Mapping[str, Tally]: ...

    def leaves(self) -> Sequence[Leaf]: ...

    def steady(self) -> "Run":
        """Without warm-up, cut steps and work outside steps, where that can be done."""


def clipped(name: str) -> str:
    """A name of bounded length that stays distinct from others with the same start."""
    plain = printable(name)
    if len(plain) <= NAME_WIDTH:
        return plain
    return f"{plain[: NAME_WIDTH - 7]}…{hashlib.sha256(plain.encode()).hexdigest()[:6]}"
