"""One call of a tool: check the arguments, run it, and fit the answer to what a client can take."""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pydantic
from pydantic_core import PydanticSerializationError

from tracelens_mcp.engine.errors import Notice, TraceLensError, nearest
from tracelens_mcp.engine.loading.workspace import Workspace
from tracelens_mcp.engine.results.base import Paged, Result
from tracelens_mcp.engine.text import escape, printable, shorten
from tracelens_mcp.tools.framework.arguments import Arguments
from tracelens_mcp.tools.framework.definition import AnyTool

log = logging.getLogger(__name__)

DEFAULT_TEXT_CHARS = 8_000
DEFAULT_JSON_CHARS = 10_000
MAX_CHARS = 30_000
MAX_ERROR_CHARS = 4_000


@dataclass(frozen=True)
class Answer:
    result: Result
    text: str

    @property
    def data(self) -> dict[str, Any]:
        return self.result.model_dump(mode="json")


def answer(tool: AnyTool, given: Mapping[str, Any], workspace: Workspace) -> Answer:
    """Every failure leaves as a TraceLensError."""
    arguments = parse_arguments(tool, given)
    try:
        return _fitted(
            tool, _encodable(tool.run(arguments, workspace)), asked_for_rows="limit" in arguments.model_fields_set
        )
    except TraceLensError:
        raise
    except MemoryError:
        raise TraceLensError("too_large", f"{tool.name} ran out of memory. Narrow the scope to one step.") from None
    except Exception as error:
        raise fault(tool.name, error) from error


def fault(what: str, error: BaseException) -> TraceLensError:
    """Log an error that nothing expected, and word it for the user."""
    log.error("%s failed", what, exc_info=error)
    return TraceLensError(
        "internal",
        f"{what} failed with {type(error).__name__}, a fault in tracelens-mcp. Please report it with "
        "the server's log, or with what the command prints when TRACELENS_DEBUG=1 is set.",
    )


def parse_arguments(tool: AnyTool, given: Mapping[str, Any]) -> Arguments:
    known = tool.arguments.model_fields
    if unknown := [name for name in given if name not in known]:
        hint = "".join(f" Did you mean {name}?" for name in nearest(unknown[0], known, 1))
        raise TraceLensError(
            "bad_argument",
            f"{tool.name} has no argument {shorten(unknown[0], 60)!r}.{hint} It takes: {', '.join(known)}.",
        )
    try:
        arguments: Arguments = tool.arguments.model_validate(dict(given))
    except pydantic.ValidationError as error:
        raise TraceLensError("bad_argument", " ".join(map(_problem, error.errors()[:3]))) from None
    return arguments


def error_text(error: TraceLensError) -> str:
    """`code: message`, safe to send or print though the message quotes a path or a trace."""
    return shorten(printable(str(error)), MAX_ERROR_CHARS)


def _problem(detail: Mapping[str, Any]) -> str:
    where = ".".join(map(str, detail["loc"]))
    if detail["type"] == "missing":
        return f"{where} is required."
    message = detail["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{where}: {message}; got {shorten(repr(detail['input']), 60)}." if where else f"{message}."


def _encodable(result: Result) -> Result:
    """A file's name need not be valid UTF-8. Its stray bytes become `?` rather than fail the call."""
    try:
        result.model_dump_json()
    except PydanticSerializationError:
        text = json.dumps(result.model_dump(by_alias=True), ensure_ascii=False, default=os.fspath)
        return type(result).model_validate_json(text.encode(errors="replace"))
    return result


def _fitted(tool: AnyTool, result: Result, asked_for_rows: bool) -> Answer:
    result.warnings = list(dict.fromkeys(result.warnings))
    text_chars, json_chars = (MAX_CHARS, MAX_CHARS) if asked_for_rows else (DEFAULT_TEXT_CHARS, DEFAULT_JSON_CHARS)
    shown = result
    while True:
        text = _markdown(tool, shown)
        text_size, json_size = len(text), len(shown.model_dump_json())
        excess = max(text_size / text_chars, json_size / json_chars)
        if excess <= 1 or not isinstance(shown, Paged) or len(shown.rows) <= 1:
            break
        kept = max(1, min(len(shown.rows) - 1, int(len(shown.rows) / excess) + 1))
        cut = Notice("rows_cut", f"Only {kept} rows fit in one answer; continue with offset={shown.offset + kept}.")
        shown = result.model_copy(update={"rows": shown.rows[:kept], "warnings": [*result.warnings, cut]})
    if max(text_size, json_size) > MAX_CHARS:
        raise TraceLensError(
            "too_large", f"The answer passes {MAX_CHARS:,} characters. Ask for less, or use export to get a file."
        )
    return Answer(shown, text)


def _markdown(tool: AnyTool, result: Result) -> str:
    parts = [tool.render(result).strip()]
    if isinstance(result, Paged) and len(result.rows) < result.total_rows:
        last = result.offset + len(result.rows)
        shown = f"Rows {result.offset + 1} to {last}" if result.rows else "No rows at this offset, out"
        more = f"; offset={last} gives more" if last < result.total_rows else ""
        parts.append(f"{shown} of {result.total_rows:,}{more}.")
    if result.warnings:
        parts.append("\n".join(f"- Warning ({notice.code}): {escape(notice.message)}" for notice in result.warnings))
    if result.next:
        parts.append(f"Next: {escape(result.next)}")
    return "\n\n".join(parts)
