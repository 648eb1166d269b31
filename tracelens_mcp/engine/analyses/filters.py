"""Narrowing a view's events by category, name and keyword."""

from collections.abc import Iterable

from tracelens_mcp.engine.errors import Notice, nearest
from tracelens_mcp.engine.text import as_recorded, shorten


def name_matches(wanted: str, names: Iterable[str]) -> set[str]:
    """The name that equals `wanted` if there is one, so that aten::add leaves out aten::addmm; else those with it."""
    candidates, text = set(names), as_recorded(wanted).lower()
    return {wanted} if wanted in candidates else {name for name in candidates if text in name.lower()}


def category_matches(wanted: str, category: str) -> bool:
    """In any letter case; a stem such as "conv" takes both conv_fwd and conv_bwd."""
    return wanted.lower() in (category, category.removesuffix("_fwd").removesuffix("_bwd"))


def no_match_notice(what: str, wanted: str, present: Iterable[str]) -> Notice:
    present = sorted(set(present))
    offered = present if what == "category" else nearest(wanted, present)
    hint = f" Here: {', '.join(shorten(name, 60) for name in offered)}." if offered else ""
    return Notice("no_match", f"No {what} in scope matches {shorten(wanted, 60)!r}.{hint}")
