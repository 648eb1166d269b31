"""Cuts an inspection down until it fits an answer, saying what went."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.results.inspect import Inspection, Link
from tracelens_mcp.engine.text import shorten
from tracelens_mcp.engine.trace.naming import is_source_frame

OUTER_FRAMES = 3
MOST_ARGUMENTS = 40


class Room(NamedTuple):
    name: int
    argument: int
    stack: int
    rows: int
    command: int = 1_000


# The name goes last: this is the one place that gives it whole.
_ROOMS = (
    Room(20_000, 4_000, 200, 200, 20_000),
    Room(20_000, 1_000, 40, 100),
    Room(20_000, 600, 30, 50),
    Room(20_000, 400, 24, 15),
    Room(20_000, 300, 16, 8),
    Room(20_000, 100, 8, 3),
    Room(5_000, 60, 4, 1),
    Room(2_500, 60, 4, 1),
    Room(600, 30, 4, 1),
)


def fitted(whole: Inspection, fits: Callable[[Inspection], bool]) -> Inspection:
    for room in _ROOMS:
        if fits(cut := _within(whole, room)):
            break
    return cut


def _within(whole: Inspection, room: Room) -> Inspection:
    shorter = {
        "name": shorten(whole.name, room.name),
        "arguments": _arguments(whole.arguments, room.argument),
        "cost_parameters": _arguments(whole.cost_parameters, room.argument),
        "stack": _stack(whole.stack, room.stack),
        "children": whole.children[: room.rows],
        "kernels": whole.kernels[: room.rows],
        "data": whole.data[: room.rows],
        # Half a command is of no use.
        "capture_command": whole.capture_command if len(whole.capture_command or "") <= room.command else None,
    }
    if not (cut := [field for field, value in shorter.items() if value != getattr(whole, field)]):
        return whole
    frames = f" The stack has {len(whole.stack)} entries; the framework's frames went first." if "stack" in cut else ""
    notice = Notice("fields_cut", f"Shortened to fit: {', '.join(cut)}.{frames} Pass `limit` for a longer answer.")
    return whole.model_copy(update={**shorter, "warnings": [*whole.warnings, notice]})


def _arguments(arguments: Mapping[str, Any], width: int) -> dict[str, Any]:
    """A value too long to keep becomes the start of its JSON text."""
    kept = {}
    for key, value in list(arguments.items())[:MOST_ARGUMENTS]:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        kept[shorten(key, 60)] = value if len(text) <= width else shorten(text, width)
    return kept


def _stack(stack: list[Link], most: int) -> list[Link]:
    if len(stack) > most:
        stack = [link for link in stack if link.kind != "frame" or is_source_frame(link.name)]
    outer = min(OUTER_FRAMES, most // 4)
    return stack if len(stack) <= most else [*stack[:outer], *stack[outer - most :]]
