"""Fills the template and writes the report with its pictures."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from tracelens_mcp.engine.analyses.compare.pair import RunPair
from tracelens_mcp.engine.findings.listing import planned_changes, unestimated_changes
from tracelens_mcp.engine.findings.ranking import Ranking
from tracelens_mcp.engine.outputs.exporting import earlier_pictures
from tracelens_mcp.engine.outputs.page.document import page_html
from tracelens_mcp.engine.outputs.page.pages import ranking_page
from tracelens_mcp.engine.outputs.report.cards import Card
from tracelens_mcp.engine.results.plan_text import caveats_once, plan_markdown
from tracelens_mcp.engine.results.write_analysis import PAGE_NAME, REPORT_NAME
from tracelens_mcp.engine.runtime.errors import Notice, TraceLensError
from tracelens_mcp.engine.runtime.files import Destination
from tracelens_mcp.engine.runtime.text import Markup, duration, escape, percent, shorten, table
from tracelens_mcp.engine.runtime.threads import side_by_side

_RANKED_IN_SUMMARY = 10  # keeps the table short; every finding has a card below it


@dataclass(frozen=True)
class Picture:
    """A plot that is written beside the report, under the name `file`."""

    file: str
    caption: str
    png: bytes


@dataclass(frozen=True)
class Report:
    """The content of a report, standalone or comparative. Text that is not Markup is escaped."""

    ranking: Ranking
    title: str
    summary: str
    """The conclusion, for an answer that must stand alone."""
    opening: Sequence[str]
    """The paragraphs with which the report opens, ahead of its plan."""
    background: str
    """What ran, and where its time went."""
    metrics: Markup
    top_operations: Markup
    warnings: Sequence[Notice]
    draw: Callable[[], Sequence[Picture]]
    model: Mapping[str, str]
    hardware: Mapping[str, str]
    facts: Markup | None
    blind_spots: Sequence[str]
    nothing_found: Mapping[str, str]
    """By tier: the sentence that stands where it has no finding."""
    verified: Markup | None = None
    """The reference's plan, held against the trace."""
    pair: RunPair | None = None
    """The runs that a comparative report sets against each other."""
    memory: Markup | None = None
    """What holds the peak of memory and what lowers it, where memory was recorded."""

    @functools.cached_property
    def pictures(self) -> Sequence[Picture]:
        """The plots, drawn when first needed. The first goes in the summary, the others in the appendix."""
        return self.draw()


def write_report(report: Report, folder: Path, destination: Destination, notes: Sequence[tuple[str, str]] = ()) -> Path:
    """Write analysis.md, its pictures and its page. `notes` are the agent's own words, each after its finding's id."""
    content, page = side_by_side(
        lambda: markdown(report, notes).encode("utf-8", "replace"),
        lambda: page_html(ranking_page(report.ranking, report.pair, notes=notes)),
    )
    beside = {picture.file: picture.png for picture in report.pictures} | {PAGE_NAME: page}
    for name in (REPORT_NAME, *beside):
        destination.check(folder / name)
    with destination.superseding(earlier_pictures(folder / REPORT_NAME, beside, destination)):
        for name, file in beside.items():
            destination.write(folder / name, file)
        return destination.write(folder / REPORT_NAME, content)


def markdown(report: Report, notes: Sequence[tuple[str, str]] = ()) -> str:
    """Render the report, or raise an error if a note is for no finding."""
    ranking = report.ranking
    ids = [ranked.id for ranked in ranking.findings]
    for finding, _ in notes:
        if finding.lower() not in (*ids, "summary"):
            raise TraceLensError(
                "bad_argument",
                f"A note is for {shorten(finding, 40)!r}, which is not a finding. Use {', '.join([*ids, 'summary'])}.",
            )

    def notes_on(target: str) -> list[str]:
        return [text for finding, text in notes if finding.lower() == target]

    caveats = caveats_once({ranked.id: ranked.caveats for ranked in ranking.findings})
    cards = [Card.of(ranked, ranking, caveats[ranked.id], notes_on(ranked.id)) for ranked in ranking.findings]
    links = {card.ranked.id: f"[{_title(card)}](#{card.anchor})" for card in cards}
    return template().render(
        report=report,
        plan=plan_markdown(planned_changes(ranking), unestimated_changes(ranking), links),
        remarks=ranking.remarks,
        summary_notes=notes_on("summary"),
        priorities=_priorities(cards, ranking),
        warnings=list(dict.fromkeys(report.warnings)),
        cards={tier: [card for card in cards if card.ranked.finding.tier == tier] for tier in report.nothing_found},
    )


def _title(card: Card) -> str:
    """Give a finding's title as the text of a link, which a bracket would end."""
    return escape(card.ranked.finding.title).replace("[", "(").replace("]", ")").replace("\\", "/")


def _priorities(cards: Sequence[Card], ranking: Ranking) -> Markup | None:
    """Tabulate the top findings of all tiers together."""
    places = {finding: number for number, entry in enumerate(ranking.plan, 1) for finding in entry.findings}
    rows = []
    for card in cards[:_RANKED_IN_SUMMARY]:
        finding = card.ranked.finding
        each = " a sample" if finding.saves_per_sample else ""
        rows.append(
            (
                Markup(f"[{card.ranked.id}](#{card.anchor})"),
                finding.title,
                duration(finding.whole_us),
                duration(finding.saving.mid_us) if finding.saving else None,
                percent(card.ranked.step_saving_pct) + each,
                f"change {places[finding]}" if finding in places else None,
            )
        )
    headings = ["Finding", "What", "Takes", "Could save", "Alone, shortens a step by", "In the plan"]
    return table(headings, rows) if rows else None


@functools.cache
def template() -> jinja2.Template:
    """Load the template, set to escape all text that is not Markup."""
    environment = jinja2.Environment(
        finalize=lambda value: escape(value) if isinstance(value, str) else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.from_string(Path(__file__).with_name("analysis.md.jinja").read_text(encoding="utf-8"))
