"""Whether a change may be merged."""

from dataclasses import dataclass

from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.results.compare import Comparison


@dataclass(frozen=True)
class Ruling:
    passed: bool
    reason: str


def judge(comparison: Comparison, limit_pct: float) -> Ruling:
    """Raises where the data cannot tell, so that a gate never passes for want of it."""
    if comparison.incomplete:
        raise TraceLensError(
            "corrupt_trace",
            f"The {' and the '.join(comparison.incomplete)} lost events (see the warnings), so the gate cannot judge. "
            "Record again.",
        )
    codes = {notice.code for notice in comparison.warnings}
    if "different_lengths" in codes and comparison.total_delta_pct <= limit_pct and comparison.verdict == "faster":
        raise TraceLensError(
            "not_available",
            "The trace may be faster only because less of it was recorded: it has no steps to go by. Mark steps with "
            "prof.step(), or save a new baseline if the number of kernels was meant to change.",
        )
    change = f"The change is {comparison.total_delta_pct:+.2f}% against a limit of +{limit_pct:g}%"
    if comparison.total_delta_us <= limit_pct / 100 * comparison.reference_total_us:
        if gap := next((notice for notice in comparison.warnings if notice.code == "less_recorded"), None):
            raise TraceLensError("not_available", f"The gate cannot judge. {gap.message}")
        return Ruling(True, f"{change}.")
    if comparison.total_delta_us <= (noise_us := comparison.noise_us or 0):
        raise TraceLensError(
            "not_available",
            f"{change}, but steps vary too much to tell (±{noise_us / comparison.reference_total_us:.1%}). "
            "Record more steps, or pass --step steady.",
        )
    return Ruling(False, f"{change}.")
