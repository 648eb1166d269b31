"""Words the conclusion of a ranking: what a step takes, what to change first, and what the plan is worth."""

from tracelens_mcp.engine.analyses.shared.groupings import compute_categories
from tracelens_mcp.engine.analyses.shared.replay.step_time import unprofiled_step
from tracelens_mcp.engine.analyses.shared.timeline import breakdown_of
from tracelens_mcp.engine.analyses.shared.typical_step import backlog, in_a_step_us, unrecorded_work
from tracelens_mcp.engine.analyses.shared.workload import Trait
from tracelens_mcp.engine.catalogue.categories import Category
from tracelens_mcp.engine.findings.fixes import settings
from tracelens_mcp.engine.findings.plan import PLAN_FLOOR_PCT, FixGroup
from tracelens_mcp.engine.findings.predictions import Prediction
from tracelens_mcp.engine.findings.ranking import Ranked, Ranking
from tracelens_mcp.engine.findings.rule import SCORE_FLOOR_PCT, RuleContext
from tracelens_mcp.engine.findings.shared import share_in_words
from tracelens_mcp.engine.runtime.text import duration, duration_beside, percent, sentence

SAME_STEP_SHARE = 0.01  # a profiler's cost under this share of a step is within the estimate's error
_CATEGORIES_NAMED = 2  # keeps the sentence on where the time goes to a line
_LARGE_UNKNOWN_PCT = 25  # a judgement of when work of unknown efficiency could outweigh the plan
_UNRECORDED_SHARE = 0.1  # of a step; a judgement of when missing GPU work makes the plan a partial one


def conclusion(ranking: Ranking) -> str:
    """Say in a few sentences what a step takes, what is wrong with the job as a whole, and what to do."""
    if not len(ranking.context.view):
        return "There is no GPU work in scope, so there is nothing to rank."
    return _only_start_up(ranking) or _joined(
        step_time(ranking), *ranking.headlines, verdict(ranking), _doubts(ranking)
    )


def opening(ranking: Ranking) -> list[str]:
    """Give the conclusion as short paragraphs, for a report that goes on with the plan and so words the changes."""
    if start_up := _only_start_up(ranking):
        return [start_up]
    if ranking.plan:
        subject, worth = _subject(ranking) if ranking.headlines else "it", _worth(ranking, ranking.plan[-1].after)
        outcome = f"The plan below should take {subject} to {worth}{_for_samples(ranking)}."
        besides = _joined(_open_question(ranking), _larger_and_unestimated(ranking), _doubts(ranking))
    else:
        outcome, besides = verdict(ranking), _doubts(ranking)
    first, *others = *ranking.headlines, outcome
    return list(filter(None, (_joined(step_time(ranking), first), *others, besides)))


def _joined(*sentences: str | None) -> str:
    return " ".join(filter(None, sentences))


def _only_start_up(ranking: Ranking) -> str | None:
    """Say that there is nothing to conclude, if the host's pauses outside the known warm-up are likely more of it."""
    context = ranking.context
    if ranking.plan or not any(each.finding.kind == "host_bound" and not each.after for each in ranking.findings):
        return None
    return (
        f"The recording is mostly start-up: the GPU works for {duration(breakdown_of(context.view).busy_us)} of its "
        f"{duration(context.total_us)}. That shows neither the time of a step nor what to change. Record a few "
        f"later steps{_schedule(context)}."
    )


def _doubts(ranking: Ranking) -> str:
    """Say what about the recording weakens the plan."""
    context, sentences = ranking.context, []
    if ranking.step.warm_step_us is not None:
        sentences.append(f"No warm step was recorded, so confirm these figures on later steps{_schedule(context)}.")
    unrecorded_us = in_a_step_us(context.view, unrecorded_work(context.view) - backlog(context.view))
    if unrecorded_us > _UNRECORDED_SHARE * ranking.step.step_us:
        sentences.append(
            f"The file lacks the GPU's work for {duration(unrecorded_us)} of {_subject(ranking)}, so nothing is "
            "advised for that time."
        )
    return _joined(*sentences)


def step_time(ranking: Ranking) -> str:
    """Say what a step takes in an ordinary run, which the plan starts from, and what it took as recorded."""
    step, subject = ranking.step, _subject(ranking).capitalize()
    recorded, real = duration(step.step_us), duration_beside(step.real_step_us, step.step_us)
    if step.warm_step_us is not None:
        left_out = "warm-up" if step.unprofiled_step_us is None else "warm-up and the profiler"
        return f"{subject} takes an estimated {real} without {left_out} ({recorded} as recorded)."
    if step.unprofiled_step_us is None:
        return f"{subject} takes {recorded} under the profiler."
    if abs(step.step_us - step.unprofiled_step_us) < SAME_STEP_SHARE * step.step_us:
        return f"{subject} takes {real}, which the profiler hardly changes."
    how = "a measured" if unprofiled_step(ranking.context.view).source == "stopwatch" else "an estimated"
    return f"{subject} takes {how} {real} without the profiler ({recorded} as recorded)."


def _schedule(context: RuleContext) -> str:
    """Say how to skip warm-up, if the user calls torch.profiler. A server calls it for them."""
    has_options = context.view.trace.metadata.capabilities.has_recording_options
    return f", with {settings.PROFILER_SCHEDULE}" if has_options and not context.workload.has(Trait.LLM_SERVER) else ""


def verdict(ranking: Ranking) -> str:
    """Say which change to make first and what the plan is worth, and what else deserves as much attention."""
    if ranking.plan:
        sentences = (_plan_in_brief(ranking), _open_question(ranking), _larger_and_unestimated(ranking))
    else:
        sentences = (_open_question(ranking) or _without_a_plan(ranking), _busy_time(ranking), _held_back_fix(ranking))
    return _joined(*sentences)


def _plan_in_brief(ranking: Ranking) -> str:
    first, last = ranking.plan[0], ranking.plan[-1]
    text = f"First, {_change(ranking, first)} That should take {_subject(ranking)} to {_worth(ranking, first.after)}"
    if last is not first:
        text += f", and the plan's {len(ranking.plan)} changes together to {_worth(ranking, last.after)}"
    return _joined(f"{text}{_for_samples(ranking)}.", first.prerequisite)


def _for_samples(ranking: Ranking) -> str:
    return ", for as many samples as now" if ranking.plan[-1].fix.is_per_sample else ""


def _open_question(ranking: Ranking) -> str | None:
    """Name a finding with no known fix that is worth more than the plan's first change, if there is one."""
    floor_pct = ranking.plan[0].step_saving_pct if ranking.plan else PLAN_FLOOR_PCT
    unfixed = [ranked for ranked in ranking.findings if ranked.finding.fix is None]
    largest = max(unfixed, key=lambda ranked: ranked.step_saving_pct or 0, default=None)
    if largest is None or (largest.step_saving_pct or 0) <= floor_pct:
        return None
    return (
        f"Fixing {_named(largest)} could save {percent(largest.step_saving_pct)}, but the trace does not show how. "
        f"{largest.finding.action}"
    )


def _named(ranked: Ranked) -> str:
    return f"{ranked.id} ({ranked.finding.title})"


def _change(ranking: Ranking, group: FixGroup) -> str:
    """Word a change so that it can end a sentence."""
    change = group.fix.change_for(ranking.context.workload)
    return change[0].lower() + change[1:]


def _subject(ranking: Ranking) -> str:
    return "a step" if len(ranking.context.view.trace.steps) else "the recorded work"


def _worth(ranking: Ranking, after: Prediction) -> str:
    return f"{duration_beside(after.real_step_us, ranking.step.step_us)} ({percent(after.step_saving_pct)} less)"


def _busy_time(ranking: Ranking) -> str | None:
    """Say how much the GPU computes, and what: all that there is to go by where there is no plan."""
    view = ranking.context.view
    if not (computing_us := breakdown_of(view).computation_us):
        return None
    largest = " and ".join(
        f"{Category(each.category).in_words} ({each.time_us / computing_us:.0%})"
        for each in compute_categories(view)[:_CATEGORIES_NAMED]
    )
    return f"The GPU computes for {share_in_words(ranking.context, computing_us)}, led by {largest}."


def _held_back_fix(ranking: Ranking) -> str | None:
    """Name the largest fix for the kernels that would pay if the GPU set the pace."""
    for ranked in ranking.findings:
        finding = ranked.finding
        if ranked.held_back and finding.fix and finding.saving and finding.tier != "system":
            share = finding.saving.mid_us / breakdown_of(ranking.context.view).computation_us
            change = _change(ranking, FixGroup(finding.fix, [finding])).removesuffix(".")
            return sentence(f"once it sets the pace, {change}, which saves {share:.0%} of that ({ranked.id})")
    return None


def _without_a_plan(ranking: Ranking) -> str:
    if not ranking.findings:
        # A headline states a problem of the job, or says that only the difference from a reference was looked at.
        health = "" if ranking.headlines else ": the run looks healthy"
        return f"No change was found that would save {SCORE_FLOOR_PCT:g}% of a step or more{health}."
    if ranking.unestimated:
        first = ranking.unestimated[0]
        share = percent(ranking.context.workload_pct(sum(finding.time_us for finding in first.findings)))
        return (
            f"First, {_change(ranking, first)} That work is {share} of the time, but the trace does not say how much "
            "of it could be saved."
        )
    largest = max(ranking.findings, key=lambda ranked: ranked.finding.time_us)
    share = share_in_words(ranking.context, largest.finding.time_us)
    if any(ranked.finding.saving for ranked in ranking.findings):
        opening = f"No known fix is predicted to shorten it by {PLAN_FLOOR_PCT:g}% or more."
    else:
        opening = "The trace does not hold enough to put a figure on any fix."
    return f"{opening} The largest finding is {_named(largest)}, with {share}. {largest.finding.action}"


def _larger_and_unestimated(ranking: Ranking) -> str | None:
    """Name the finding with no estimate that takes more time than the plan's first change covers, if there is one."""
    covered_us = sum(finding.time_us for finding in ranking.plan[0].findings)
    planned = {finding for entry in ranking.plan for finding in entry.findings}
    for ranked in ranking.findings:
        finding = ranked.finding
        # A kernel of unknown efficiency may well be fine, and of work that no rule knows there is nothing to say.
        is_large = ranking.context.workload_pct(finding.time_us) >= _LARGE_UNKNOWN_PCT
        is_problem = finding.fix or finding.tier == "system" or (is_large and finding.category != Category.OTHER)
        if is_problem and not finding.saving and finding not in planned and finding.time_us > covered_us:
            share = share_in_words(ranking.context, finding.time_us)
            return f"A further {share} has no estimate of a saving: {_named(ranked)}."
    return None
