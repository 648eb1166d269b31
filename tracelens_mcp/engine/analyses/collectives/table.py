"""One rank's collectives: each communication kernel with its type, size and group."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.collectives.kinds import UNKNOWN, kind_named
from tracelens_mcp.engine.analyses.collectives.messages import (
    Message,
    annotated_peer,
    batch_of,
    recorded_message,
    sequence_number,
    shaped_message,
)
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.naming import named
from tracelens_mcp.engine.trace.nesting import Layer
from tracelens_mcp.engine.trace.tables import HostKind, Interner
from tracelens_mcp.engine.trace.trace import Trace

_RECORD = re.compile(r"record_param_comms$")
_ANNOTATION = re.compile(r"[nr]ccl:")
_LIBRARY_KERNEL = re.compile(r"[nr]ccl")
_DISPATCH = re.compile(r"c10d::")
_COLLECTIVE_OP = re.compile(r".*(all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|custom_ar)", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Collectives:
    """One value per communication kernel, on any device, in order of start. Early events are left out."""

    rows: Ints
    """Of the trace's GPU events."""
    message: Ints
    """Index into `messages`."""
    sequence: Ints
    """The call's number within its group, else NONE."""
    messages: list[Message]

    def __iter__(self) -> Iterator[tuple[int, Message]]:
        """Each kernel's row and message."""
        return zip(self.rows.tolist(), map(self.messages.__getitem__, self.message.tolist()), strict=True)


@memoised
def collectives_of(trace: Trace) -> Collectives:
    """Facts come from the kernel, else the host spans around its launch, else its name."""
    rows = np.flatnonzero(trace.gpu.communication & ~trace.gpu.early)
    if not len(rows):
        return Collectives(rows, rows, rows, [])
    sites = call_sites(trace, rows)
    spans = [enclosing(trace, sites, pattern) for pattern in (_RECORD, _ANNOTATION, _DISPATCH, _COLLECTIVE_OP)]
    batches = _batched_records(trace, sites, spans[0])
    messages, numbers, sequences = Interner[Message](), [], []
    for row, site, record, *others in zip(*(column.tolist() for column in (rows, sites, *spans)), strict=True):
        args = {**(trace.host_args(record) if record >= 0 else {}), **trace.gpu_args(row)}
        batch = batches.get(site, []) if _LIBRARY_KERNEL.search(trace.gpu_name(row)) else []
        numbers.append(messages[_message(trace, row, args, batch, *others)])
        # A graph replays the number that it was captured with.
        sequence = None if trace.gpu.in_graph[row] else sequence_number(args)
        sequences.append(NONE if sequence is None else sequence)
    return Collectives(rows, np.array(numbers, np.int64), np.array(sequences, np.int64), list(messages))


def call_sites(trace: Trace, rows: Ints) -> Ints:
    """The host row that issued each GPU event: its launch, or for a replayed graph its op."""
    launch, op = trace.gpu.launch[rows], trace.gpu.op[rows]
    return np.where((launch < 0) | (trace.gpu.in_graph[rows] & (op >= 0)), op, launch)


def enclosing(trace: Trace, sites: Ints, pattern: re.Pattern[str]) -> Ints:
    """Around each site, the innermost op, annotation or module whose name starts with the pattern, else NONE."""
    return Layer(trace.host, _spans_named(trace, pattern)).around(sites)


def _spans_named(trace: Trace, pattern: re.Pattern[str]) -> Mask:
    chosen = np.isin(trace.host.kind, (HostKind.ANNOTATION, HostKind.OP, HostKind.MODULE))
    chosen[chosen] = named(trace.names, trace.host.name[chosen], pattern.match)
    return chosen


def _message(
    trace: Trace, row: int, args: dict[str, object], batch: list[int], annotation: int, dispatch: int, op: int
) -> Message:
    label = trace.host_name(annotation) if annotation >= 0 else ""
    if recorded := recorded_message(args, label, trace.metadata):
        return recorded
    parts = [part for record in batch if (part := recorded_message(trace.host_args(record), "", trace.metadata))]
    if parts:
        return batch_of(parts)
    dispatch_args = trace.host_args(dispatch) if dispatch >= 0 else {}
    for span in (annotation, op):
        if span >= 0 and kind_named(trace.host_name(span)) != UNKNOWN:
            message = shaped_message(trace.host_name(span), trace.host_args(span), dispatch_args)
            return dataclasses.replace(message, peer=annotated_peer(label, trace.metadata.rank))
    return shaped_message(trace.gpu_name(row), trace.host_args(op) if op >= 0 else {}, {})


def _batched_records(trace: Trace, sites: Ints, own_records: Ints) -> dict[int, list[int]]:
    """The records of a coalesced batch launch nothing: its one kernel is their thread's next collective."""
    host, launches = trace.host, np.unique(sites[sites >= 0])
    records = np.setdiff1d(np.flatnonzero(_spans_named(trace, _RECORD)), own_records)
    following = np.searchsorted(launches, records)
    site = lookup(launches, np.where(following < len(launches), following, NONE))
    kept = lookup(host.thread, site) == host.thread[records]
    batches: dict[int, list[int]] = {}
    for launch, record in zip(site[kept].tolist(), records[kept].tolist(), strict=True):
        batches.setdefault(launch, []).append(record)
    return batches
