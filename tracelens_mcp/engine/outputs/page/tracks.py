"""Builds the tracks of a timeline, keeping of each region as many events as it is allowed: the longest.

A span is no longer than those around it, so what is kept of the host is still a whole call tree, without its leaves.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracelens_mcp.engine.analyses.collectives.analysis import CollectiveAnalysis
from tracelens_mcp.engine.analyses.shared import owners
from tracelens_mcp.engine.analyses.shared.host_threads import launching_threads
from tracelens_mcp.engine.analyses.shared.idle_causes import idle_by_cause
from tracelens_mcp.engine.analyses.shared.op_calls import costed_ops
from tracelens_mcp.engine.analyses.shared.op_groups import op_groups_of
from tracelens_mcp.engine.analyses.shared.owners import Labelling
from tracelens_mcp.engine.analyses.shared.step_timing import state_of
from tracelens_mcp.engine.analyses.shared.typical_step import step_cycle
from tracelens_mcp.engine.catalogue.categories import Category
from tracelens_mcp.engine.catalogue.kernels import brief_kernel
from tracelens_mcp.engine.costs.operands import describe_operands
from tracelens_mcp.engine.outputs.page.content import Lane, LeftOut, Links, Region, Swatch, Track
from tracelens_mcp.engine.outputs.plots import canvas
from tracelens_mcp.engine.runtime.text import duration, shorten, size
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View

_BINS = 2000  # of the time that is left out: one for each pixel of a wide screen
_BLOCK_EVENTS = 2**16  # looked at together, so that a region skips most of a long run and needs little memory
_MOST_SHAPES = 4000  # distinct sets of arguments are parsed one by one, and this many take some 50 ms
_SHAPES_WIDTH = 400  # a multi-tensor op lists hundreds of tensors; `inspect` has them all
_CAPTION_WIDTH = 120  # fills a box that is half as wide as a screen; the details have the whole name
_HOST_SWATCHES = {
    HostKind.ANNOTATION: Swatch("Annotation"),
    HostKind.FRAME: Swatch("Python frame"),
    HostKind.MODULE: Swatch("Module"),
    HostKind.OP: Swatch("Op"),
    HostKind.API: Swatch("API call"),
}
_RANK_SWATCHES = (
    Swatch(Category.COMMUNICATION.display_name, canvas.COMMUNICATION),
    Swatch("waiting for another rank", canvas.OTHER),
)


@dataclass(frozen=True, eq=False)
class Thinned:
    """The events that a timeline keeps."""

    kept: Mask
    in_full_detail: Mask
    """Those that lie in a region of which nothing is left out."""
    shortest_ns: list[int]


def thin(start: Ints, end: Ints, regions: Sequence[Region]) -> Thinned:
    """Keep the events of each region that its allowance has room for."""
    kept, in_full_detail = np.zeros((2, len(start)), np.bool_)
    firsts = np.arange(0, len(start), _BLOCK_EVENTS)
    block_start, block_end = np.minimum.reduceat(start, firsts), np.maximum.reduceat(end, firsts)
    shortest_ns = []
    for region in regions:
        near = firsts[(block_start <= region.end_ns) & (block_end >= region.start_ns)]
        rows, shortest = _longest_in(region, start, end, near)
        shortest_ns.append(shortest)
        kept[rows] = True
        if not shortest:
            in_full_detail[rows] = True
    return Thinned(kept, in_full_detail, shortest_ns)


def _longest_in(region: Region, start: Ints, end: Ints, blocks: Ints) -> tuple[Ints, int]:
    """Find the events that a region keeps, among the blocks that begin at these rows, and the length that they need."""
    rows, shortest_ns = np.zeros(0, np.int64), 0
    for first in blocks.tolist():
        own_start, own_end = start[first : first + _BLOCK_EVENTS], end[first : first + _BLOCK_EVENTS]
        passes = (own_start <= region.end_ns) & (own_end >= region.start_ns) & (own_end - own_start >= shortest_ns)
        rows = np.append(rows, first + np.flatnonzero(passes))
        if len(rows) > region.most_events * (1 if first == blocks[-1] else 2):
            lengths, excess = end[rows] - start[rows], len(rows) - region.most_events
            shortest_ns = int(np.partition(lengths, excess - 1)[excess - 1]) + 1
            rows = rows[lengths >= shortest_ns]
    return rows, shortest_ns


def steps_track(view: View, regions: Sequence[Region]) -> Track:
    """Build the track of the steps in scope, of which none is left out."""
    cycle = step_cycle(view)
    real = cycle.row != NONE
    rows, first_lane = cycle.row[real], np.zeros(np.count_nonzero(real), np.int64)
    numbers, lengths = view.trace.steps.number[rows], (cycle.end - cycle.start)[real]
    states = [state_of(view, row).replace("_", "-") for row in rows.tolist()]
    names = (
        f"Step {number} · {duration(length / 1000)}" + ("" if state == "steady" else f" · {state}")
        for number, length, state in zip(numbers.tolist(), lengths.tolist(), states, strict=True)
    )
    return Track(
        kind="steps",
        title="Steps",
        lanes=[Lane("steps")],
        lane=first_lane,
        start=cycle.start[real],
        duration=lengths,
        row=numbers,
        name=Labelling.of(names),
        swatches=[Swatch("Steady step"), Swatch("Step")],
        swatch=np.array([state != "steady" for state in states], np.int64),
        facts={"State": Labelling.of(states), "Kind": Labelling.of(cycle.kind[real].tolist())},
        shortest_ns=[0] * len(regions),
    )


def gpu_track(view: View, thinned: Thinned, colours: Mapping[str, str], flame_node: Ints) -> Track:
    """Build the track of the GPU's streams. `colours` are by category, and `flame_node` is each event's."""
    trace, groups, events = view.trace, op_groups_of(view), np.flatnonzero(thinned.kept)
    gpu, streams = view.gpu.take(events), Groups.by(view.gpu.stream)
    swatches, swatch = _category_swatches(view, colours)
    labels = (trace.metadata.streams[stream] for stream in view.gpu.stream[streams.first].tolist())
    owner = owners.owner_rows(view)[events]
    # Shapes are those that the FLOPs were counted from. The op around a graph's launch says nothing of its kernels.
    shaped = costed_ops(trace).op[view.rows[events]]
    facts = {
        "Category": _relabelled(groups.categories.take(events), lambda label: Category(label).display_name),
        "Op": _names(trace, lookup(trace.host.name, owner)),
        "Shapes": _shapes(trace, lookup(trace.host.args, shaped), gpu.end - gpu.start),
        "Module": _relabelled(owners.by_module(view).take(events), lambda path: path.replace(owners.UNATTRIBUTED, "")),
        "Source": _names(trace, lookup(trace.host.name, gpu.source)),
        "Size": _labels(gpu.bytes, size),
    }
    names = _names(trace, gpu.name)
    device = view.device.name if view.device and view.device.name else ""
    return Track(
        kind="gpu",
        title=f"GPU {view.device_id} {shorten(device, 60)}".strip(),
        lanes=[Lane(f"stream {label}" if label.isdigit() else label, f"{trace.id_prefix}g") for label in labels],
        lane=streams.of_row[events],
        start=gpu.start,
        duration=gpu.end - gpu.start,
        row=view.rows[events],
        name=names,
        swatches=swatches,
        swatch=swatch[events],
        facts=facts,
        shortest_ns=thinned.shortest_ns,
        left_out=_left_out(view.gpu.start, view.gpu.end, streams.of_row, swatch, ~thinned.kept),
        links=Links(gpu.launch, gpu.op, groups.group_of_event[events], flame_node[events]),
        caption=_kernel_captions(names, facts["Op"], gpu.in_graph),
    )


def _kernel_captions(names: Labelling, ops: Labelling, in_graph: Mask) -> Labelling:
    """Put each kernel's op before its name, since a box has room for few letters and many kernels start alike."""
    brief = _relabelled(names, lambda name: brief_kernel(name, _CAPTION_WIDTH))

    def caption(event: int) -> str:
        namespace, _, op = ops.label(event).rpartition("::")
        return f"{op} · {brief.label(event)}" if namespace and not in_graph[event] else brief.label(event)

    return Labelling.by([brief.of_event, ops.of_event, in_graph], caption)


def with_transfers(colours: Mapping[str, str]) -> dict[str, str]:
    """Add the colours of communication and copies to those of the categories of computation."""
    return {**colours, Category.COMMUNICATION: canvas.COMMUNICATION, Category.MEMCPY: canvas.COPIES}


def _category_swatches(view: View, colours: Mapping[str, str]) -> tuple[list[Swatch], Ints]:
    """Give the swatches of the report's pictures, and each GPU event's."""
    coloured = with_transfers(colours)
    swatches = [Swatch(Category(category).display_name, colour) for category, colour in coloured.items()]
    categories, order = op_groups_of(view).categories, list(coloured)
    of_label = np.array([order.index(label) if label in order else len(order) for label in categories.labels], np.int64)
    return [*swatches, Swatch("remaining kernels", canvas.OTHER)], of_label[categories.of_event]


def idle_track(view: View, regions: Sequence[Region]) -> Track:
    """Build the track of the GPU's idle time, named by its cause."""
    parts = idle_by_cause(view)
    none = np.zeros(0, np.int64)
    start = np.concatenate([none, *(part.start for part in parts.values())])
    end = np.concatenate([none, *(part.end for part in parts.values())])
    cause = np.repeat(np.arange(len(parts)), [len(part) for part in parts.values()])
    thinned, only = thin(start, end, regions), np.zeros(len(start), np.int64)
    kept = np.flatnonzero(thinned.kept)
    kept = kept[np.argsort(start[kept])]
    return Track(
        kind="idle",
        title="Idle",
        lanes=[Lane("idle")],
        lane=only[kept],
        start=start[kept],
        duration=(end - start)[kept],
        row=only[kept],
        name=Labelling([f"idle: {each.replace('_', ' ')}" for each in parts], cause[kept]),
        swatches=[Swatch("The GPU is idle")],
        swatch=only[kept],
        facts={},
        shortest_ns=thinned.shortest_ns,
        left_out=_left_out(start, end, only, only, ~thinned.kept),
    )


def host_track(trace: Trace, regions: Sequence[Region], launches: Ints) -> Track:
    """Build the track of the host's threads. `launches` are kept with their callers, in whichever region they lie."""
    thinned = thin(trace.host.start, trace.host.end, regions)
    kept = thinned.kept
    while len(launches := launches[~lookup(kept, launches, True)]):
        kept[launches] = True
        launches = trace.host.parent[launches]
    rows = np.flatnonzero(kept & ~trace.host.captured)
    host = trace.host.take(rows)
    # The threads that launch work come first, and then the others by how much they do.
    bounds = np.searchsorted(trace.host.thread, np.arange(len(trace.metadata.threads) + 1, dtype=np.int32))
    busiest = np.argsort(-np.diff(bounds), kind="stable")
    threads = list(dict.fromkeys([*launching_threads(trace).tolist(), *busiest.tolist()]))
    return Track(
        kind="host",
        title="Host threads",
        lanes=[Lane(_thread_label(trace, thread), f"{trace.id_prefix}h") for thread in threads],
        lane=np.argsort(threads)[host.thread],
        start=host.start,
        duration=host.end - host.start,
        row=rows,
        name=_names(trace, host.name),
        swatches=[_HOST_SWATCHES[kind] for kind in HostKind],
        swatch=host.kind,
        facts={"Shapes": _shapes(trace, np.where(host.kind == HostKind.OP, host.args, NONE), host.end - host.start)},
        shortest_ns=thinned.shortest_ns,
    )


def _thread_label(trace: Trace, thread: int) -> str:
    label = trace.thread_label(thread)
    return f"thread {label}" if label.isdigit() else label


def ranks_track(collectives: CollectiveAnalysis, own_rank: int, regions: Sequence[Region]) -> Track:
    """Build a lane for each rank, on the clock of `own_rank`. A collective is its wait for the others, then its run."""
    matched, blame = collectives.matched, collectives.blame
    roles = {own_rank: "shown", blame.straggler: "late"}
    calls, ranks = matched.calls, list(matched.by_rank)
    kernels = np.flatnonzero(calls.first_in_kernel)
    waited = np.zeros(len(calls), np.int64)  # the operations of a batch share a kernel, and one of them has its wait
    by_kernel = Groups.by(calls.rank, calls.row)
    longest = by_kernel.heaviest(np.arange(len(calls)), matched.wait)[by_kernel.of_row]
    waited[kernels] = matched.wait[longest[kernels]]
    waiting = kernels[waited[kernels] > 0]

    call, is_wait = np.concatenate([waiting, kernels]), np.arange(len(waiting) + len(kernels)) < len(waiting)
    began, shift = calls.start[call] + waited[call], matched.shift_ns(own_rank)
    start, end = np.where(is_wait, calls.start[call], began) - shift, np.where(is_wait, began, calls.end[call]) - shift
    lane, thinned = np.searchsorted(ranks, calls.rank[call]), thin(start, end, regions)
    kept = np.flatnonzero(thinned.kept)
    kept = kept[np.lexsort((start[kept], lane[kept]))]
    shown, awaited = call[kept], np.where(is_wait, calls.rank[matched.awaited[longest[call]]], NONE)[kept]

    def name(event: int) -> str:
        collective = matched.message(shown[event]).collective
        return collective if awaited[event] == NONE else f"{collective}: waiting for rank {awaited[event]}"

    root_cause, is_blamed = np.full(len(shown), NONE), (awaited != NONE) & blame.for_a_late_rank[longest[shown]]
    root_cause[is_blamed] = blame.root_causes(matched.group[longest[shown]][is_blamed], awaited[is_blamed])
    root_cause[root_cause == awaited] = NONE

    def lane_of(rank: int) -> Lane:
        label = f"rank {rank} ({roles[rank]})" if rank in roles else f"rank {rank}"
        return Lane(label, f"{matched.by_rank[rank].id_prefix}g", stands_out=rank in roles)

    return Track(
        kind="ranks",
        title=f"Collectives of {len(ranks)} ranks",
        lanes=[lane_of(rank) for rank in ranks],
        lane=lane[kept],
        start=start[kept],
        duration=(end - start)[kept],
        row=calls.row[shown],
        name=Labelling.by([calls.message[shown], awaited], name),
        swatches=_RANK_SWATCHES,
        swatch=is_wait[kept].astype(np.int64),
        facts={
            "Root cause": _labels(root_cause, lambda rank: f"rank {rank}, at the end of the chain of waits"),
            "Size": _labels(matched.bytes[shown], size),
        },
        shortest_ns=thinned.shortest_ns,
        left_out=_left_out(start, end, lane, is_wait.astype(np.int64), ~thinned.kept & (start >= 0)),
    )


def _left_out(start: Ints, end: Ints, lane: Ints, swatch: Ints, dropped: Mask) -> LeftOut | None:
    """Sum the time of the dropped events by lane and bin, so that the page does not show it as empty."""
    if not dropped.any():
        return None
    start, lengths, lane, swatch = start[dropped], (end - start)[dropped], lane[dropped], swatch[dropped]
    bin_ns = max(int(start.max() - start.min()) // _BINS, int(lengths.max()), 1)
    bins = Groups.by(lane, start // bin_ns)
    first = bins.first
    return LeftOut(
        bin_ns, lane[first], start[first] // bin_ns * bin_ns, bins.sum(lengths), swatch[bins.heaviest(swatch, lengths)]
    )


def _labels(values: Ints, label_of: Callable[[int], str]) -> Labelling:
    """Label each value, calling `label_of` once for each distinct one. NONE gets an empty label."""
    return Labelling.by([values], lambda event: "" if values.item(event) < 0 else label_of(values.item(event)))


def _names(trace: Trace, names: Ints) -> Labelling:
    return _labels(names, trace.names.__getitem__)


def _relabelled(labelling: Labelling, label_of: Callable[[str], str]) -> Labelling:
    return _labels(labelling.of_event, lambda label: label_of(labelling.labels[label]))


def _shapes(trace: Trace, args: Ints, lengths: Ints) -> Labelling:
    """Describe the tensors in each event's arguments, as far as the arguments that take the most time."""
    alike = Groups.by(args)
    is_described = np.argsort(np.argsort(-alike.sum(lengths))) < _MOST_SHAPES
    described = np.where(is_described[alike.of_row], args, NONE)
    return _labels(described, lambda blob: shorten(", ".join(describe_operands(trace.blob(blob))), _SHAPES_WIDTH))
