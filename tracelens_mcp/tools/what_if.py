"""The `what_if` tool, which predicts what a change is worth end to end."""

from pydantic import Field, field_validator

from tracelens_mcp.engine.loading.workspace import Workspace
from tracelens_mcp.engine.results.projection import Projection
from tracelens_mcp.engine.results.what_if import Change, Dependencies, WhatIf
from tracelens_mcp.engine.runtime.text import duration, escape, percent, size, table
from tracelens_mcp.tools.framework.definition import Tool
from tracelens_mcp.tools.framework.rankings import RankingArguments
from tracelens_mcp.tools.framework.scoping import named_arch

MAX_CHANGES = 20  # each change is also replayed alone, so this bounds the time of a call
# The saving without the host is told when it is larger by this share of the baseline. A judgement: less is noise.
_MIN_HOST_LIMITED_SHARE = 0.01
_LIMITS = {
    None: "idle time of a cause that the trace does not show takes most of",
    "host": "the host limits",
    "compute": "arithmetic limits",
    "memory_bandwidth": "memory bandwidth limits",
    "communication": "communication limits",
    "copies": "copies limit",
}


class WhatIfArguments(RankingArguments):
    """The arguments of `what_if`."""

    changes: list[Change] = Field(default_factory=list, max_length=MAX_CHANGES)
    """Applied together, such as [{"category": "gemm", "speedup": 2}]. With none, gives the critical path."""

    @field_validator("changes")
    @classmethod
    def _has_one_gpu_and_batch(cls, changes: list[Change]) -> list[Change]:
        if sum(bool(each.gpu) for each in changes) > 1 or sum(bool(each.batch_scale) for each in changes) > 1:
            raise ValueError("give at most one gpu and one batch_scale, and call again for another")
        return changes


def run(arguments: WhatIfArguments, workspace: Workspace) -> WhatIf:
    """Replay the scope with the changes. Findings are ranked only if a change names one."""
    from tracelens_mcp.engine.analyses.what_if import what_if

    changes, arch = arguments.changes, arguments.given_arch(workspace)
    target = named_arch(next((change.gpu for change in changes if change.gpu), None), workspace)
    if not any(change.finding for change in changes):
        return what_if(arguments.open_view(workspace), changes, None, arch, target)

    from tracelens_mcp.engine.findings.listing import fixes_for

    ranking, _ = arguments.ranking(workspace)
    return what_if(ranking.context.view, changes, fixes_for(ranking, changes), arch, target)


def render(result: WhatIf) -> str:
    """Write the prediction, the critical path and the assumptions as Markdown."""
    if result.dependencies is None:
        return f"There is no GPU work to replay on {result.scope.describe()}."
    if result.changes:
        rows = (
            (row.change, row.count, row.work_saved_us, row.saving_us, row.predicted_step_us) for row in result.changes
        )
        parts = [
            _step_prediction(result),
            *([_projection(result.projection, result.unprofiled_step_us is not None)] if result.projection else []),
            _timeline_prediction(result),
            table(("change", "count", "work_saved_us", "saving_us (alone)", "predicted_step_us (alone)"), rows),
        ]
    else:
        parts = [f"Critical path of {result.scope.describe()}: {duration(result.baseline_us)}, with no change."]
    path = ((row.category, row.before_us, row.after_us) for row in result.critical_path)
    parts.append(table(("critical path", "before_us", "after_us"), path))
    parts.append("\n".join([_dependencies(result.dependencies), *(f"- {escape(each)}" for each in result.assumptions)]))
    return "\n\n".join(parts)


def _step_prediction(result: WhatIf) -> str:
    text = (
        f"Replay of {result.scope.describe()}: a step of {duration(result.step_us or 0)} would take "
        f"{duration(result.predicted_step_us or 0)} in a second recording "
        f"(likely {duration(result.low_step_us or 0)} to {duration(result.high_step_us or 0)})."
    )
    if result.unprofiled_step_us is not None and result.predicted_unprofiled_step_us is not None:
        before, after = duration(result.unprofiled_step_us), duration(result.predicted_unprofiled_step_us)
        text += f" Without the profiler, {before} would become {after}."
    if result.warm_step_us is not None and result.predicted_warm_step_us is not None:
        before, after = duration(result.warm_step_us), duration(result.predicted_warm_step_us)
        text += f" Without its warm-up, which later steps do not have, {before} would become {after}."
    return text


def _projection(run: Projection, is_unprofiled: bool) -> str:
    where = f"On {escape(run.gpu)}" if run.gpu else "On this GPU"
    if run.batch_scale != 1:
        where += f" at {run.batch_scale:g}× the batch"
        if run.recorded_batch_size:
            where += f" ({run.batch_scale * run.recorded_batch_size:g}, from {run.recorded_batch_size})"
    if is_unprofiled:
        where += " and without the profiler"
    text = f"{where}, {_LIMITS[run.limited_by]} the step."
    if run.throughput_ratio is not None:
        rate = f", or {run.samples_per_s:,.1f} samples a second" if run.samples_per_s else ""
        text += f" Throughput is {run.throughput_ratio:.2f}× what it is now{rate}."
    text += f" {percent(run.modelled_pct)} of the GPU time is predicted from FLOPs and bytes"
    text += "." if run.modelled_pct == 100 else ", and the rest from its kernels' names."
    verdict = {True: "It fits", False: "It does not fit", None: "Whether it fits is unknown"}[run.fits]
    if run.peak_memory_bytes is not None:
        verdict += f": the peak is {size(run.peak_memory_bytes)}"
        verdict += f" of {size(run.memory_bytes)}" if run.memory_bytes else ""
    return f"{text}\n\n{verdict}. {run.fits_basis}"


def _timeline_prediction(result: WhatIf) -> str:
    verb = "saving" if result.saving_us >= 0 else "losing"
    text = (
        f"GPU timeline: {duration(result.baseline_us)} measured, {duration(result.predicted_us)} predicted, "
        f"{verb} {duration(abs(result.saving_us))} ({percent(abs(result.saving_pct or 0.0))})."
    )
    if result.saving_without_host_us - result.saving_us > _MIN_HOST_LIMITED_SHARE * result.baseline_us:
        text += f" Were the host never the limit, the saving would be {duration(result.saving_without_host_us)}."
    return text


def _dependencies(found: Dependencies) -> str:
    text = f"{found.edges:,} dependencies, {percent(found.inferred_pct)} inferred"
    if found.cross_stream_edges:
        text += f"; {found.cross_stream_edges:,} between streams, {percent(found.cross_stream_inferred_pct)} inferred"
    return text + (f". The launch queue filled at {found.queue_depth:,} launches." if found.queue_depth else ".")


TOOL = Tool(
    name="what_if",
    title="Predict a change",
    description="Predict what a fix is worth end to end: replays the run's dependencies with chosen kernels, ops, "
    "findings or the host sped up or removed, on another GPU, or at another batch size. "
    "Gives the new step time, also unprofiled, and the critical path.",
    toolset="explore",
    arguments=WhatIfArguments,
    positional=("trace",),
    result=WhatIf,
    run=run,
    render=render,
)
