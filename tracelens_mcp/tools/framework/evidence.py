"""Turns a finding's evidence into calls that can be made as they stand."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tracelens_mcp.engine.results.base import Call

if TYPE_CHECKING:
    from tracelens_mcp.engine.findings.finding import Case, Evidence


def evidence_calls(case: "Case", **given: Any) -> Callable[["Evidence"], Call]:
    """Adds the trace, its scope and `given` to each call, as far as its tool takes them."""
    from tracelens_mcp.tools import all_tools

    context = {"trace": case.job.id, **dataclasses.asdict(case.view.scope), **given}

    def to_call(evidence: "Evidence") -> Call:
        tool = all_tools().get(evidence.tool)
        taken = tool.arguments.model_fields if tool else ("trace",)
        about_all_ranks = case.whole_job and evidence.tool == "collective_report"
        shared = {
            name: value
            for name, value in context.items()
            if name in taken and value is not None and not (name == "rank" and about_all_ranks)
        }
        return Call(tool=evidence.tool, arguments={**shared, **evidence.arguments})

    return to_call
