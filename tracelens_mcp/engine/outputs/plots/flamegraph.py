"""A kernel's latency as a flame graph: by source file, source line, class and instruction."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tracelens_mcp.engine.kernel.locations import brief, location
from tracelens_mcp.engine.kernel.records import Instruction, Profile
from tracelens_mcp.engine.kernel.source_map import UNMAPPED, grouped, latency, stall
from tracelens_mcp.engine.text import printable, shorten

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
    for label, own in grouped(instructions, levels[depth][1]):
        if (width := latency(own) / total) < _NARROWEST:
            return
        yield Frame(label, depth, start, width, stall(own) / latency(own))
        if depth + 1 < len(levels):
            yield from frames(own, levels, total, depth + 1, start)
        start += width


def flamegraph_png(profile: Profile) -> bytes:
    import matplotlib as mpl
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.figure import Figure

    mapped = any(instruction.source for instruction in profile.instructions)
    levels = (_FILE, _LINE, _CLASS, _INSTRUCTION) if mapped else (_CLASS, _INSTRUCTION)
    total = latency(profile.instructions)
    boxes = list(frames(profile.instructions, levels, total))
    colours = ScalarMappable(Normalize(0, 100), mpl.colormaps["YlOrRd"])

    figure = Figure(figsize=(13, 1.4 + 0.6 * len(levels)), dpi=110, layout="constrained")
    axes = figure.add_subplot()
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
            label = f"{shorten(printable(box.label), room)}\n{box.width:.0%}"
            colour = "white" if box.stalled > 0.62 else "black"
            axes.text(100 * box.start + 0.25, box.depth, label, va="center", size=8, color=colour, parse_math=False)
    axes.set(xlim=(0, 100), ylim=(len(levels) - 0.5, -0.5), xlabel=f"% of {total:,} {profile.unit}")
    axes.set_yticks(range(len(levels)), [name for name, _ in levels])
    axes.set_title(shorten(printable(profile.kernel), 110), loc="left", parse_math=False)
    figure.colorbar(colours, ax=axes, label="% stalled", pad=0.01, aspect=12)
    picture = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a name may hold glyphs that the font lacks
        figure.savefig(picture, format="png", metadata={"Software": None})
    return picture.getvalue()
