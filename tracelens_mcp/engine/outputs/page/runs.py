"""Builds one run's part of the page: its timeline, its ops and its flame graph."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from tracelens_mcp.engine.analyses.collectives.analysis import collective_analysis
from tracelens_mcp.engine.analyses.shared import owners
from tracelens_mcp.engine.analyses.shared.op_groups import OpGroup, op_groups_of
from tracelens_mcp.engine.analyses.shared.roofline_rows import WHY_ABOVE_ROOFLINE, roofline_row, why_unmodelled
from tracelens_mcp.engine.analyses.shared.timeline import credited_ns
from tracelens_mcp.engine.analyses.shared.typical_step import step_cycle
from tracelens_mcp.engine.catalogue.categories import Category
from tracelens_mcp.engine.findings.ledger import Claim
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.outputs.page import places, tracks
from tracelens_mcp.engine.outputs.page.content import Claimed, FlameNode, OpRow, Period, Region, Roofs, Run, Timeline
from tracelens_mcp.engine.outputs.plots import canvas
from tracelens_mcp.engine.runtime.text import NAME_WIDTH, shorten
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.intervals import Intervals
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.tables import HostKind, Interner
from tracelens_mcp.engine.trace.view import View

_MOST_OPS = 1000  # each is costed one by one; a job with more has dynamic shapes, and the rest are short
_MOST_ROOFS = 3  # as in the report's picture
_MOST_INSTANCES = 12  # each adds to the page, and later findings mostly lie in the typical step
_MOST_MODULE_LEVELS = 24  # deeper than real models nest, so that a recursive one cannot make the graph endless


@dataclass(frozen=True)
class Allowance:
    """How many events of a track a page holds. A host event takes about five bytes."""

    whole: int
    """A run with no more events than this is held whole."""
    overview: int
    """Of a larger run as a whole."""
    detail: int
    """Of its typical step and of its slowest; in the App, of the period in sight."""
    gpu_detail: int
    """The same for the tracks other than the host's, whose events have more to say and take twice the room."""
    instance: int
    """Around each finding's typical instance."""


FILE_ALLOWANCE = Allowance(whole=220_000, overview=30_000, detail=300_000, gpu_detail=60_000, instance=10_000)
"""Keeps a usual file under 2 MB, and that of a run whose steps fill their allowance under 8 MB."""
APP_ALLOWANCE = Allowance(whole=30_000, overview=10_000, detail=30_000, gpu_detail=10_000, instance=1_000)
"""Keeps a reply well under the 1 MB that Claude Desktop takes."""


@dataclass(frozen=True, eq=False)
class RunSource:
    """A run to show, with what the page needs to know of it."""

    label: str
    job: Job
    view: View
    arch: Arch | None
    colours: Mapping[str, str]
    """By category. Both runs of a comparison have the same."""
    claims: Mapping[str, Claim] = field(default_factory=dict)
    """By the finding's id."""
    offset_ns: int = 0


def run_of(source: RunSource, timeline: Timeline) -> Run:
    """Build a run around its timeline."""
    view, groups = source.view, op_groups_of(source.view).groups
    longest = groups.at(range(min(len(groups), _MOST_OPS)))
    return Run(
        label=source.label,
        span=places.whole_period(view),
        typical=places.step_period(view, places.typical_step(view)),
        offset_ns=source.offset_ns,
        timeline=timeline,
        ops=[_op_row(source, group) for group in longest],
        op_count=len(groups),
        busy_us=float(credited_ns(view).sum()) / 1000,
        roofs=_roofs(source.arch, longest) if source.arch else None,
        flame=_flame_nodes(view, source.colours),
        has_modules=bool((view.gpu.module >= 0).any()),
    )


def timeline_of(source: RunSource, allowance: Allowance, in_sight: Period | None = None) -> Timeline:
    """Build a run's timeline, in detail for the period in sight or else for its typical and its slowest step."""
    view = source.view
    host_regions = _regions(source, allowance, in_sight)
    regions = [host_regions[0], *(_within(region, allowance.gpu_detail) for region in host_regions[1:])]
    on_gpu = tracks.thin(view.gpu.start, view.gpu.end, regions)
    built = [tracks.steps_track(view, regions)]
    if len(source.job.parts) > 1:
        collectives = collective_analysis(source.job, view.scope)
        built.append(tracks.ranks_track(collectives, view.trace.metadata.rank or 0, regions))
    if len(view):
        built.append(tracks.gpu_track(view, on_gpu, source.colours, _flame_tree(view).node_of_event))
        built.append(tracks.idle_track(view, regions))
    # Launches can lie far ahead of their kernels, outside the region. In a whole run they are the overview's.
    detailed = tracks.thin(view.gpu.start, view.gpu.end, regions[1:]).in_full_detail
    built.append(tracks.host_track(view.trace, host_regions, view.gpu.launch[detailed]))
    claims = {name: _claimed(view, claim, on_gpu.kept, regions) for name, claim in source.claims.items()}
    return Timeline(regions, [track for track in built if len(track.start)], claims)


def _regions(source: RunSource, allowance: Allowance, in_sight: Period | None) -> list[Region]:
    view, whole = source.view, places.whole_period(source.view)
    if len(view.trace.host) + len(view) <= allowance.whole:
        return [Region(whole.start_ns, whole.end_ns, "", allowance.whole)]
    regions = [Region(whole.start_ns, whole.end_ns, "", allowance.overview)]
    if in_sight:
        start_ns, end_ns = in_sight.start_ns - source.offset_ns, in_sight.end_ns - source.offset_ns
        regions.append(Region(start_ns, end_ns, "", allowance.detail))
    else:
        regions += _step_regions(view, allowance.detail)
    instances = filter(None, (places.instance_of(view, claim) for claim in source.claims.values()))
    around = [Region(each.start_ns, each.end_ns, "", allowance.instance) for each in instances]
    return regions + around[:_MOST_INSTANCES]


def _within(region: Region, most_events: int) -> Region:
    return replace(region, most_events=min(region.most_events, most_events))


def _step_regions(view: View, most_events: int) -> list[Region]:
    """Make the regions of the typical step and of the slowest, which may be the same step."""
    regions: list[Region] = []
    for position, role in {places.slowest_step(view): "slowest", places.typical_step(view): "typical"}.items():
        period, row = places.step_period(view, position), NONE if position is None else step_cycle(view).row[position]
        label = "the whole step" if row == NONE else f"step {view.trace.steps.number[row]} ({role})"
        regions.insert(0, Region(period.start_ns, period.end_ns, label, most_events))
    return regions


def _claimed(view: View, claim: Claim, kept: Mask, regions: Sequence[Region]) -> Claimed:
    gaps = claim.idle or Intervals.between(0, 0)
    shown = tracks.thin(gaps.start, gaps.end, regions).kept
    rows = np.sort(view.rows[claim.events[kept[claim.events]]])
    return Claimed(rows, gaps.start[shown], (gaps.end - gaps.start)[shown])


def _op_row(source: RunSource, group: OpGroup) -> OpRow:
    row = roofline_row(source.view, group, source.arch, predicted=False)
    return OpRow(
        **{name: getattr(row, name) for name in OpRow.__annotations__ if name in type(row).model_fields},
        colour=source.colours.get(group.category, canvas.OTHER),
        caveat=_caveat(source, group, row.efficiency_pct),
    )


def _caveat(source: RunSource, group: OpGroup, efficiency_pct: float | None) -> str | None:
    """Say why an op has no efficiency, and what would give it one, or how it can have one over 100%."""
    if efficiency_pct is not None:
        return WHY_ABOVE_ROOFLINE.replace("`", "") if efficiency_pct > 100 else None
    if group.cost:
        return group.cost.unrated or (None if source.arch else "the GPU is not known. Pass arch.")
    if group.call:
        return why_unmodelled(group)
    if source.view.gpu.in_graph[group.events[0]]:
        return (
            "these kernels were replayed from a graph. Record the graph's capture with shapes, and pass it as capture."
        )
    return f"{why_unmodelled(group)} With torch.profiler, add ProfilerActivity.CPU and set record_shapes=True."


def _roofs(arch: Arch, groups: Sequence[OpGroup]) -> Roofs:
    """Give the ceilings of the types of arithmetic that take the most time. Types with one peak share a roof."""
    times = Counter[str]()
    for group in groups:
        if group.cost and group.cost.math and group.cost.flops:
            times[group.cost.math] += group.time_ns
    by_peak: dict[float, str] = {}
    for math, _ in times.most_common():
        if ceiling := arch.ceiling(math):
            by_peak.setdefault(ceiling.tflops, math)
    tflops = {math: peak for peak, math in list(by_peak.items())[:_MOST_ROOFS]}
    return Roofs(arch.name, arch.bandwidth_gb_per_s / 1000, tflops)


@dataclass(frozen=True, eq=False)
class _FlameTree:
    """The distinct paths from the root through module classes to an op."""

    nodes: list[tuple[int, str, str | None]]
    """Each node's parent and name, and for an op its category."""
    node_of_event: Ints


@memoised
def _flame_tree(view: View) -> _FlameTree:
    """Place each GPU event under its modules' classes, or under its category in a trace without modules."""
    classes, layer = owners.module_classes(view.trace), view.trace.layer(HostKind.MODULE)
    ops, categories = _longest_ops(view), op_groups_of(view).categories
    levels = [lookup(classes.of_event, rows) for rows in islice(layer.outwards(view.gpu.module), _MOST_MODULE_LEVELS)]
    paths = Groups.by(ops.of_event, categories.of_event, *levels)
    nodes = Interner[tuple[int, str, str | None]]()
    root, leaves = nodes[NONE, "All GPU work", None], []
    for event in paths.first.tolist():
        category, node = categories.label(event), root
        names = [classes.labels[code] for level in reversed(levels) if (code := level.item(event)) >= 0]
        for name in names or ["Outside any module" if levels else Category(category).display_name]:
            node = nodes[node, name, None]
        leaves.append(nodes[node, ops.label(event), category])
    return _FlameTree(list(nodes), np.array(leaves, np.int64)[paths.of_row])


def _longest_ops(view: View) -> owners.Labelling:
    """Label each GPU event with its op, and those of all but the longest ops alike."""
    ops = owners.by_op(view)
    longest = np.argsort(-np.bincount(ops.of_event, view.durations, len(ops.labels)), kind="stable")[:_MOST_OPS]
    code = np.where(np.isin(ops.of_event, longest), ops.of_event, len(ops.labels))
    return owners.Labelling([*ops.labels, "Other ops"], code)


def _flame_nodes(view: View, colours: Mapping[str, str]) -> list[FlameNode]:
    tree, coloured = _flame_tree(view), tracks.with_transfers(colours)
    times_us = (np.bincount(tree.node_of_event, credited_ns(view), len(tree.nodes)) / 1000).tolist()
    for node in range(len(times_us) - 1, 0, -1):
        times_us[tree.nodes[node][0]] += times_us[node]
    return [
        FlameNode(
            shorten(name, NAME_WIDTH), parent, round(time_us, 3), category and coloured.get(category, canvas.OTHER)
        )
        for (parent, name, category), time_us in zip(tree.nodes, times_us, strict=True)
    ]
