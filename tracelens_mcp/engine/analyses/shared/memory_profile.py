"""Profiles the memory of a trace or a snapshot: its peak by kind, its steps, and what grows with the batch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracelens_mcp.engine.analyses.shared.allocations import ModelHints, allocation_history, model_hints
from tracelens_mcp.engine.analyses.shared.memory_kinds import BACKWARD_ACTIVITIES, BlockKinds, Kind
from tracelens_mcp.engine.analyses.shared.memory_use import (
    MIN_GROWTH_STEPS,
    StepEnds,
    has_totals,
    memory_events_in_scope,
    steady_step_ends,
)
from tracelens_mcp.engine.analyses.shared.workload import Trait, Workload
from tracelens_mcp.engine.trace.allocations import AllocationHistory, Blocks, FailedAllocation, Snapshot
from tracelens_mcp.engine.trace.arrays import as_slice
from tracelens_mcp.engine.trace.columns import Ints, Mask
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.view import View

# Of the GPU time or of the peak. A judgement: less than this in graphs leaves the peak about right.
_NOTABLE_GRAPH_SHARE = 0.1
_GRAPHS_HIDE_MEMORY = "Graphs keep their tensors in private pools, where no allocation is seen. Record without graphs."
_SERVER_FILLS_MEMORY = (
    "A server fills the memory that it is given with its KV cache, so the peak does not tell what a batch needs. "
    "Its log gives the tokens that the cache holds."
)


@dataclass(frozen=True, eq=False)
class MemoryProfile:
    """An allocation history whose blocks have kinds, and the part of it that a question is about."""

    history: AllocationHistory
    kind: Ints
    grows_with_batch: Mask
    scope: Ints
    """The points in scope, starting with the one that the scope begins from."""
    step_ends: StepEnds
    trains: bool
    why_peak_misleads: str | None
    """Why the job may need much more or much less than the recorded peak, if it may."""
    evaluation_start: int | None = None
    """The point from which a snapshot of training only calls the model, with no backward pass."""

    @property
    def blocks(self) -> Blocks:
        """The history's blocks."""
        return self.history.blocks

    @property
    def failures(self) -> list[FailedAllocation]:
        """The requests in scope that ran out of memory."""
        return [each for each in self.history.failures if self.scope[0] < each.point <= self.scope[-1]]

    @property
    def has_training_step(self) -> bool:
        """Whether the scope has a forward pass, and a backward pass after it."""
        born, born_in = self.blocks.born, self.history.born_in()
        in_scope = (born > self.scope[0]) & (born <= self.scope[-1])
        forward = born[in_scope & (self.kind == Kind.ACTIVATIONS)]
        backward = born[in_scope & np.isin(born_in, BACKWARD_ACTIVITIES)]
        return bool(len(forward) and len(backward) and forward[0] < backward[-1])

    @cached_property
    def peak(self) -> int:
        """The point in scope at which most is allocated."""
        points = np.roll(self.scope, -1)  # on a tie, an event in scope says more than the state before it
        return int(points[np.argmax(self.history.allocated[points])])

    @property
    def peak_bytes(self) -> int:
        """What is allocated at the peak."""
        return int(self.history.allocated[self.peak])

    @cached_property
    def at_peak(self) -> Mask:
        """The blocks that are live at the peak. If frees were lost, the oldest that do not fit into it are left out."""
        live = self.blocks.live_at(self.peak)
        fitting: Mask = np.cumsum((self.blocks.size * live)[::-1])[::-1] <= self.peak_bytes
        return live & fitting

    @cached_property
    def bytes_by_kind(self) -> dict[Kind, int]:
        """The peak, split by kind."""
        sizes = {kind: int(self.blocks.size[self.at_peak & (self.kind == kind)].sum()) for kind in Kind}
        sizes[Kind.UNKNOWN] += self.peak_bytes - sum(sizes.values())
        return sizes

    @property
    def growth(self) -> Ints:
        """The bytes that a step gains, from each steady step's end to the next."""
        return self.step_ends.growth(self.history.allocated)

    def curve(self, chosen: Mask) -> Ints:
        """Add up the chosen blocks at each point in scope."""
        return self.blocks.curve(len(self.history), self.blocks.size * chosen)[as_slice(self.scope)]

    @cached_property
    def batch_curve(self) -> Ints:
        """The bytes that grow with the batch, at each point in scope."""
        return self.curve(self.grows_with_batch)


@memoised
def trace_profile(view: View) -> MemoryProfile | None:
    """Profile the memory of a view, or return None if nothing was allocated or freed in its scope."""
    events = memory_events_in_scope(view)
    if not len(events):
        return None
    kinds = BlockKinds(allocation_history(view), model_hints(view.trace))
    history, kind, grows_with_batch = kinds.with_older_memory()
    ends = steady_step_ends(view)
    return MemoryProfile(
        history,
        kind,
        grows_with_batch,
        scope=np.append(events[0], events + 1),
        step_ends=ends._replace(at=ends.at + 1),  # the point after each event
        trains=kinds.trains,
        why_peak_misleads=_why_traced_peak_misleads(view),
    )


def _why_traced_peak_misleads(view: View) -> str | None:
    if not has_totals(view):
        return "The trace does not show what was allocated before it."
    if Workload(view).has(Trait.LLM_SERVER):
        return _SERVER_FILLS_MEMORY
    in_graphs = view.durations[view.gpu.in_graph].sum() > _NOTABLE_GRAPH_SHARE * view.durations.sum()
    return _GRAPHS_HIDE_MEMORY if in_graphs else None


def snapshot_profile(snapshot: Snapshot) -> MemoryProfile:
    """Profile the memory of a snapshot."""
    history = snapshot.history
    kinds = BlockKinds(history, ModelHints())
    evaluating = _evaluation_calls(history, kinds.pass_ends)
    if len(evaluating) >= MIN_GROWTH_STEPS:
        ends = evaluating - 1
    elif len(kinds.pass_ends):
        ends = kinds.pass_ends[~kinds.failed_passes]
    else:
        ends = _model_calls(history) - 1
    ends = _steady(ends, history, kinds.kind)
    return MemoryProfile(
        history,
        kinds.kind,
        kinds.grows_with_batch,
        scope=np.arange(len(history)),
        step_ends=StepEnds(ends, np.arange(len(ends))),
        trains=kinds.trains,
        why_peak_misleads=_why_snapshots_peak_misleads(snapshot),
        evaluation_start=int(evaluating[0]) if len(evaluating) else None,
    )


def _why_snapshots_peak_misleads(snapshot: Snapshot) -> str | None:
    if snapshot.is_llm_server:
        return _SERVER_FILLS_MEMORY
    if len(snapshot.history) == 1:
        return "The snapshot has no history, so its peak is not known."
    in_graphs = snapshot.idle_pool_bytes > _NOTABLE_GRAPH_SHARE * snapshot.history.allocated.max()
    return _GRAPHS_HIDE_MEMORY if in_graphs else None


def _steady(ends: Ints, history: AllocationHistory, kind: Ints) -> Ints:
    """Keep the ends of the steady steps, if there are enough to show growth.

    The first step is left out where it can be spared, and always if the optimizer's state is only allocated after it.
    """
    if len(ends) > MIN_GROWTH_STEPS:
        return ends[1:]
    if len(ends) < MIN_GROWTH_STEPS:
        return ends[:0]
    state = history.blocks.curve(len(history), history.blocks.size * (kind == Kind.OPTIMIZER_STATE))
    return ends[:0] if state[ends[1]] > state[ends[0]] else ends


def _evaluation_calls(history: AllocationHistory, pass_ends: Ints) -> Ints:
    """Find the model's calls after the last backward pass, if they are more than any training step made.

    A call begins with the model's first allocation. Evaluation calls the model from another line, which is ignored.
    """
    blocks, in_model = history.blocks, history.blocks_where(lambda site: site.modules)
    if not len(pass_ends) or not (later := in_model & (blocks.born > pass_ends[-1])).any():
        return pass_ends[:0]
    first = history.sites[blocks.site[later][0]]
    is_alike = history.blocks_where(lambda site: (site.source, site.modules[1:]) == (first.source, first.modules[1:]))
    is_alike &= in_model & (blocks.born > 0)
    in_a_step = np.diff(np.searchsorted(blocks.born[is_alike], pass_ends), prepend=0).max()
    calls: Ints = blocks.born[is_alike & later][:: max(in_a_step, 1)]
    return calls if in_a_step and len(calls) > 1 else calls[:0]


def _model_calls(history: AllocationHistory) -> Ints:
    """Find the points at which the model is called: those at which its rarest repeated allocation recurs.

    A model's layers repeat too, but the allocations before the first and after the last give those away.
    """
    blocks = history.blocks.take(history.blocks_where(lambda site: site.modules) & (history.blocks.born > 0))
    count = np.bincount(blocks.site)[blocks.site]
    if not (repeated := count >= MIN_GROWTH_STEPS).any():
        return blocks.born[:0]
    rarest = np.flatnonzero(repeated)[count[repeated].argmin()]
    starts: Ints = blocks.born[blocks.site == blocks.site[rarest]]
    set_up = blocks.born[~repeated]
    return starts if ((set_up > starts[0]) & (set_up < starts[1])).all() else starts[:0]
