"""A kernel's latency as a flame graph: by source file, source line, class and instruction."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tracelens_mcp.engine.kernel.locations import brief, location
from tracelens_mcp.engine.kernel.records import Instruction, Profile
from tracelens_mcp.engine.kernel.source_map import UNMAPPED, grouped, latency, stall
from tracelens_mcp.engine.outputs.plots.canvas import label, png

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Level = tuple[str, Callable[[Instruction], str]]

_INSTRUCTION: Level = ("instruction", lambda each: f"{each.code_line}: {each.text}")
_CLASS: Level = ("class", lambda each: each.kind)
_FILE: Level = ("file", lambda each: brief(location(each.source)[0]) if each.source else UNMAPPED)
_LINE: Level = ("line", lambda each: f"line {location(each.source)[1] or '?'}")
_NARROWEST = 0.002
_CHARACTERS = 165  # that fit across the picture


@dataclass(frozen=True)
class Frame:
    label: str
    depth: int
    start: float
    width: float
    """As a share of all latency."""
    stalled: float
    """As a share of its own."""


def frames(
    instructions: list[Instruction], levels: Sequence[Level], total: int, depth: int = 0, start: float = 0
) -> Iterator[Frame]:
    for name, own in grouped(instructions, levels[depth][1]):
        if (width := latency(own) / total) < _NARROWEST:
            return
        yield Frame(name, depth, start, width, stall(own) / latency(own))
        if depth + 1 < len(levels):
            yield from frames(own, levels, total, depth + 1, start)
        start += width


def flamegraph_png(profile: Profile) -> bytes:
    mapped = any(instruction.source for instruction in profile.instructions)
    levels = (_FILE, _LINE, _CLASS, _INSTRUCTION) if mapped else (_CLASS, _INSTRUCTION)
    total = latency(profile.instructions)

    def draw(axes: "Axes") -> None:
        _draw_frames(axes, list(frames(profile.instructions, levels, total)))
        axes.set(xlim=(0, 100), ylim=(len(levels) - 0.5, -0.5), xlabel=f"% of {total:,} {profile.unit}")
        axes.set_yticks(range(len(levels)), [name for name, _ in levels])
        axes.set_title(label(profile.kernel, 110))

    return png(draw, 1.4 + 0.6 * len(levels), left=0.065, right=0.93, width_inches=13.5)


def _draw_frames(axes: "Axes", boxes: list[Frame]) -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    colours = ScalarMappable(Normalize(0, 100), "YlOrRd")
    axes.barh(
        [box.depth for box in boxes],
        [100 * box.width for box in boxes],
        left=[100 * box.start for box in boxes],
        height=0.96,
        color=[colours.cmap(box.stalled) for box in boxes],
        edgecolor="white",
        linewidth=0.6,
    )
    for box in boxes:
        if (room := int(box.width * _CHARACTERS) - 1) >= 4:
            text, colour = f"{label(box.label, room)}\n{box.width:.0%}", "white" if box.stalled > 0.62 else "black"
            axes.text(100 * box.start + 0.25, box.depth, text, va="center", size=8, color=colour)
    axes.figure.colorbar(colours, cax=axes.inset_axes((1.01, 0, 0.015, 1)), label="% stalled")
