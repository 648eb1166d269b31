"""Builds the report on one run against another. Trace 1 is the trace, and trace 2 the reference."""

from collections import Counter

from tracelens_mcp.engine.analyses.compare.alignment import category_in, op_name
from tracelens_mcp.engine.analyses.compare.fairness import different_gpus, gpu_name
from tracelens_mcp.engine.analyses.compare.pair import RunPair, Side
from tracelens_mcp.engine.analyses.compare.summary import compare
from tracelens_mcp.engine.catalogue.categories import Category
from tracelens_mcp.engine.findings.ranking import Ranking
from tracelens_mcp.engine.findings.rule import SCORE_FLOOR_PCT
from tracelens_mcp.engine.outputs.plots.change import change_png
from tracelens_mcp.engine.outputs.report import appendix, standalone
from tracelens_mcp.engine.outputs.report.document import Picture, Report
from tracelens_mcp.engine.results.compare import Comparison, Verification
from tracelens_mcp.engine.results.idle_gaps import MEANINGS
from tracelens_mcp.engine.results.verification_text import verified_table
from tracelens_mcp.engine.runtime.text import (
    EMPTY_CELL,
    Markup,
    duration,
    milliseconds,
    percent,
    shorten,
    signed_duration,
    table,
)

_GAINS_NAMED = 3  # keeps them to one sentence of the summary


def comparative_report(pair: RunPair, ranking: Ranking, verification: Verification | None = None) -> Report:
    """Build the report on a ranking against a reference, and on the reference's plan if that was verified."""
    context, workload = ranking.context, ranking.context.workload
    name, reference_name = _names(pair)
    by_category = compare(pair, "category")
    little = f"by {SCORE_FLOOR_PCT:g}% of the time or more"
    opening = [" ".join([*ranking.headlines, *_summary(pair, ranking, by_category)])]
    opening += [verification.conclusion] if verification else []
    return Report(
        ranking=ranking,
        pair=pair,
        title=f"{appendix.model_name(context, workload)} - Comparative Analysis: {name} vs {reference_name}",
        summary=" ".join(opening),
        opening=opening,
        background=f"{standalone.describe_run(context, workload)} Each Difference below is trace 2, the reference, "
        "less trace 1.",
        metrics=_metrics(pair, name, reference_name),
        top_operations=_top_operations(pair, ranking),
        warnings=ranking.notices,
        draw=lambda: [Picture("change.png", "What changed from the reference to the trace", change_png(by_category))],
        model=appendix.model_facts(workload),
        hardware={**appendix.hardware_facts(context), "Trace 2 Platform": gpu_name(pair.reference) or "Unknown GPU"},
        facts=appendix.workload_facts(workload),
        blind_spots=[
            "What both runs do badly. Write the report without reference for that.",
            *appendix.blind_spots(context),
        ],
        verified=verified_table(verification.fixes) if verification else None,
        nothing_found={
            "compute": f"No category of kernels is slower than in the reference {little}.",
            "fusion": f"No fusion in the reference makes it faster {little}.",
            "system": f"Idle time, copies and communication do not exceed the reference's {little}.",
        },
    )


def _names(pair: RunPair) -> tuple[str, str]:
    """Name the two runs by the first thing that tells them apart."""
    ours, theirs = (side.facts for side in pair.sides)
    choices = (
        different_gpus(pair) or ("", ""),
        (ours.name, theirs.name),
        (f"rank {ours.scope.rank}", f"rank {theirs.scope.rank}"),
        (f"device {ours.scope.device}", f"device {theirs.scope.device}"),
        (_steps_name(ours.scope.steps), _steps_name(theirs.scope.steps)),
    )
    first, second = next(((one, other) for one, other in choices if one != other), ("trace", "reference"))
    return shorten(first, 50), shorten(second, 50)


def _steps_name(steps: str | None) -> str:
    return f"step {steps}" if steps else "all steps"


def _summary(pair: RunPair, ranking: Ranking, by_category: Comparison) -> list[str]:
    where = f", on {gpu_name(pair.reference)}" if different_gpus(pair) else ""
    sentences = [f"The reference is {shorten(pair.reference.facts.name, 80)}{where}."]
    wall_us = pair.trace.wall_us - pair.reference.wall_us
    idle_us = wall_us - (pair.trace.busy_us - pair.reference.busy_us)
    if pair.verdict != "same" and pair.idle_cause and 2 * idle_us * wall_us > wall_us**2:
        change = f"{signed_duration(idle_us)}{' per step' if pair.per_step else ''}"
        sentences.append(f"Most of the change is idle time ({change}) in which {MEANINGS[pair.idle_cause]}.")
    first = next(iter(ranking.findings), None)
    if first and first.finding.saving:
        saving_us = first.finding.saving.mid_us / pair.trace.divisor
        each = " per step" if pair.per_step else ""
        sentences.append(f"The largest saving is {first.id} ({first.finding.title}): {duration(saving_us)}{each}.")
    else:
        sentences.append(f"No part of the workload is slower than there by {SCORE_FLOOR_PCT:g}% of the time or more.")
    floor_us = SCORE_FLOOR_PCT / 100 * by_category.total_us
    gains = [row for row in by_category.rows if row.delta_us <= -floor_us and row.change != "same" and row.category]
    if gains:
        named = ", ".join(
            f"{Category(row.name).display_name} ({signed_duration(row.delta_us)})" for row in gains[:_GAINS_NAMED]
        )
        sentences.append(f"The trace spends less in {named}.")
    return sentences


def _compute_times(pair: RunPair, side: Side) -> dict[str, float]:
    """Sum one side's credited microseconds of computation by category, longest first."""
    times, category = Counter[str](), category_in(pair)
    for leaf in side.run.leaves():
        if Category(category(leaf)).is_compute:
            times[category(leaf)] += leaf.credited_ns
    return {name: side.us(time_ns) for name, time_ns in times.most_common()}


def _compute_share(times: dict[str, float], category: str) -> str:
    total = sum(times.values())
    return percent(100 * times.get(category, 0) / total if total else None)


def _metrics(pair: RunPair, trace_name: str, reference_name: str) -> Markup:
    unrecorded_us = {side.role: side.idle_by_cause().get("unrecorded_work", 0) for side in pair.sides}

    def shares(side: Side) -> dict[str, float]:
        compute_us, comm_us = side.us(side.facts.computation_ns), side.us(side.facts.exposed_comm_ns)
        idle_us = side.wall_us - side.busy_us - unrecorded_us[side.role]
        parts = {"Compute %": compute_us, "Idle %": idle_us, "Exposed Communication %": comm_us}
        parts["Exposed Copies %"] = max(0, side.busy_us - compute_us - comm_us)
        return {name: 100 * time_us / (side.busy_us + idle_us) for name, time_us in parts.items()}

    def top(side: Side) -> str:
        times = _compute_times(pair, side)
        return next((f"{Category(name).display_name} ({_compute_share(times, name)})" for name in times), EMPTY_CELL)

    def times(time_us: float, reference_us: float) -> list[str]:
        return [f"{milliseconds(each)} ms" for each in (time_us, reference_us, reference_us - time_us)]

    ours, theirs = map(shares, pair.sides)
    steps_ns = [side.facts.step_ns or 0 for side in pair.sides]
    rows = [
        ("Total Time", *times(pair.trace.wall_us, pair.reference.wall_us)),
        *([("Unrecorded Work", *times(*unrecorded_us.values()))] if any(unrecorded_us.values()) else []),
        *([("Step Time", *times(steps_ns[0] / 1000, steps_ns[1] / 1000))] if pair.compares_steps else []),
        *((name, *(f"{pct:z.2f}%" for pct in (ours[name], theirs[name], theirs[name] - ours[name]))) for name in ours),
        ("Top Bottleneck Category", *map(top, pair.sides), None),
    ]
    return table(["Metric", f"Trace 1 - ({trace_name})", f"Trace 2 - ({reference_name})", "Difference"], rows)


def _top_operations(pair: RunPair, ranking: Ranking) -> Markup:
    """Tabulate the categories with a compute finding by their saving, then the other large ones by their loss."""
    ours, theirs = (_compute_times(pair, side) for side in pair.sides)
    savings, category = standalone.category_savings(ranking), category_in(pair)
    signatures = {(category(leaf), op_name(leaf), leaf.shapes) for leaf in pair.trace.run.leaves()}
    ops = Counter(name for name, _, _ in signatures)
    floor_us = standalone.LISTED_CATEGORY_PCT / 100 * sum(ours.values())
    times = {name: (ours.get(name, 0.0), theirs.get(name, 0.0)) for name in {**ours, **theirs}}
    difference = {name: reference_us - time_us for name, (time_us, reference_us) in times.items()}
    listed = [name for name in times if name in savings or max(times[name]) >= floor_us]
    listed.sort(key=lambda name: (-sum(each.mid_us for each in savings.get(name, ())), difference[name]))
    rows = table(
        ["Rank", "Category", "Trace 1 Time (ms)", "Trace 2 Time (ms)", "% of Compute Time", "Ops", "Difference (ms)"],
        (
            (
                rank,
                Category(name).display_name,
                *map(milliseconds, times[name]),
                _compute_share(ours, name),
                str(ops[name]),
                milliseconds(difference[name]),
            )
            for rank, name in enumerate(listed, 1)
        ),
    )
    return standalone.with_row_markers(rows, [savings.get(name, []) for name in listed], ranking.context)
