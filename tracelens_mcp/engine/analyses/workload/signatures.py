"""Which of a view's GPU events are the same work: one op with one set of arguments, or one kernel that has no op."""

from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.workload.op_calls import costed_ops, modelled, scrambled
from tracelens_mcp.engine.analyses.workload.step_costs import step_contexts
from tracelens_mcp.engine.analyses.workload.windows import windowed
from tracelens_mcp.engine.costs.ceilings import is_tf32_kernel
from tracelens_mcp.engine.trace.arrays import Groups, Ragged
from tracelens_mcp.engine.trace.columns import Ints, Mask, lookup
from tracelens_mcp.engine.trace.naming import named
from tracelens_mcp.engine.trace.view import View


@dataclass(frozen=True, eq=False)
class Signatures:
    """One entry for each unit of work, longest first."""

    op: Ints
    """The host row of its first call; NONE for work with no op."""
    name: Ints
    """Of that op, else of the kernel."""
    count: Ints
    time_ns: Ints
    partial: Mask
    """Its events are only part of each call's work."""
    per_step: Mask
    """Its cost depends on the serving step."""
    windowed: Mask
    """It is attention whose times show a sliding window."""
    events: Ragged
    kernels: Ragged
    """Its distinct kernels' names, longest-running first."""

    def __len__(self) -> int:
        return len(self.op)


def signatures_of(view: View) -> Signatures:
    trace, costed, events = view.trace, costed_ops(view.trace), np.flatnonzero(view.computation)
    rows, kernel, durations = view.rows[events], view.gpu.name[events], view.durations[events]
    op, per_step = costed.op[rows], modelled(trace, costed.op[rows], lambda model: model.per_step)
    has_context = np.array([each is not None for each in step_contexts(trace, view.scope.context_tokens)], np.bool_)
    partial = _cut(view)[events] | costed.delegates[rows]
    name = np.where(op >= 0, lookup(trace.host.name, op), kernel)
    no_context = per_step & ~lookup(has_context, view.gpu.step[events], False)
    alike = Groups.by(name, op < 0, lookup(trace.host.args, op), costed.contents[rows], partial, no_context)
    has_window = windowed(trace)[rows] if per_step.any() else per_step
    groups = Groups.by(alike.of_row, 2 * _variants(view, events, alike, per_step) + has_window)
    groups = groups.reordered(_longest_first(groups, durations, name[groups.first], trace.names))

    pairs = Groups.by(groups.of_row, kernel)
    by_time = pairs.first[np.argsort(-pairs.sum(durations), kind="stable")]
    return Signatures(
        op=op[groups.first],
        name=name[groups.first],
        count=groups.count_distinct(costed.call[rows]),
        time_ns=groups.sum(durations),
        partial=partial[groups.first],
        per_step=per_step[groups.first],
        windowed=has_window[groups.first],
        events=Ragged.of(events, groups.of_row, len(groups)),
        kernels=Ragged.of(kernel[by_time], groups.of_row[by_time], len(groups)),
    )


def _longest_first(groups: Groups, durations: Ints, name: Ints, names: list[str]) -> Ints:
    """Ties go by name, then by the first event."""
    distinct, which = np.unique(name, return_inverse=True)
    texts = [names[each] for each in distinct.tolist()]
    alphabetical = np.argsort(np.array(sorted(range(len(texts)), key=texts.__getitem__), np.int64))
    order: Ints = np.lexsort((groups.first, alphabetical[which], -groups.sum(durations)))
    return order


def _variants(view: View, events: Ints, alike: Groups, per_step: Mask) -> Ints:
    """What tells apart the calls of an op with equal arguments.

    For paged attention it is the set of kernels, as sliding-window layers often run others. For the rest it is
    whether TF32 was in use, which changes the ceiling.
    """
    call, names = costed_ops(view.trace).call[view.rows[events]], view.gpu.name[events]
    calls = Groups.by(call)
    # Only a call that has a like needs telling apart.
    tf32 = (calls.sum((alike.count_distinct(call) > 1)[alike.of_row]) > 0)[calls.of_row]
    tf32[tf32] = named(view.trace.names, names[tf32], is_tf32_kernel)
    of_call = calls.sum(np.where(per_step, scrambled(names), tf32))[calls.of_row]
    return np.where(per_step, Groups.by(of_call).of_row, of_call > 0)


def _cut(view: View) -> Mask:
    """Events of calls that the scope holds only part of, whose time must not be set against a whole call's work."""
    gpu, call = view.trace.gpu, costed_ops(view.trace).call
    if view.gpu is gpu:
        return np.zeros(len(view), np.bool_)
    here = (gpu.device == view.device_id) & ~gpu.early
    whole = np.bincount(call[here], (gpu.end - gpu.start)[here], minlength=len(gpu))
    inside = np.bincount(call[view.rows], view.durations, minlength=len(whole))
    cut: Mask = (inside < whole)[call[view.rows]]
    return cut
