"""What the job needs to know of one rank. It is small enough to send between machines."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.collectives.fsdp import fsdp_units
from tracelens_mcp.engine.analyses.collectives.messages import Message
from tracelens_mcp.engine.analyses.collectives.purposes import frameworks_in, purposes_of, uses_gloo
from tracelens_mcp.engine.analyses.collectives.table import call_sites, collectives_of
from tracelens_mcp.engine.analyses.timeline import breakdown_of, credited_ns, timeline_of
from tracelens_mcp.engine.errors import Notice, TraceLensError
from tracelens_mcp.engine.results.collective_report import Parallelism
from tracelens_mcp.engine.results.timeline import Breakdown
from tracelens_mcp.engine.scope import Scope
from tracelens_mcp.engine.trace.arrays import first_match, occurrence
from tracelens_mcp.engine.trace.columns import Ints, Mask, Table, column, lookup
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.tables import Interner
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View


@dataclass(frozen=True, eq=False)
class Calls(Table):
    """A row per operation. The sends and receives of a batch share their kernel, and only the first is `lead`."""

    rank: Ints = column(np.int64)
    row: Ints = column(np.int32)  # of the rank's GPU events
    message: Ints = column(np.int32)
    sequence: Ints = column(np.int64)
    start: Ints = column(np.int64)
    end: Ints = column(np.int64)
    issued: Ints = column(np.int64)  # when it was launched; NONE if the launch is not in the trace
    step: Ints = column(np.int64)  # its number
    lead: Mask = column(np.bool_, absent=True)
    in_scope: Mask = column(np.bool_, absent=False)
    exposed: Ints = column(np.int64)  # the kernel's credited time within the scope
    backward: Mask = column(np.bool_, absent=False)
    purpose: Ints = column(np.int8)  # index into PURPOSES
    unit: Ints = column(np.int32)  # index into Survey.units
    prefetched: Mask = column(np.bool_, absent=False)
    slack: Ints = column(np.int64)


@dataclass(frozen=True, eq=False)
class Survey:
    """`calls` covers the whole recording, since pairing must not depend on the scope. The rest covers the scope."""

    rank: int
    base_ns: int
    id_prefix: str
    calls: Calls
    messages: list[Message]
    units: list[str]
    exposure: Intervals
    """When a collective ran and no computation."""
    breakdown: Breakdown
    frameworks: frozenset[Parallelism]
    uses_gloo: bool
    notices: list[Notice]
    refusal: TraceLensError | None
    """Why the scope does not apply to this rank, which then has nothing in it."""


def survey_rank(trace: Trace, scope: Scope) -> Survey:
    try:
        view, refusal = View(trace, scope), None
    except TraceLensError as error:
        view, refusal = View(trace, Scope(start_us=float("inf"))), error
    table, gpu = collectives_of(trace), trace.gpu
    on_device = gpu.device[table.rows] == view.device_id
    rows, sites = table.rows[on_device], call_sites(trace, table.rows[on_device])
    kernels = [table.messages[index] for index in table.message[on_device].tolist()]
    event, units = first_match(view.rows, rows), fsdp_units(view, rows, sites, kernels)
    calls = Calls.of(
        rank=trace.metadata.rank or 0,
        row=rows,
        sequence=table.sequence[on_device],
        start=gpu.start[rows],
        end=gpu.end[rows],
        issued=lookup(trace.host.start, gpu.launch[rows]),
        step=lookup(trace.steps.number, gpu.step[rows]),
        in_scope=event >= 0,
        exposed=np.rint(lookup(credited_ns(view), event, 0)) if len(rows) else rows,
        backward=units.backward,
        purpose=purposes_of(trace, sites),
        unit=units.unit,
        prefetched=units.prefetched,
        slack=units.slack,
    )
    calls, messages = _operations(calls, kernels)
    timeline = timeline_of(view)
    return Survey(
        rank=trace.metadata.rank or 0,
        base_ns=trace.metadata.base_ns,
        id_prefix=trace.id_prefix,
        calls=calls,
        messages=messages,
        units=units.names,
        exposure=timeline.communication - timeline.computation,
        breakdown=breakdown_of(view),
        frameworks=frameworks_in(trace),
        uses_gloo=uses_gloo(trace),
        notices=trace.notices() if refusal else view.notices,
        refusal=refusal,
    )


def shared_scope(scope: Scope) -> Scope:
    """The part of a scope that applies to every rank."""
    return dataclasses.replace(scope, rank=None, context_tokens=None)


def _operations(calls: Calls, kernels: list[Message]) -> tuple[Calls, list[Message]]:
    operations, messages = [message.parts or (message,) for message in kernels], Interner[Message]()
    kernel = np.repeat(np.arange(len(kernels)), np.array([len(parts) for parts in operations], np.int64))
    numbers = [messages[part] for parts in operations for part in parts]
    return calls.take(kernel).replace(message=numbers, lead=occurrence(kernel) == 0), list(messages)
