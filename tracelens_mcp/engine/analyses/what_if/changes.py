"""A user's change, as a remedy that the replay can apply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tracelens_mcp.engine.analyses import owners
from tracelens_mcp.engine.analyses.filters import category_matches, name_matches, no_match_notice
from tracelens_mcp.engine.analyses.groupings import by_category
from tracelens_mcp.engine.analyses.host_time.waits import WaitKind, blocking_calls, launch_calls
from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.results.what_if import Change
from tracelens_mcp.engine.text import shorten
from tracelens_mcp.engine.trace.columns import Ints, Mask
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.naming import module_class, named
from tracelens_mcp.engine.trace.nesting import Layer
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.view import FOREVER, View

Selection = tuple[Mask, list[str]]
"""The matching events, and the names that could have been asked for."""


@dataclass(frozen=True)
class Resolved:
    label: str
    remedy: Remedy
    notices: list[Notice] = field(default_factory=list)


def resolve(view: View, change: Change, fixes: Mapping[str, Remedy]) -> Resolved:
    """`fixes` has the remedy of each finding that a change names."""
    factor = change.factor
    how = "removed" if change.remove else f"{change.speedup:g}× as fast" if change.speedup else "fixed"
    if change.finding:
        fix = fixes[change.finding]
        if not len(fix.events) and not fix.host:  # a wait is dropped or not
            how = "fixed"
        elif factor is not None:
            fix = replace(fix, factor=factor, host_factor=fix.host_factor if len(fix.events) else factor, claim_ns=None)
        return Resolved(f"{change.finding} {how}", fix)
    if factor is None or change.syncs:
        calls = blocking_calls(view.trace)
        return Resolved("host syncs removed", Remedy(dropped_syncs=calls.row[calls.kind != WaitKind.FREE]))
    if change.host:
        return Resolved(f"host {how}", Remedy(host=Intervals.between(0, FOREVER), host_factor=factor))

    chosen, notices = np.ones(len(view), np.bool_), []
    for what, wanted in change.selectors.items():
        matching, present = _SELECTORS[what](view, wanted)
        chosen &= matching
        if len(view) and not matching.any():
            notices.append(no_match_notice(what, wanted, present))
    label = ", ".join(f"{what} {shorten(wanted, 40)}" for what, wanted in change.selectors.items())
    if len(view) and not chosen.any() and not notices:
        notices.append(Notice("no_match", f"No work in scope matches all of: {label}."))
    events = np.flatnonzero(chosen)
    return Resolved(f"{label} {how}", _removal(view, events) if change.remove else Remedy(events, factor), notices)


def _removal(view: View, events: Ints) -> Remedy:
    """Work that is gone is not launched either: its launch calls go, and the ops that are left with nothing."""
    trace, gone = view.trace, np.zeros(len(view.trace.gpu), np.bool_)
    gone[view.rows[events]] = True
    launches, ops = (np.setdiff1d(rows[gone], rows[~gone]) for rows in (launch_calls(trace), trace.gpu.op))
    launches, ops = launches[launches >= 0], ops[ops >= 0]
    ops = ops[~trace.host.captured[ops]]
    enclosing = np.zeros(len(trace.host), np.bool_)
    enclosing[ops] = True
    kept = Layer(trace.host, enclosing).around(trace.gpu.launch[~gone])
    spans = np.concatenate([launches, np.setdiff1d(ops, kept)])
    host = Intervals.union(trace.host.start[spans], trace.host.end[spans])
    return Remedy(events, 0.0, unlaunched=True, host=host, host_factor=0.0, dropped_syncs=launches)


def _category(view: View, wanted: str) -> Selection:
    categories = by_category(view)
    return categories.where(lambda label: category_matches(wanted, label)), categories.labels


def _kernel(view: View, wanted: str) -> Selection:
    kernels = owners.by_kernel(view)
    return kernels.where(name_matches(wanted, kernels.labels).__contains__), kernels.labels


def _op(view: View, wanted: str) -> Selection:
    ops = owners.by_op(view)
    present = [*ops.labels, *view.trace.names_of(HostKind.OP)]
    names = name_matches(wanted, present)
    return ops.where(names.__contains__) | _inside(view, HostKind.OP, names, view.gpu.op), present


def _module(view: View, wanted: str) -> Selection:
    present = view.trace.names_of(HostKind.MODULE)
    names = {name for name in present if module_class(name) == wanted} or name_matches(wanted, present)
    return _inside(view, HostKind.MODULE, names, view.gpu.module), [module_class(name) for name in present]


def _inside(view: View, kind: HostKind, names: set[str], rows: Ints) -> Mask:
    host = view.trace.host
    spans = host.kind == kind
    spans[spans] = named(view.trace.names, host.name[spans], names.__contains__)
    return Layer(host, spans).around(rows) >= 0


_SELECTORS: dict[str, Callable[[View, str], Selection]] = {
    "category": _category,
    "op": _op,
    "kernel": _kernel,
    "module": _module,
}
