"""Builds the report on one run. The comparative report shares its description of the run and its row markers."""

from collections import defaultdict
from functools import partial

from tracelens_mcp.engine.analyses.collectives.matching import matched_collectives
from tracelens_mcp.engine.analyses.roofline import roofline
from tracelens_mcp.engine.analyses.shared.groupings import CategoryTime, compute_categories
from tracelens_mcp.engine.analyses.shared.idle_causes import unrecorded_work_us
from tracelens_mcp.engine.analyses.shared.memory_use import memory_curve
from tracelens_mcp.engine.analyses.shared.replay.step_time import unprofiled_step
from tracelens_mcp.engine.analyses.shared.timeline import breakdown_of
from tracelens_mcp.engine.analyses.shared.workload import Trait, Workload
from tracelens_mcp.engine.analyses.steps import steps
from tracelens_mcp.engine.analyses.top_ops import top_ops
from tracelens_mcp.engine.catalogue.categories import Category
from tracelens_mcp.engine.findings import summary
from tracelens_mcp.engine.findings.finding import Saving
from tracelens_mcp.engine.findings.memory import memory_with_findings
from tracelens_mcp.engine.findings.ranking import Ranking, rank_findings, ranked_view
from tracelens_mcp.engine.findings.rule import SCORE_FLOOR_PCT, RuleContext
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.outputs.plots.breakdown import breakdown_png, category_colours
from tracelens_mcp.engine.outputs.plots.heatmap import waits_png
from tracelens_mcp.engine.outputs.plots.memory import memory_png
from tracelens_mcp.engine.outputs.plots.roofline import MAX_POINTS, roofline_png
from tracelens_mcp.engine.outputs.plots.timeline import timeline_png
from tracelens_mcp.engine.outputs.report import appendix
from tracelens_mcp.engine.outputs.report.cards import score
from tracelens_mcp.engine.outputs.report.document import Picture, Report
from tracelens_mcp.engine.results.base import Page
from tracelens_mcp.engine.results.memory_text import findings_markdown, memory_summary
from tracelens_mcp.engine.runtime.text import (
    EMPTY_CELL,
    Markup,
    duration,
    escape,
    milliseconds,
    paragraphs,
    percent,
    plural,
    shorten,
    table,
)
from tracelens_mcp.engine.runtime.threads import working_ahead
from tracelens_mcp.engine.trace.arrays import distinct
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.scope import Scope
from tracelens_mcp.engine.trace.view import View

LISTED_CATEGORY_PCT = 1.0  # of compute time; a smaller category is listed only if it has a finding
_HOST_OPS_NAMED = 5  # keeps the summary to two sentences
_LEAST_SHOWN_PCT = 0.05  # less would be printed as 0.0%


def standalone_report(job: Job, scope: Scope, arch: Arch | None = None) -> Report:
    """Rank a job's findings, and build the report on them."""
    view = ranked_view(job, scope)
    needing_no_ranking = (unprofiled_step, memory_with_findings, _memory_picture, timeline_png, breakdown_png)
    with working_ahead(*(partial(part, view) for part in needing_no_ranking)):
        ranking = rank_findings(job, scope, arch)
    return _report_on(ranking)


def _report_on(ranking: Ranking) -> Report:
    context, workload = ranking.context, ranking.context.workload
    small = f"would save {SCORE_FLOOR_PCT:g}% of the time or more"
    no_work = None if len(context.view) else _without_gpu_work(context)
    return Report(
        ranking=ranking,
        title=f"{appendix.model_name(context, workload)} - {appendix.platform_name(context)} Standalone Analysis",
        summary=no_work or summary.conclusion(ranking),
        opening=[no_work] if no_work else summary.opening(ranking),
        background=_background(context),
        metrics=table(["Metric", "Value"], _metrics(context).items()),
        top_operations=_top_operations(ranking),
        warnings=[*context.view.notices, *ranking.notices],
        draw=partial(_pictures, context),
        model=appendix.model_facts(workload),
        hardware=appendix.hardware_facts(context),
        facts=appendix.workload_facts(workload),
        blind_spots=appendix.blind_spots(context),
        memory=_memory(context.view),
        nothing_found={
            "compute": f"No kernel was found whose tuning {small}.",
            "fusion": f"No fusion was found that {small}.",
            "system": f"No change to the host, copies or communication was found that {small}.",
        },
    )


def _memory(view: View) -> Markup | None:
    """Say what holds the peak of memory and what lowers it, if memory was recorded."""
    if (memory := memory_with_findings(view)) is None:
        return None
    return Markup(paragraphs(escape(memory_summary(memory)), findings_markdown(memory.findings)))


def _pictures(context: RuleContext) -> list[Picture]:
    """Draw the plots that the trace has the data for."""
    view = context.view
    rows = roofline(view, context.arch, Page(MAX_POINTS)).rows
    waits = (
        waits_png(matched_collectives(context.job, view.scope))
        if context.whole_job and view.gpu.communication.any()
        else None
    )
    drawn = (
        ("waits.png", "Which ranks wait, and when", waits),
        ("breakdown.png", "Where the GPU time went", breakdown_png(view)),
        ("timeline.png", "GPU activity over time", timeline_png(view) if len(view) else None),
        ("roofline.png", "Ops under the roofline", roofline_png(rows, context.arch, category_colours(view))),
        ("memory.png", "GPU memory over time", _memory_picture(view)),
    )
    return [Picture(file, caption, png) for file, caption, png in drawn if png]


@memoised
def _memory_picture(view: View) -> bytes | None:
    curve = memory_curve(view)
    return memory_png(curve) if curve else None


def _metrics(context: RuleContext) -> dict[str, str]:
    """List the shares of the steps' wall time, less any unrecorded work, under the names that consumers read."""
    view = context.view
    whole, categories = breakdown_of(view), compute_categories(view)
    unrecorded_us = unrecorded_work_us(view)
    recorded_us = context.total_us - unrecorded_us

    def share(time_us: float) -> str:
        return f"{100 * time_us / recorded_us:z.2f}%" if recorded_us else EMPTY_CELL

    top = categories[0] if whole.computation_us else None
    return {
        "Total Time": f"{milliseconds(context.total_us)} ms",
        **({"Unrecorded Work": f"{milliseconds(unrecorded_us)} ms"} if unrecorded_us else {}),
        "Compute %": share(whole.computation_us),
        "Idle %": share(recorded_us - whole.busy_us),
        "Exposed Communication %": share(whole.exposed_comm_us),
        "Exposed Copies %": share(whole.exposed_memcpy_us),
        "Top Bottleneck Category": f"{Category(top.category).display_name} ({_compute_share(view, top)})"
        if top
        else EMPTY_CELL,
    }


def _compute_share(view: View, category: CategoryTime) -> str:
    computation_us = breakdown_of(view).computation_us
    return percent(100 * category.time_us / computation_us if computation_us else None)


def category_savings(ranking: Ranking) -> dict[str, list[Saving]]:
    """Group the compute findings' savings by category."""
    savings = defaultdict(list)
    for ranked in ranking.findings:
        finding = ranked.finding
        if finding.tier == "compute" and finding.saving and finding.category:
            savings[finding.category].append(finding.saving)
    return dict(savings)


def with_row_markers(rows: Markup, savings: list[list[Saving]], context: RuleContext) -> Markup:
    """Add to each row of a Top Operations table the marker with that row's scores."""
    heading, rule, *lines = rows.split("\n")
    for index, own in enumerate(savings):
        low = score(context.share_pct(sum(saving.low_us for saving in own)) if own else None)
        high = score(context.share_pct(sum(saving.high_us for saving in own)) if own else None)
        lines[index] += f" <!-- top-ops-row low={low} high={high} -->"
    return Markup("\n".join([heading, rule, *lines]))


def _top_operations(ranking: Ranking) -> Markup:
    """Tabulate the categories with a compute finding by their saving, then the other large ones by time."""
    view, savings = ranking.context.view, category_savings(ranking)
    floor_us = LISTED_CATEGORY_PCT / 100 * breakdown_of(view).computation_us
    listed = [each for each in compute_categories(view) if each.category in savings or each.time_us >= floor_us]
    listed.sort(key=lambda each: -sum(saving.mid_us for saving in savings.get(each.category, ())))
    rows = table(
        ["Rank", "Category", "Time (ms)", "% of Compute Time", "Ops"],
        (
            (
                rank,
                Category(each.category).display_name,
                milliseconds(each.time_us),
                _compute_share(view, each),
                str(each.signatures),
            )
            for rank, each in enumerate(listed, 1)
        ),
    )
    return with_row_markers(rows, [savings.get(each.category, []) for each in listed], ranking.context)


def _rates(context: RuleContext) -> str | None:
    """Give the steady steps' throughput and MFU, as far as they are known."""
    view = context.view
    steady = steps(view, context.arch, Page(1)).steady if len(view.trace.steps) else None
    rates = []
    if steady and steady.tokens_per_s:
        rates.append(f"{steady.tokens_per_s:,.0f} tokens a second")
    if steady and (steady.mfu_pct or 0) >= _LEAST_SHOWN_PCT:
        is_wide = context.workload.lacks(Trait.HALF_PRECISION)  # MFU is usually quoted against the 16-bit peak
        ceiling = f", against the {appendix.precision(context.workload)} peak" if is_wide else ""
        rates.append(f"{percent(steady.mfu_pct)} MFU{ceiling}")
    return f"As recorded, it reaches {' and '.join(rates)}." if rates else None


def _background(context: RuleContext) -> str:
    """Say what ran, and what the report's times cover."""
    if not len(context.view):
        return "The table below shows only how long the recording is."
    covered = f"The times below are as recorded, and cover {_coverage(context)}."
    return " ".join(filter(None, (describe_run(context, context.workload), _rates(context), covered)))


def describe_run(context: RuleContext, workload: Workload) -> str:
    """Say in one sentence what ran, in which precision and on which GPU."""
    model, family = workload.model.name, workload.model.family
    if model and family and family != model.lower():
        subject: str | None = f"{model}, a {family},"
    else:
        subject = f"a {family}" if family else model
    what = f"{workload.mode or 'a run'} of {subject}" if subject else workload.mode or "GPU work"
    precision = f" in {appendix.precision(workload)}" if workload.dtypes else ""
    named = context.arch or (context.view.device and context.view.device.name)
    platform = appendix.platform_name(context) if named else "a GPU that it does not name"
    return f"{shorten(context.job.path.name, 80)} shows {what}{precision} on {platform}."


def _coverage(context: RuleContext) -> str:
    """Say which rank, device, steps and window the report covers."""
    view, covered = context.view, context.view.covered()
    counted = plural(count, "step") if (count := len(distinct(view.gpu.step))) else ""
    steps = f"step {covered.steps}" if covered.steps else counted
    is_cut = view.scope.start_us is not None or view.scope.end_us is not None
    window = f"{covered.start_us:,.1f} to {covered.end_us:,.1f} µs" if is_cut else ""
    device = f"device {covered.device}" if len(view.trace.busy_by_device()) > 1 else ""
    rank = "" if covered.rank is None else f"rank {covered.rank}"
    if context.whole_job:
        rank += f", the median of {len(context.job.parts)} ranks"
    when = " within ".join(filter(None, (steps, window))) or "the whole recording"
    where = " of ".join(filter(None, (device, rank)))
    return f"{when} on {where}" if where else when


def _without_gpu_work(context: RuleContext) -> str:
    if context.view.trace.busy_by_device():
        return "No GPU work lies in the chosen scope, so there is nothing to rank."
    rows = top_ops(context.view, "op", Page(_HOST_OPS_NAMED)).rows
    named = ", ".join(f"{shorten(row.name, 60)} ({duration(row.host_us)})" for row in rows)
    host = f" The host spent most of its own time in {named}." if rows else ""
    return f"{shorten(context.job.path.name, 80)} holds no GPU work, so there is nothing on a GPU to rank.{host}"
