"""What kernel names alone give: the repeating layer, and sequences worth fusing."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from tracelens_mcp.engine.analyses.fusion.kernel_runs import ASSUMPTION, KernelRun, kernel_runs
from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.analyses.repetition import repeating_layer
from tracelens_mcp.engine.analyses.workload import workload_of
from tracelens_mcp.engine.analyses.workload.op_calls import costed_ops
from tracelens_mcp.engine.costs.categories import display_name
from tracelens_mcp.engine.findings.finding import Case, DataTable, Evidence, Finding, Saving
from tracelens_mcp.engine.text import KERNEL_WIDTH, duration, percent, plural, shorten, shorten_frame
from tracelens_mcp.engine.trace.view import View

FUSED_SHARE = 0.75  # of the kernels' fixed cost, what is taken to go: some may not fuse
MOST_FINDINGS = 3  # these are guesses from names; fusion_candidates lists them all
CATEGORIES_NAMED = 4
KERNELS_LISTED = 16


def layer_remark(case: Case) -> Iterator[Finding]:
    view = case.view
    opless = costed_ops(view.trace).op[view.rows] < 0
    if 2 * view.durations[opless].sum() > view.durations.sum() and (layer := repeating_layer(view)):
        meaning = "layers or iterations" if layer.within == "trace" else "probably the model's layers"
        longest = max(layer.example.tolist(), key=lambda event: int(view.durations[event]))
        case.remarks.append(
            f"By their names, about {plural(len(layer.example), 'kernel')} repeat {layer.repeats:,} times in a "
            f"{layer.within} ({meaning}). One repeat takes {duration(layer.time_ns / 1000)}, and together they take "
            f"{percent(100 * layer.share)} of the {layer.within}'s kernel time; the longest kernel in one is "
            f"{shorten(view.trace.gpu_name(int(view.rows[longest])), 60)}."
        )
    yield from ()


def kernel_sequences(case: Case) -> Iterator[Finding]:
    runs = [run for run in kernel_runs(case.view) if run.time_ns]
    sequences = sorted((run for run in runs if run.pattern != "attention"), key=lambda run: -(run.saving_ns or 0))
    attention = [run for run in runs if run.pattern == "attention"]
    for run in attention[:MOST_FINDINGS] + sequences[:MOST_FINDINGS]:
        yield _finding(case, run)


def _counted(steps: Iterable[str]) -> Iterator[str]:
    """An op that launches several kernels in a row is named once."""
    for name, alike in groupby(steps):
        count = len(list(alike))
        yield name if count == 1 else f"{name} ({count} kernels)"


def _where(view: View, run: KernelRun) -> str:
    if any(run.ops):
        module, source = run.place(view)
        place = (f" in {shorten(module)}" if module else "") + (f" at {shorten_frame(source)}" if source else "")
        return f"They are {shorten(', '.join(_counted(run.steps)), 160)}{', starting' if place else ''}{place}."
    record = "Pass the graph's capture" if view.gpu.in_graph[run.example[0]] else "Record with torch.profiler"
    return f"{record} to see their ops, shapes and source lines."


def _finding(case: Case, run: KernelRun) -> Finding:
    view, time_us, is_attention = case.view, case.unclaimed_us(run.events), run.pattern == "attention"
    share = None if run.saving_ns is None else run.saving_ns / run.time_ns
    kinds = ", ".join(list(dict.fromkeys(map(display_name, run.categories)))[:CATEGORIES_NAMED])
    workload, events = workload_of(view), run.example.tolist()
    modelled = [unit >= 0 and workload.costs[unit] is not None for unit in workload.unit_of_event[events].tolist()]
    rows = [
        (shorten(kernel, KERNEL_WIDTH), category, int(view.durations[event]) / 1000, has_model)
        for kernel, category, event, has_model in zip(run.kernels, run.categories, events, modelled, strict=True)
    ]
    return Finding(
        tier="fusion",
        kind="unfused_attention" if is_attention else "kernel_sequence",
        category=run.category,
        title="GEMM, softmax, GEMM: probably unfused attention"
        if is_attention
        else f"{len(run.kernels)} short kernels in a row: {kinds}",
        insight=f"The same {len(run.kernels)} kernels ({kinds}) run back to back {run.count:,} times, "
        f"{duration(run.time_ns / run.count / 1000)} each time and {duration(time_us)} in all.",
        action=f"Replace them with {run.replacement}. {_where(view, run)}",
        time_us=time_us,
        saving=None if share is None else Saving(FUSED_SHARE * share * time_us, share * time_us),
        evidence=[Evidence("fusion_candidates", {"pattern": run.pattern}), Evidence("top_ops", {"by": "kernel"})],
        identification="Kernels that follow each other on one stream again and again, matched by name and duration.",
        data=DataTable(("Kernel", "Type", "Duration (us)", "Perf model"), rows[:KERNELS_LISTED]),
        remedy=None if share is None else Remedy(run.events, 1 - FUSED_SHARE * share),
        events=run.events,
        caveat="Matched by kernel name, which supports no estimate here."
        if share is None
        else f"{ASSUMPTION} As some may not fuse, this is {FUSED_SHARE:.0%} of the figure in fusion_candidates.",
        confidence="low",
        modelled_kernels=(sum(modelled), len(run.kernels)),
    )
