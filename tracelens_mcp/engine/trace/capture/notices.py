"""What a reader must know about a join, or about the lack of one."""

from collections import Counter
from collections.abc import Sequence

from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.text import plural, runs, shorten
from tracelens_mcp.engine.trace.capture.matching import Launch, Match
from tracelens_mcp.engine.trace.trace import Trace

_BY_METHOD = {
    "position": (
        "capture_unverified",
        "joined by position, since this capture's launches name no kernels (CUDA's do not). Counts and kinds of "
        "kernel agree, but the join is unverified: it is right only if the capture is of this model and batch size.",
    ),
    "reordered": (
        "capture_reordered",
        "in graphs that ran in another order than they were captured in. Each name's n-th kernel took its n-th "
        "launch, so two parallel branches that run the same kernel may have each other's shapes.",
    ),
}


def join_notices(replay: Trace, launches: Sequence[Launch], batches: Sequence[int]) -> list[Notice]:
    paired: Counter[str] = Counter()
    missed: Counter[str] = Counter()
    for launch in launches:
        if isinstance(launch.outcome, Match):
            count = launch.outcome.alignment.paired
            paired[launch.outcome.alignment.method] += count
            missed["differ"] += len(launch.events) - count
        else:
            missed[launch.outcome] += len(launch.events)
    notices = [
        Notice(code, f"{plural(paired[method], 'graph event')} {text}")
        for method, (code, text) in _BY_METHOD.items()
        if paired[method]
    ]
    if not missed.total():
        return notices
    reasons = _reasons(replay, launches, batches)
    why = " ".join(f"{count:,} {reasons[miss]}" for miss, count in missed.most_common() if count)
    if not paired.total():
        return [Notice("capture_not_used", f"The capture explains no graph event, so none has an op or shapes. {why}")]
    share = f"{missed.total():,} of {missed.total() + paired.total():,}"
    return [*notices, Notice("capture_partial", f"{share} graph events are not joined and stay unattributed. {why}")]


def _reasons(replay: Trace, launches: Sequence[Launch], batches: Sequence[int]) -> dict[str, str]:
    serving = replay.serving_steps()
    lacking = [serving[launch.step] for launch in launches if launch.outcome == "no_batch" and launch.step >= 0]
    sizes = shorten(runs(sorted({step.tokens for step in lacking if step and step.tokens})), 60)
    return {
        "differ": "differ from the captured kernel at their place, or could be either of two.",
        "no_match": "are in launches that match no captured graph: the capture is of another model, build or "
        "batch size, or the recording cut them short. Pass the capture from this server's start-up.",
        "no_step": "were launched outside any step, so their batch size is not known.",
        "ambiguous": "fit several captured graphs with different shapes, and no step annotation gives the batch "
        "size. Pass the one capture file that was replayed.",
        "no_batch": f"have no usable captured graph for their mode and size (steps' tokens: {sizes}; captured "
        f"batches: {shorten(runs(batches), 60)}). Pass the whole capture folder from this server's start-up.",
    }
