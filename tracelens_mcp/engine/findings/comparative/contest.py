"""A pair of runs as the case that findings are scored on."""

from tracelens_mcp.engine.analyses.compare.fairness import UNLIKE_WORK, fairness_notices
from tracelens_mcp.engine.analyses.compare.pair import Pair
from tracelens_mcp.engine.analyses.compare.recorded import RecordedRun
from tracelens_mcp.engine.findings.finding import Case, Saving
from tracelens_mcp.engine.text import duration

_UNLIKE = "The runs seem to do different work (see the warnings), which may explain this."


class Contest:
    """A pair's times may be per step, while a finding's cover the whole of the trace's view."""

    def __init__(self, pair: Pair) -> None:
        if not isinstance(pair.trace.run, RecordedRun):
            raise TypeError("findings need the events of the trace")
        self.pair = pair
        self.run = pair.trace.run
        self.case = Case(self.run.job, self.run.view, self.run.arch, whole_job=len(self.run.job.parts) > 1)
        self.case.notices += fairness_notices(pair)
        unlike = any(notice.code in UNLIKE_WORK for notice in self.case.notices)
        self.unlike = _UNLIKE if unlike else None

    def whole_us(self, time_us: float) -> float:
        return time_us * self.pair.trace.divisor

    def saving(self, gap_us: float) -> Saving:
        """The reference attains it, so the estimate and the best case are one."""
        return Saving(self.whole_us(gap_us), self.whole_us(gap_us))

    def against(self, time_us: float, reference_us: float) -> str:
        each = " per step" if self.pair.per_step else ""
        return f"{duration(time_us)} against {duration(reference_us)}{each} (+{duration(time_us - reference_us)})"
