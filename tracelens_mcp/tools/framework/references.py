"""The arguments that name a second run, and the pair of runs that they give."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import model_validator

from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.loading.workspace import Workspace
from tracelens_mcp.engine.scope import Scope
from tracelens_mcp.tools.framework.scoping import ScopedArguments, named_arch

if TYPE_CHECKING:
    from tracelens_mcp.engine.analyses.compare.pair import Pair
    from tracelens_mcp.engine.analyses.compare.run import Run
    from tracelens_mcp.engine.hardware.arch import Arch
    from tracelens_mcp.engine.loading.job import Job

_REFERENCE_SCOPE = ("reference_capture", "reference_rank", "reference_device", "reference_step")


@contextmanager
def about(argument: str) -> Iterator[None]:
    """Makes an error say which of the two runs it is about."""
    try:
        yield
    except TraceLensError as error:
        raise TraceLensError(error.code, f"In `{argument}`: {error.message}") from error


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
    reference_arch: str | None = None
    """The reference's GPU."""

    def pair(
        self, workspace: Workspace, arch: "Arch | None" = None, *, median_ranks: bool = False
    ) -> "tuple[Pair, tuple[Path, ...]]":
        """The two runs, and the files behind them. With `median_ranks`, those are the default instead of the lowest."""
        from tracelens_mcp.engine.analyses.compare.baseline import Baseline
        from tracelens_mcp.engine.analyses.compare.opening import open_side
        from tracelens_mcp.engine.analyses.compare.pair import pair_of

        if self.reference is None:
            raise TraceLensError("bad_argument", "reference is required: a trace, an id or a baseline file.")
        with about("trace"):
            ours = open_side(workspace, self.trace, self.capture)
            if isinstance(ours, Baseline):
                raise TraceLensError("bad_argument", f"{ours.path.name} is a baseline. Pass it as `reference`.")
            trace = _recorded(ours, self.scope, arch, median_ranks)
        with about("reference"):
            reference_arch = named_arch(self.reference_arch, workspace)
            theirs = open_side(workspace, self.reference, self.reference_capture, reference_arch)
            if isinstance(theirs, Baseline):
                self._refuse(_REFERENCE_SCOPE, "a baseline keeps the scope that it was saved with")
                return pair_of(trace, theirs), (*ours.files, theirs.path)
            if self.capture and not self.reference_capture and theirs.path == ours.path and not theirs.capture:
                theirs = ours
            reference = _recorded(theirs, self._reference_scope(ours, theirs), reference_arch, median_ranks)
        return pair_of(trace, reference), (*ours.files, *theirs.files)

    def reference_arguments(self, pair: "Pair") -> dict[str, Any]:
        """What another call needs in order to get the same reference."""
        from tracelens_mcp.engine.analyses.compare.recorded import RecordedRun

        given = {name: getattr(self, name) for name in ("reference", *_REFERENCE_SCOPE, "reference_arch")}
        if isinstance(run := pair.reference.run, RecordedRun) and len(run.job.parts) > 1:
            given["reference_rank"] = run.facts.scope.rank
        return given

    @model_validator(mode="after")
    def _only_beside_a_reference(self) -> Self:
        if self.reference is None:
            self._refuse((*_REFERENCE_SCOPE, "reference_arch"), "there is no `reference`")
        return self

    def _refuse(self, names: tuple[str, ...], reason: str) -> None:
        if given := [name for name in names if getattr(self, name) is not None]:
            raise TraceLensError("bad_argument", f"Leave out {given[0]}: {reason}.")

    def _reference_scope(self, ours: "Job", theirs: "Job") -> Scope:
        """What holds for any run carries over. A rank does too, unless this is one rank against another."""
        rank, step = self.reference_rank, self.reference_step
        if rank is None and self.rank in theirs.ranks and (theirs.path != ours.path or step is not None):
            rank = self.rank
        if step is None and (self.step or "").strip().lower() == "steady" and theirs.part(rank).summary.step_count:
            step = "steady"
        return Scope(rank, self.reference_device, step, self.phase, context_tokens=self.scope.context_tokens)


def _recorded(job: "Job", scope: Scope, arch: "Arch | None", median_rank: bool) -> "Run":
    from tracelens_mcp.engine.analyses.compare.recorded import RecordedRun

    if median_rank and scope.rank is None and len(job.parts) > 1:
        scope = dataclasses.replace(scope, rank=job.median_rank)
    return RecordedRun(job, job.view(scope), arch)
