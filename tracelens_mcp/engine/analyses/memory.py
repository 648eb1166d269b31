"""Answers `memory` for a trace or a snapshot: the peak, what holds it, what grows, and why memory ran out."""

from collections import Counter
from dataclasses import dataclass
from math import floor
from typing import NamedTuple, Self, cast

import numpy as np

from tracelens_mcp.engine.analyses.projection.batch import find_batch
from tracelens_mcp.engine.analyses.projection.fit import largest_batch, usable_bytes
from tracelens_mcp.engine.analyses.projection.work import recorded_work
from tracelens_mcp.engine.analyses.shared.host_sites import site_of
from tracelens_mcp.engine.analyses.shared.memory_kinds import Kind
from tracelens_mcp.engine.analyses.shared.memory_profile import MemoryProfile, snapshot_profile, trace_profile
from tracelens_mcp.engine.analyses.shared.memory_use import (
    MemoryCurve,
    device_memory_events,
    growth_notices,
    has_totals,
    keeps_growing,
    memory_notices,
)
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.results.base import ALL_ROWS, Page
from tracelens_mcp.engine.results.memory import (
    ChangeRow,
    HeldBy,
    HolderRow,
    KindName,
    KindRow,
    LargestBatch,
    Memory,
    OutOfMemory,
    OutOfMemoryCause,
)
from tracelens_mcp.engine.results.scope import Covered
from tracelens_mcp.engine.runtime.errors import Notice, TraceLensError
from tracelens_mcp.engine.runtime.text import NAME_WIDTH, shorten, shorten_frame, size
from tracelens_mcp.engine.trace.allocations import NO_SITE, Activity, FailedAllocation, Site, Snapshot
from tracelens_mcp.engine.trace.arrays import Groups, as_slice
from tracelens_mcp.engine.trace.columns import Mask
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.view import View

BEFORE_RECORDING = "allocated before recording"
NOTABLE_SHARE = 0.05  # of the allocated memory; a judgement of what is worth a change, or explains running out
_MOST_CHANGES = 6  # rows of growth or of difference, which share an answer with the holders
_WITHOUT_OP = {Activity.BACKWARD: "backward pass", Activity.OPTIMIZER: "optimizer step"}
_RECORD_HISTORY = "Call torch.cuda.memory._record_memory_history() before the model is built."
_NEXT_FOR_TRACE = "inspect with an example_id gives the allocating op's shapes and stack."
_NEXT_FOR_SNAPSHOT = "After a change, pass this snapshot as reference to see what it freed."


@dataclass(frozen=True, eq=False)
class MemoryRun:
    """One GPU's memory, with the view or the snapshot that it comes from."""

    profile: MemoryProfile
    view: View | None = None
    snapshot: Snapshot | None = None

    @classmethod
    def of_view(cls, view: View) -> Self:
        """Take a view's memory, or say how to record some."""
        if profile := trace_profile(view):
            return cls(profile, view=view)
        problem = "No GPU memory was allocated or freed in this scope. Widen it."
        if not len(device_memory_events(view)):
            problem = (
                "This trace has no memory events for this GPU. Record with torch.profiler and profile_memory=True, "
                "or pass a snapshot from torch.cuda.memory._dump_snapshot."
            )
        raise TraceLensError("not_available", problem)

    @classmethod
    def of_snapshot(cls, snapshot: Snapshot) -> Self:
        """Take a snapshot's memory."""
        return cls(snapshot_profile(snapshot), snapshot=snapshot)

    @property
    def curve(self) -> MemoryCurve:
        """The totals at each point in scope."""
        history, scope = self.profile.history, as_slice(self.profile.scope)
        return MemoryCurve(history.time_ns[scope], history.allocated[scope], history.reserved[scope])


class _Place(NamedTuple):
    name: str
    kind: KindName
    module: str | None = None
    source: str | None = None


def memory(view: View, page: Page = ALL_ROWS) -> Memory:
    """Describe the memory of a view."""
    return describe_memory(MemoryRun.of_view(view), page)


def describe_memory(
    run: MemoryRun,
    page: Page = ALL_ROWS,
    by: HeldBy = "op",
    gpu: Arch | None = None,
    reference: MemoryRun | None = None,
) -> Memory:
    """Find the peak in scope and what holds it. `gpu` is the one for which to give the largest batch."""
    profile, view, curve = run.profile, run.view, run.curve
    rows, growth, born = _holders(run, by), profile.growth, profile.blocks.born
    reserved = int(curve.reserved_bytes.max())
    peak_us, peak_step, peak_host = _moment_of_peak(run)
    uncertain_kinds = _uncertain_kinds(run)
    return Memory(
        peak_allocated_bytes=profile.peak_bytes,
        peak_reserved_bytes=reserved if reserved >= 0 else None,
        capacity_bytes=view.device.memory_bytes if view is not None and view.device else None,
        peak_us=peak_us,
        peak_step=peak_step,
        peak_host=peak_host,
        start_allocated_bytes=int(curve.allocated_bytes[0]),
        end_allocated_bytes=int(curve.allocated_bytes[-1]),
        growth_per_step_bytes=int(np.median(growth)) if len(growth) else None,
        allocation_count=int(np.isin(born, profile.scope[1:]).sum()),
        by_kind=[
            KindRow(
                kind=_name(kind),
                size_bytes=held,
                pct=100 * held / max(profile.peak_bytes, 1),
                may_be_more=kind in uncertain_kinds,
                delta_bytes=held - reference.profile.bytes_by_kind[kind] if reference else None,
            )
            for kind, held in profile.bytes_by_kind.items()
        ],
        growing=_growing(run, by),
        out_of_memory=_out_of_memory(run),
        largest_batch=_largest_batch(run, gpu),
        peak_delta_bytes=profile.peak_bytes - reference.profile.peak_bytes if reference else None,
        changes=_differences(_sizes(rows), _sizes(_holders(reference, by))) if reference else [],
        rows=page.of(rows),
        **page.fields(len(rows)),
        scope=view.covered() if view is not None else Covered(device=run.snapshot and run.snapshot.device),
        warnings=_trace_notices(view) if view is not None else _snapshot_notices(run),
        next=_NEXT_FOR_TRACE if view is not None else _NEXT_FOR_SNAPSHOT,
    )


def _name(kind: Kind) -> KindName:
    return cast("KindName", kind.name.lower())


def _uncertain_kinds(run: MemoryRun) -> set[Kind]:
    """List the kinds that may hide in memory whose purpose is unknown, or that the trace does not show at all."""
    profile = run.profile
    is_unseen = run.view is not None and not has_totals(run.view)
    if not is_unseen and profile.bytes_by_kind[Kind.UNKNOWN] <= NOTABLE_SHARE * profile.peak_bytes:
        return set()
    if len(profile.history) == 1:
        return set(Kind) - {Kind.UNKNOWN}
    lasting = {Kind.PARAMETERS, Kind.GRADIENTS, Kind.OPTIMIZER_STATE} if profile.trains else {Kind.PARAMETERS}
    return lasting | {Kind.UNKNOWN} if is_unseen else lasting


def _moment_of_peak(run: MemoryRun) -> tuple[float | None, int | None, str | None]:
    """Give the time and the step of the peak, and what the host ran then."""
    history, peak, view = run.profile.history, run.profile.peak, run.view
    if view is None:
        made = history.blocks.site[(history.blocks.born == peak) & (peak > 0)]
        time_us = int(history.time_ns[peak]) / 1000 if run.snapshot and run.snapshot.has_times else None
        return time_us, None, _described(history.sites[made[0]]) if len(made) else None
    trace, thread = view.trace, device_memory_events(view).thread[[max(peak - 1, 0)]]
    moment = np.maximum(history.time_ns[[peak]], view.host_time.start[0])
    step, span = int(trace.steps.at(moment)[0]), int(trace.layer(HostKind.OP).enclosing(thread, moment, moment)[0])
    host = site_of(trace, span).describe() if span >= 0 else None
    return int(moment[0]) / 1000, int(trace.steps.number[step]) if step >= 0 else None, host


def _described(site: Site) -> str | None:
    return " > ".join(filter(None, (site.source and shorten_frame(site.source), site.op and shorten(site.op)))) or None


def _place(site: Site, kind: Kind, is_older: bool, by: HeldBy, no_op: str) -> _Place:
    module, source = site.module and shorten(site.module), site.source and shorten_frame(site.source, NAME_WIDTH)
    if is_older and site == Site():
        return _Place(BEFORE_RECORDING, _name(kind))
    if by == "module":
        return _Place(module or "outside any module", _name(kind), module)
    if by == "source":
        return _Place(source or "no source line", _name(kind), None, source)
    return _Place(shorten(site.op or _WITHOUT_OP.get(site.activity, no_op), NAME_WIDTH), _name(kind), module, source)


def _held(run: MemoryRun, chosen: Mask, by: HeldBy) -> list[HolderRow]:
    """Group blocks by their kind and the place that allocated them."""
    profile, rows = run.profile, dict[_Place, HolderRow]()
    blocks, kind = profile.blocks.take(chosen), profile.kind[chosen]
    no_op = "outside any op" if run.view is not None else "op not recorded"  # only C++ frames name a snapshot's ops
    groups = Groups.by(blocks.site, kind, blocks.born == 0)
    for first, count, held in zip(groups.first, groups.sizes().tolist(), groups.sum(blocks.size).tolist(), strict=True):
        site, op_row = int(blocks.site[first]), int(blocks.op_row[first])
        place = _place(profile.history.sites[site], Kind(kind[first]), not blocks.born[first], by, no_op)
        example = run.view.trace.host_id(op_row) if run.view is not None and op_row >= 0 else None
        row = rows.setdefault(place, HolderRow(**place._asdict(), size_bytes=0, pct=0, example_id=example))
        row.size_bytes += held
        row.count = None if run.view is not None and site == NO_SITE else (row.count or 0) + count
    return list(rows.values())


def _holders(run: MemoryRun, by: HeldBy) -> list[HolderRow]:
    """List what holds the peak, the largest first."""
    rows, total = _held(run, run.profile.at_peak, by), run.profile.peak_bytes
    if untracked := total - sum(row.size_bytes for row in rows):
        older = next((row for row in rows if (row.name, row.kind) == (BEFORE_RECORDING, "unknown")), None)
        if older is None:
            rows.append(older := HolderRow(name=BEFORE_RECORDING, kind="unknown", size_bytes=0, pct=0))
        older.size_bytes += untracked
    for row in rows:
        row.pct = round(100 * row.size_bytes / max(total, 1), 2)
    return sorted(rows, key=lambda row: -row.size_bytes)


def _sizes(rows: list[HolderRow]) -> Counter[_Place]:
    return Counter({_Place(row.name, row.kind, row.module, row.source): row.size_bytes for row in rows})


def _differences(now: Counter[_Place], before: Counter[_Place], steps: int = 1) -> list[ChangeRow]:
    deltas = {place: (now[place] - before[place]) // steps for place in {**now, **before}}
    largest = sorted(deltas, key=lambda place: -abs(deltas[place]))[:_MOST_CHANGES]
    return [ChangeRow(**place._asdict(), delta_bytes=deltas[place]) for place in largest if deltas[place]]


def _growing(run: MemoryRun, by: HeldBy) -> list[ChangeRow]:
    """List the places that hold more at the last step's end than at the first's."""
    profile, ends = run.profile, run.profile.step_ends
    if not keeps_growing(profile.growth, profile.peak_bytes):
        return []
    last, first = (_sizes(_held(run, profile.blocks.live_at(end), by)) for end in ends.at[[-1, 0]])
    return _differences(last - first, Counter(), int(ends.step[-1] - ends.step[0]))


def _out_of_memory(run: MemoryRun) -> OutOfMemory | None:
    """Explain the last failed request."""
    profile, history = run.profile, run.profile.history
    if not profile.failures:
        return None
    failure = profile.failures[-1]
    allocated, reserved = int(history.allocated[failure.point]), int(history.reserved[failure.point])
    cached, where = max(reserved - allocated, 0), _described(history.sites[failure.site])
    facts = f"A request for {size(failure.size)} ran out of memory{f' at {where}' if where else ''}, with "
    facts += f"{size(allocated)} allocated, {size(cached)} more reserved"
    facts += "." if failure.device_free is None else f" and {size(failure.device_free)} free on the GPU."
    cause, reason = _cause_of(failure, run, allocated, cached)
    return OutOfMemory(
        cause=cause,
        explanation=f"{facts} {reason}",
        requested_bytes=failure.size,
        device_free_bytes=failure.device_free,
        allocated_bytes=allocated,
        reserved_bytes=reserved if reserved >= 0 else None,
        where=where,
        count=len(profile.failures),
    )


def _cause_of(failure: FailedAllocation, run: MemoryRun, allocated: int, cached: int) -> tuple[OutOfMemoryCause, str]:
    """Name the cause of a failure, with the reason. The allocator has by then released every wholly free segment."""
    profile, ends, free = run.profile, run.profile.step_ends, failure.device_free or 0
    if keeps_growing(profile.growth, allocated):
        grown = int(np.ptp(profile.history.allocated[ends.at]))
        if grown >= min(failure.size, NOTABLE_SHARE * allocated):
            return "leak", f"Memory grew in every step, by {size(grown)} over the last {np.ptp(ends.step)}."
    if failure.size <= free:
        return "size", "The GPU had that much, so look for a cap such as set_per_process_memory_fraction."
    in_pools = min(run.snapshot.idle_pool_bytes, cached) if run.snapshot else 0
    in_pieces = cached - in_pools
    if failure.size <= in_pieces + free and in_pieces >= NOTABLE_SHARE * allocated:
        return "fragmentation", "Enough was unused, but in pieces that the request could not use."
    if in_pools >= NOTABLE_SHARE * allocated:
        return "size", f"Private pools, such as those of graphs, keep {size(in_pools)} of that reserve to themselves."
    return "size", "The tensors need more than the GPU has left for this process."


def _largest_batch(run: MemoryRun, gpu: Arch | None) -> LargestBatch:
    """Find the largest batch on `gpu`, or else on the GPU that a trace was recorded on."""
    view = run.view
    device = view.device if view is not None and not gpu else None
    capacity = usable_bytes(gpu, device)
    scale, basis = largest_batch(run.profile, capacity)
    recorded = find_batch(view, recorded_work(view)).size if view is not None and len(view) else None
    return LargestBatch(
        batch_scale=scale,
        batch_size=floor(scale * recorded) if scale is not None and recorded else None,
        recorded_batch_size=recorded,
        gpu=gpu.name if gpu else device and device.name,
        capacity_bytes=capacity,
        basis=basis,
    )


def _trace_notices(view: View) -> list[Notice]:
    notices = [*view.notices, *memory_notices(view)]
    if not has_totals(view):
        message = (
            "This profiler recorded no totals or addresses. Figures leave out what stayed allocated from before the "
            "trace, such as the weights, and frees are matched to allocations by size."
        )
        notices.append(Notice("memory_without_totals", message))
    return notices


def _snapshot_notices(run: MemoryRun) -> list[Notice]:
    profile, snapshot = run.profile, run.snapshot
    notices = growth_notices(profile.growth, profile.peak_bytes)
    without_stacks = profile.at_peak & (profile.blocks.site == NO_SITE) & (profile.kind == Kind.UNKNOWN)
    if len(profile.history) == 1:
        message = "The snapshot has no history, so it shows the moment when it was taken, which may not be the peak."
        notices.append(Notice("no_history", f"{message} {_RECORD_HISTORY}"))
    elif (unknown := int(profile.blocks.size[without_stacks].sum())) > NOTABLE_SHARE * profile.peak_bytes:
        notices.append(Notice("no_stacks", f"The purpose of {size(unknown)} cannot be told. {_RECORD_HISTORY}"))
    if snapshot and snapshot.pool_bytes:
        message = (
            f"Private pools, such as those of graphs, reserve {size(snapshot.pool_bytes)}. Of that, "
            f"{size(snapshot.idle_pool_bytes)} holds no tensor, but nothing outside the pools can use it."
        )
        notices.append(Notice("private_pools", message))
    return notices
