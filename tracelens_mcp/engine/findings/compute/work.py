"""A unit of work that no finding has claimed yet, with the evidence that diagnoses read."""

import re
from collections.abc import Mapping
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from tracelens_mcp.engine.analyses.compile import compilation_of
from tracelens_mcp.engine.analyses.gpu_model import vendor_of
from tracelens_mcp.engine.analyses.least_time import limit_of
from tracelens_mcp.engine.analyses.owners import UNATTRIBUTED, by_module
from tracelens_mcp.engine.analyses.workload import Unit
from tracelens_mcp.engine.costs.categories import library_of
from tracelens_mcp.engine.costs.operands import Operands, describe_operands, operands_of
from tracelens_mcp.engine.findings.finding import Case
from tracelens_mcp.engine.results.base import Vendor
from tracelens_mcp.engine.text import shorten
from tracelens_mcp.engine.trace.columns import Ints, Mask
from tracelens_mcp.engine.trace.naming import brief_kernel, named
from tracelens_mcp.engine.trace.tables import GpuKind, HostKind

_BIAS_FIRST = ("aten::addmm", "aten::baddbmm", "aten::_addmm_activation")


class Work:
    """Cheap to make: whatever needs the trace is worked out on first use."""

    def __init__(self, case: Case, unit: Unit, time_us: float) -> None:
        self.case = case
        self.unit = unit
        self.time_us = time_us
        """Its credited time that is unclaimed."""
        self.limit = limit_of(unit.cost, case.arch)
        self.call_us = unit.time_ns / unit.count / 1000
        self.is_part = False

    def part(self, chosen: Mask) -> "Work":
        """The same calls, with only some of `events`."""
        view, events = self.case.view, self.events[chosen]
        part = Work(self.case, self.unit, self.case.unclaimed_us(events))
        launched = {view.trace.names[name] for name in np.unique(view.gpu.name[events]).tolist()}
        part.kernels = tuple(kernel for kernel in self.kernels if kernel in launched) or self.kernels
        part.events, part.calls, part.is_part = events, self.calls, True
        return part

    @property
    def efficiency(self) -> float | None:
        """1 is the roofline."""
        return self.limit.time_ns / 1000 / self.call_us if self.limit and self.call_us else None

    @property
    def model(self) -> str | None:
        return self.unit.cost.model if self.unit.cost else None

    @property
    def sizes(self) -> Mapping[str, Any]:
        return self.unit.cost.parameters if self.unit.cost else {}

    @property
    def is_memory_bound(self) -> bool:
        return self.limit is not None and self.limit.bound == "memory"

    @property
    def is_within_peak(self) -> bool:
        """Whether the published peak allows its time."""
        return bool(self.limit and self.limit.peak_time_ns and self.limit.peak_time_ns / 1000 <= self.call_us)

    @cached_property
    def events(self) -> Ints:
        """The unit's events that have unclaimed time."""
        events: Ints = self.unit.events[self.case.unclaimed_ns[self.unit.events] > 0]
        return events

    @cached_property
    def calls(self) -> int:
        return max(round(self.unit.count * len(self.events) / len(self.unit.events)), 1)

    @cached_property
    def operands(self) -> Operands:
        return operands_of(self.unit.call.args if self.unit.call else {})

    @cached_property
    def shapes(self) -> list[str]:
        return describe_operands(self.unit.call.args) if self.unit.call else []

    @cached_property
    def kernels(self) -> tuple[str, ...]:
        """Longest-running first, without memsets unless there is nothing else."""
        names = self.unit.call.kernels if self.unit.call else (self.unit.kernel,)
        return tuple(name for name in names if not name.startswith("Memset")) or names

    @property
    def kernel(self) -> str:
        return self.kernels[0]

    @property
    def library(self) -> str | None:
        return next(filter(None, map(library_of, self.kernels)), None)

    def runs(self, pattern: str) -> bool:
        """Whether its main kernel's name matches."""
        return re.search(pattern, self.kernel) is not None

    def launching(self, pattern: str) -> Mask:
        """Which of `events` have a name that matches."""
        view = self.case.view
        return named(view.trace.names, view.gpu.name[self.events], re.compile(pattern).search)

    def share_of(self, pattern: str) -> float:
        """Of its time, in kernels whose name matches."""
        return self.case.unclaimed_us(self.events[self.launching(pattern)]) / self.time_us

    @cached_property
    def kernels_per_call(self) -> float:
        launched = np.count_nonzero(self.case.view.gpu.kind[self.unit.events] == GpuKind.KERNEL)
        return max(int(launched) / self.unit.count, 1)

    @cached_property
    def typical_event(self) -> int:
        """The launch of its main kernel that has the median duration."""
        view = self.case.view
        main = self.events[named(view.trace.names, view.gpu.name[self.events], self.kernel.__eq__)]
        launches = main if len(main) else self.events
        return int(launches[np.argsort(view.durations[launches], kind="stable")[len(launches) // 2]])

    @cached_property
    def blocks(self) -> int | None:
        """In the grid of that launch."""
        view = self.case.view
        grid = view.trace.launch_shape(int(view.rows[self.typical_event])).grid
        return prod(grid) if grid else None

    @property
    def compute_units(self) -> int | None:
        arch, device = self.case.arch, self.case.view.device
        return (arch.compute_units if arch else None) or (device.compute_units if device else None)

    @property
    def vendor(self) -> Vendor | None:
        return vendor_of(self.case.view, self.case.arch)

    @property
    def all_compute_units(self) -> str:
        """Such as "132 SMs"."""
        return f"{self.compute_units} {'SMs' if self.vendor == 'nvidia' else 'CUs'}"

    @property
    def source(self) -> str | None:
        """The code around a replay says nothing about one kernel in it."""
        view = self.case.view
        row = view.gpu.source.item(self.typical_event)
        return None if row < 0 or self.is_bare_replay else view.trace.host_name(row)

    @property
    def module(self) -> str | None:
        label = by_module(self.case.view).label(self.typical_event)
        return None if label == UNATTRIBUTED or self.is_bare_replay else label

    @property
    def is_bare_replay(self) -> bool:
        """Replayed from a graph whose capture was not given."""
        return self.unit.call is None and bool(self.case.view.gpu.in_graph[self.typical_event])

    @cached_property
    def callers(self) -> list[str]:
        """The ops around its op at the typical launch, innermost first."""
        view = self.case.view
        trace, op = view.trace, view.gpu.op.item(self.typical_event)
        around = reversed(trace.ancestors(op)) if op >= 0 else ()
        return [trace.host_name(row) for row in around if trace.host.kind[row] == HostKind.OP]

    @property
    def is_compiled(self) -> bool:
        """Launched by code that torch.compile made."""
        return bool(compilation_of(self.case.view).compiled[self.typical_event])

    @property
    def is_backward(self) -> bool:
        return bool(self.case.view.gpu.backward[self.typical_event])

    @property
    def is_weight_gradient(self) -> bool:
        """A product that sums over the batch's rows, so that no side of its output grows with the batch."""
        rows = self.operands.at(0)
        return self.is_backward and self.unit.name == "aten::mm" and not rows.is_contiguous

    @property
    def name(self) -> str:
        return shorten(self.unit.name, 60) if self.unit.call else brief_kernel(self.kernel)

    @property
    def label(self) -> str:
        """The op and its leading shapes."""
        telling = [shape for shape in dict.fromkeys(self.shapes) if not shape.startswith(("() ", "(0) ", "[()"))]
        if self.model == "gemm" and self.unit.name in _BIAS_FIRST:
            telling = self.shapes[1:]
        shapes = ", ".join(telling[: 1 if self.model in ("norm", "attention", "paged_attention", "rnn") else 3])
        return f"{self.name} {shorten(shapes, 75)}".rstrip()


def function_name(kernel: str) -> str:
    """Without namespaces, template arguments and parameters."""
    return re.split(r"[<(]", brief_kernel(kernel))[0].rpartition("::")[2]
