"""Where each rank sits: on which node, and in which pipeline stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tracelens_mcp.engine.analyses.collectives.kinds import RECV, SEND
from tracelens_mcp.engine.analyses.collectives.meetings import Meetings
from tracelens_mcp.engine.analyses.collectives.parallelism import between_stages
from tracelens_mcp.engine.loading.job import Job


@dataclass(frozen=True)
class Nodes:
    """Ranks fill the nodes in order."""

    gpus: int | None
    given: bool

    @classmethod
    def of(cls, job: Job, gpus_per_node: int | None) -> "Nodes":
        """By default the GPUs that every process could see. One is no evidence: launchers hide the rest."""
        visible = {part.summary.metadata.visible_gpus for part in job.parts}
        guess = visible.pop() if len(visible) == 1 else None
        return cls(gpus_per_node or (guess if guess != 1 else None), gpus_per_node is not None)

    def node(self, rank: int) -> int | None:
        return None if self.gpus is None else rank // self.gpus

    def reach(self, ranks: Sequence[int]) -> Literal["intra_node", "inter_node"] | None:
        if self.gpus is None or not ranks:
            return None
        return "intra_node" if self.node(min(ranks)) == self.node(max(ranks)) else "inter_node"


def pipeline_stages(meetings: Meetings) -> dict[int, int]:
    """A first stage sends before it receives; each other first receives from the one before. Empty with no pipeline."""
    calls = meetings.calls
    rows = np.flatnonzero(meetings.of_kind({SEND, RECV}) & between_stages(meetings))
    rows = rows[np.argsort(np.where(calls.issued[rows] >= 0, calls.issued[rows], calls.start[rows]), kind="stable")]
    ranks, first = np.unique(calls.rank[rows], return_index=True)
    opening = {rank: meetings.message(call) for rank, call in zip(ranks.tolist(), rows[first].tolist(), strict=True)}
    stages = {rank: 0 for rank, message in opening.items() if message.collective == SEND}
    while added := {
        rank: stages[message.peer] + 1
        for rank, message in opening.items()
        if rank not in stages and message.peer in stages
    }:
        stages |= added
    return stages if any(stages.values()) else {}
