"""The arguments that name a second run, and the pair of runs that they give."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.loading.workspace import Workspace
from tracelens_mcp.engine.scope import Scope
from tracelens_mcp.tools.framework.scoping import ScopedArguments

if TYPE_CHECKING:
    from tracelens_mcp.engine.analyses.compare.pair import Pair
    from tracelens_mcp.engine.analyses.compare.run import Run
    from tracelens_mcp.engine.loading.job import Job

_REFERENCE_SCOPE = ("reference_capture", "reference_rank", "reference_device", "reference_step")


class ReferenceArguments(ScopedArguments):
    reference: str | None = None
    """Trace, id or baseline file to compare with."""
    reference_capture: str | None = None
    """As capture."""
    reference_rank: int | None = None
    """As rank."""
    reference_device: int | None = None
    """As device."""
    reference_step: str | None = None
    """As step."""

    def pair(self, workspace: Workspace, *, median_ranks: bool = False) -> "tuple[Pair, tuple[Path, ...]]":
        """The two runs, and the files behind them. With `median_ranks`, those are the default instead of the lowest."""
        from tracelens_mcp.engine.analyses.compare.baseline import Baseline
        from tracelens_mcp.engine.analyses.compare.opening import about, open_side
        from tracelens_mcp.engine.analyses.compare.pair import pair_of

        if self.reference is None:
            raise TraceLensError("bad_argument", "reference is required: a trace, an id or a baseline file.")
        with about("trace"):
            ours = open_side(workspace, self.trace, self.capture)
            if isinstance(ours, Baseline):
                raise TraceLensError("bad_argument", f"{ours.path.name} is a baseline. Pass it as `reference`.")
            trace = _recorded(ours, self.scope, median_ranks)
        with about("reference"):
            theirs = open_side(workspace, self.reference, self.reference_capture)
            if isinstance(theirs, Baseline):
                self.refuse_reference_scope("a baseline keeps the scope that it was saved with")
                return pair_of(trace, theirs), (*ours.files, theirs.path)
            if self.capture and not self.reference_capture and theirs.path == ours.path and not theirs.capture:
                theirs = ours
            reference = _recorded(theirs, self._reference_scope(ours, theirs), median_ranks)
        return pair_of(trace, reference), (*ours.files, *theirs.files)

    def refuse_reference_scope(self, reason: str) -> None:
        if given := [name for name in _REFERENCE_SCOPE if getattr(self, name) is not None]:
            raise TraceLensError("bad_argument", f"Leave out {given[0]}: {reason}.")

    def _reference_scope(self, ours: "Job", theirs: "Job") -> Scope:
        """What holds for any run carries over. A rank does too, unless this is one rank against another."""
        rank, step = self.reference_rank, self.reference_step
        if rank is None and self.rank in theirs.ranks and (theirs.path != ours.path or step is not None):
            rank = self.rank
        if step is None and (self.step or "").strip().lower() == "steady":
            step = "steady"
        return Scope(rank, self.reference_device, step, self.phase, context_tokens=self.scope.context_tokens)


def _recorded(job: "Job", scope: Scope, median_rank: bool) -> "Run":
    from tracelens_mcp.engine.analyses.compare.recorded import RecordedRun

    if median_rank and scope.rank is None and len(job.parts) > 1:
        scope = dataclasses.replace(scope, rank=job.median_rank)
    return RecordedRun(job, job.view(scope))
