"""A pair of runs as the case that findings are scored on."""

from tracelens_mcp.engine.analyses.compare.pair import Pair
from tracelens_mcp.engine.analyses.compare.recorded import RecordedRun
from tracelens_mcp.engine.findings.finding import Case, Saving
from tracelens_mcp.engine.text import duration


class Contest:
    """A pair's times may be per step, while a finding's cover the whole of the trace's view."""

    def __init__(self, pair: Pair) -> None:
        if not isinstance(pair.trace.run, RecordedRun):
            raise TypeError("findings need the events of the trace")
        self.pair = pair
        self.run = pair.trace.run
        self.case = Case(self.run.job, self.run.view, self.run.arch)

    def whole_us(self, time_us: float) -> float:
        return time_us * self.pair.trace.divisor

    def saving(self, gap_us: float) -> Saving:
        """The reference attains it, so the estimate and the best case are one."""
        return Saving(self.whole_us(gap_us), self.whole_us(gap_us))

    def against(self, time_us: float, reference_us: float) -> str:
        each = " per step" if self.pair.per_step else ""
        return f"{duration(time_us)} against {duration(reference_us)}{each} (+{duration(time_us - reference_us)})"
