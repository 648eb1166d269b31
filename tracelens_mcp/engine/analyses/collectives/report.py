"""The `collective_report` analysis."""

from collections.abc import Sequence

from tracelens_mcp.engine.analyses.collectives import listings
from tracelens_mcp.engine.analyses.collectives.bandwidth import CollectiveTable
from tracelens_mcp.engine.analyses.collectives.caveats import content_notices, pairing_notices, recording_notices
from tracelens_mcp.engine.analyses.collectives.parallelism import parallelism_of
from tracelens_mcp.engine.analyses.collectives.study import Study, study_of
from tracelens_mcp.engine.analyses.collectives.traffic import traffic_of
from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.hardware.catalog import recognise
from tracelens_mcp.engine.loading.job import Job
from tracelens_mcp.engine.results.base import ALL_ROWS, Page
from tracelens_mcp.engine.results.collective_report import CollectiveReport, CollectiveView, Row, Straggler
from tracelens_mcp.engine.scope import Scope
from tracelens_mcp.engine.text import plural
from tracelens_mcp.engine.trace.columns import Mask

RANKS_LISTED = 1024


def collective_report(
    job: Job,
    scope: Scope,
    view: CollectiveView = "collectives",
    page: Page = ALL_ROWS,
    gpus_per_node: int | None = None,
    arch: Arch | None = None,
) -> CollectiveReport:
    """Covers all ranks. With a rank in the scope it covers that rank's collectives, still paired with the others'."""
    study = study_of(job, scope, gpus_per_node)
    meetings, culprit = study.meetings, study.blame.straggler
    chosen = meetings.calls.in_scope & ((meetings.calls.rank == scope.rank) | (scope.rank is None))
    warnings = [*job.notices, *content_notices(meetings, chosen), *pairing_notices(meetings)]
    warnings += recording_notices(meetings, scope.rank)
    if view in ("collectives", "sizes"):
        arch = arch or _recognised(job)
        warnings += _link_notices(study, arch) if chosen.any() else []
    rows, total_rows = _rows(study, view, chosen, scope.rank, page, arch, warnings)
    straggler = None if culprit is None else study.straggler(culprit)
    return CollectiveReport(
        view=view,
        world_size=meetings.world_size,
        ranks=list(meetings.surveys)[:RANKS_LISTED] if job.ranks else [],
        rank_count=len(meetings.surveys),
        rank=scope.rank,
        parallelism=parallelism_of(meetings, study.roles),
        gpus_per_node=study.nodes.gpus,
        straggler_rank=culprit,
        straggler=straggler,
        max_clock_offset_us=max((abs(clock.estimate_ns) / 1000 for clock in meetings.clocks.values()), default=None),
        rows=list(rows),
        **page.fields(total_rows),
        warnings=warnings,
        next=_next_call(study, view, straggler),
    )


def _rows(
    study: Study,
    view: CollectiveView,
    chosen: Mask,
    rank: int | None,
    page: Page,
    arch: Arch | None,
    warnings: list[Notice],
) -> tuple[Sequence[Row], int]:
    meetings = study.meetings
    rows: Sequence[Row]
    match view:
        case "collectives" | "sizes":
            return CollectiveTable(study, chosen, arch).rows(page, by_size=view == "sizes")
        case "worst":
            return listings.worst_rows(meetings, chosen, page)
        case "traffic":
            traffic = traffic_of(meetings, rank)
            if traffic.unknown_calls or not len(traffic.bytes):
                warnings.append(_traffic_notice(traffic.unknown_calls))
            return listings.traffic_rows(traffic, page)
        case "fsdp":
            rank = _typical_rank(study) if rank is None else rank
            if not (rows := listings.fsdp_rows(meetings, rank)):
                warnings.append(Notice("no_fsdp", f"FSDP issued no collective on rank {rank} in this scope."))
        case "ranks":
            rows = listings.rank_rows(study, rank)
        case "groups":
            rows = listings.group_rows(study, chosen)
        case "clocks":
            rows = listings.clock_rows(study)
    return page.of(rows), len(rows)


def _typical_rank(study: Study) -> int:
    median = study.job.median_rank or 0
    return median if median in study.meetings.surveys else min(study.meetings.surveys)


def _recognised(job: Job) -> Arch | None:
    devices = job.parts[0].summary.metadata.devices
    return recognise(devices[0]) if devices else None


def _link_notices(study: Study, arch: Arch | None) -> list[Notice]:
    nodes, world_size = study.nodes, study.meetings.world_size or 0
    wanted = [name for name, known in (("`gpus_per_node`", nodes.gpus), ("`arch`", arch)) if not known]
    if wanted:
        return [Notice("link_unknown", f"Pass {' and '.join(wanted)} to set bandwidth against the link's peak.")]
    if not nodes.given and world_size > (nodes.gpus or 0):
        message = f"Nodes are taken to have the {nodes.gpus} GPUs that each rank saw. If not, pass `gpus_per_node`."
        return [Notice("nodes_guessed", message)]
    return []


def _traffic_notice(unknown_calls: int) -> Notice:
    if not unknown_calls:
        return Notice("no_all_to_all", "No all-to-all ran in this scope.")
    message = (
        f"Left out: {plural(unknown_calls, 'all-to-all call')} with no recorded split. PyTorch records splits since "
        "2024, for groups of up to 30 ranks."
    )
    return Notice("splits_unknown", message)


def _next_call(study: Study, view: CollectiveView, straggler: Straggler | None) -> str:
    if not len(study.meetings.calls):
        on_the_host = not any(survey.breakdown.total_us for survey in study.meetings.surveys.values())
        return f"{'top_ops' if on_the_host else 'timeline_breakdown'} shows where the time went."
    if straggler and straggler.cause in ("input", "host"):
        return f"idle_gaps with rank={straggler.rank} shows what its host was doing; findings sizes the gain."
    if straggler and straggler.peer_rank is not None:
        return f"compare this trace with itself, rank={straggler.rank} against reference_rank={straggler.peer_rank}."
    if view != "fsdp" and any(survey.units for survey in study.meetings.surveys.values()):
        return "view=fsdp gives the exposed time of each FSDP unit."
    if view == "collectives":
        who = " view=ranks shows who waits." if len(study.job.parts) > 1 else ""
        return f"view=sizes gives bandwidth by message size.{who}"
    return "findings ranks what to fix."
