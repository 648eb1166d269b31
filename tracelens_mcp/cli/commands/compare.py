"""`compare TRACE REFERENCE`, and with `--fail-above` the CI gate."""

import math

import click

from tracelens_mcp.cli.output import complain, say_markdown
from tracelens_mcp.cli.tool_command import GateFailed, tool_command
from tracelens_mcp.engine.analyses.compare.gate import judge
from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.results.compare import Comparison


def _percentage(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and value >= 0):
        raise click.BadParameter("give a percentage of 0 or more, such as 5.")
    return value


def _gate(comparison: Comparison, fail_above: float | None) -> None:
    """The ruling ends the Markdown, so that a pull request shows it; beside JSON it goes to standard error."""
    if fail_above is None:
        return
    report = complain if click.get_current_context().params["as_json"] else say_markdown
    try:
        ruling = judge(comparison, fail_above)
    except TraceLensError as error:
        report(f"\n**Gate: undecided.** {error.message}")
        raise
    report(f"\n**Gate: {'passed' if ruling.passed else 'failed'}.** {ruling.reason}")
    if not ruling.passed:
        raise GateFailed("The trace is slower than the reference by more than --fail-above allows.")


_FAIL_ABOVE = click.Option(
    ["--fail-above"],
    type=float,
    metavar="PCT",
    callback=_percentage,
    help="Exit 1 if the trace is slower by more than this, and 2 if the data cannot tell.",
)

command = tool_command("compare", options=[_FAIL_ABOVE], then=_gate)
