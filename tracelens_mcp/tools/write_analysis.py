"""The `write_analysis` tool, which writes the report for a trace, a job, a memory snapshot or a kernel capture."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from tracelens_mcp.engine.loading.workspace import Workspace
from tracelens_mcp.engine.results.base import Page
from tracelens_mcp.engine.results.plan_text import plan_markdown
from tracelens_mcp.engine.results.write_analysis import Headline, WrittenAnalysis
from tracelens_mcp.engine.runtime.errors import TraceLensError
from tracelens_mcp.engine.runtime.files import Destination
from tracelens_mcp.engine.runtime.text import duration, escape, paragraphs, table
from tracelens_mcp.engine.trace.scope import Scope
from tracelens_mcp.tools.framework.arguments import Arguments
from tracelens_mcp.tools.framework.bundles import is_kernel_capture
from tracelens_mcp.tools.framework.definition import Tool
from tracelens_mcp.tools.framework.references import ReferenceArguments, errors_about
from tracelens_mcp.tools.framework.scoping import CostedArguments

if TYPE_CHECKING:
    from tracelens_mcp.engine.findings.ranking import Ranked, Ranking
    from tracelens_mcp.engine.outputs.report.document import Report

_HEADLINE_COUNT = 5  # enough to start on; the report has the rest
_HOLDER_COUNT = 25  # rows in a memory report; a judgement of what is read


class Note(Arguments):
    """A remark of the caller's, to show under a finding or the summary."""

    finding: str
    """A finding's id, or summary."""
    text: str = Field(max_length=4000)
    """Your words."""


class WriteAnalysisArguments(ReferenceArguments, CostedArguments):
    """The arguments of `write_analysis`."""

    output_dir: str
    """Folder for analysis.md and its pictures."""
    notes: list[Note] = Field(default_factory=list, max_length=100)
    """Your own remarks, shown in the report as yours."""
    overwrite: bool = False
    """Replace a report with notes, or files that this server did not write."""
    verify: bool = False
    """As in compare."""
    tag: str | None = None
    """Kernel captures: flyprof tag."""
    kernel: str | None = None
    """Kernel captures: part of its name."""
    dispatch: int | None = None
    """Kernel captures: dispatch id."""


def run(arguments: WriteAnalysisArguments, workspace: Workspace) -> WrittenAnalysis:
    """Write the kind of report that the input calls for."""
    from tracelens_mcp.engine.loading.ids import is_id

    folder = workspace.access.writable(arguments.output_dir)
    if folder.is_file():
        raise TraceLensError("bad_argument", f"{folder} is a file. output_dir is the folder to put analysis.md in.")
    with errors_about("trace") if arguments.reference else contextlib.nullcontext():
        path = None if is_id(arguments.trace) else workspace.access.confined(arguments.trace)
    if path and os.path.lexists(path):  # else it is an id, a glob or a path into an archive
        workspace.expect(path)
        if is_kernel_capture(str(path), workspace):
            return _on_kernel(path, folder, arguments, workspace)

    from tracelens_mcp.engine.loading.snapshots import find_snapshot

    with errors_about("trace") if arguments.reference else contextlib.nullcontext():
        snapshot = find_snapshot(arguments.trace, workspace.access, arguments.rank)
    if snapshot:
        return _on_snapshot(snapshot, folder, arguments, workspace)
    return _on_trace(folder, arguments, workspace)


def _on_trace(folder: Path, arguments: WriteAnalysisArguments, workspace: Workspace) -> WrittenAnalysis:
    if arguments.verify and arguments.reference is None:
        raise TraceLensError("bad_argument", "verify needs `reference`: the earlier trace, whose plan was followed.")
    if arguments.reference is None:
        report, inputs = _standalone(arguments, workspace)
    else:
        report, inputs = _comparative(arguments, workspace)

    from tracelens_mcp.engine.findings.listing import planned_changes, unestimated_changes
    from tracelens_mcp.engine.outputs.report.document import write_report

    destination = Destination(workspace.access, arguments.overwrite, inputs)
    path = write_report(report, folder, destination, [(note.finding, note.text) for note in arguments.notes])
    return WrittenAnalysis(
        path=str(path),
        summary=report.summary,
        plan=planned_changes(report.ranking),
        unestimated=unestimated_changes(report.ranking),
        findings=[_headline(ranked, report.ranking) for ranked in report.ranking.findings[:_HEADLINE_COUNT]],
        warnings=list(report.warnings),
        next="Read analysis.md; analysis.html shows the user its findings on a timeline. "
        "To add what you learn from the source, call again with notes. Only overwrite replaces a report with notes.",
    )


def _standalone(arguments: WriteAnalysisArguments, workspace: Workspace) -> "tuple[Report, tuple[Path, ...]]":
    arch = arguments.given_arch(workspace)
    job = workspace.open(arguments.trace, arguments.capture, while_parsing=prepare_report)

    from tracelens_mcp.engine.outputs.report.standalone import standalone_report

    return standalone_report(job, arguments.scope, arch), job.files


def _comparative(arguments: WriteAnalysisArguments, workspace: Workspace) -> "tuple[Report, tuple[Path, ...]]":
    from tracelens_mcp.engine.findings.comparative import rank_against
    from tracelens_mcp.engine.findings.comparative.verify import verify_plan
    from tracelens_mcp.engine.outputs.report.comparative import comparative_report

    pair, inputs = arguments.pair(
        workspace, arguments.given_arch(workspace), median_ranks=True, while_parsing=prepare_report
    )
    return comparative_report(pair, rank_against(pair), verify_plan(pair) if arguments.verify else None), inputs


def prepare_report() -> None:
    """Import what the report needs. That takes about half a second, and costs nothing while a parser process works."""
    from tracelens_mcp.engine.outputs.report.preparation import prepare

    prepare()


def _headline(ranked: "Ranked", ranking: "Ranking") -> Headline:
    finding = ranked.finding
    return Headline(
        id=ranked.id,
        tier=finding.tier,
        kind=finding.kind,
        fix=finding.fix.id if finding.fix else None,
        title=finding.title,
        action=finding.action,
        saving_us=finding.saving.mid_us if finding.saving else None,
        impact_score=ranking.context.share_pct(finding.saving.mid_us) if finding.saving else None,
        wall_saving_us=ranked.wall_saving_us,
    )


def _on_snapshot(path: Path, folder: Path, arguments: WriteAnalysisArguments, workspace: Workspace) -> WrittenAnalysis:
    from tracelens_mcp.engine.analyses.memory import MemoryRun, describe_memory
    from tracelens_mcp.engine.findings.memory import memory_findings
    from tracelens_mcp.engine.outputs.report.snapshot import write_snapshot_report
    from tracelens_mcp.engine.results.memory_text import memory_summary
    from tracelens_mcp.tools.memory import open_memory

    if any(note.finding.lower() != "summary" for note in arguments.notes):
        raise TraceLensError("bad_argument", "A memory report has no finding ids. Attach notes to summary.")
    own, reference = MemoryRun.of_snapshot(workspace.open_snapshot(path, arguments.scope)), None
    if arguments.reference:
        with errors_about("reference"):
            scope = Scope(arguments.reference_rank, arguments.reference_device, arguments.reference_step)
            reference = open_memory(workspace, arguments.reference, scope)
    result = describe_memory(own, Page(_HOLDER_COUNT), gpu=arguments.given_arch(workspace), reference=reference)
    result.findings = memory_findings(own, result)
    destination, notes = Destination(workspace.access, arguments.overwrite, (path,)), [n.text for n in arguments.notes]
    return WrittenAnalysis(
        path=str(write_snapshot_report(path.name, own, result, notes, folder, destination)),
        summary=memory_summary(result),
        findings=[Headline(fix=each.fix, title=each.title, action=each.change) for each in result.findings],
        warnings=result.warnings,
        next="Read analysis.md; memory gives every row, by op, module or source line.",
    )


def _on_kernel(bundle: Path, folder: Path, arguments: WriteAnalysisArguments, workspace: Workspace) -> WrittenAnalysis:
    from tracelens_mcp.engine.outputs.kernel.report import write_kernel_report

    if arguments.notes:
        raise TraceLensError("bad_argument", "A kernel report has no finding ids to attach notes to. Leave notes out.")
    report = write_kernel_report(
        bundle,
        folder,
        Destination(workspace.access, arguments.overwrite),
        reference=workspace.access.readable(arguments.reference) if arguments.reference else None,
        arch=arguments.arch,
        tag=arguments.tag,
        kernel=arguments.kernel,
        dispatch=arguments.dispatch,
    )
    return WrittenAnalysis(
        path=str(report.path),
        summary=report.headline,
        findings=[Headline(title=each.title, action=each.action) for each in report.recommendations],
        warnings=report.warnings,
        next="Read analysis.md; bubbles, map and counters give the detail behind it.",
    )


def render(result: WrittenAnalysis) -> str:
    """Write the report's path, its summary, the plan and the top findings as Markdown."""
    rows = (
        (each.id, each.title, duration(each.saving_us), duration(each.wall_saving_us), each.action)
        for each in result.findings
    )
    findings = table(["id", "finding", "saving", "end to end", "action"], rows) if result.findings else ""
    plan = plan_markdown(result.plan, result.unestimated)
    return paragraphs(f"Wrote {escape(result.path)}", escape(result.summary), plan, findings)


TOOL = Tool(
    name="write_analysis",
    title="Write analysis.md",
    description="Write the ranked report, analysis.md and an interactive analysis.html, for a trace, a job, a "
    "memory snapshot or a kernel capture; with `reference`, a comparative one. "
    "Use it when the user wants a document to keep or forward.",
    toolset="core",
    arguments=WriteAnalysisArguments,
    positional=("trace",),
    result=WrittenAnalysis,
    run=run,
    render=render,
)
