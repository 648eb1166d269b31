"""A gap's Data table, in the columns that the report's consumers expect of each tier."""

from collections import defaultdict
from collections.abc import Iterator

from tracelens_mcp.engine.analyses import owners
from tracelens_mcp.engine.analyses.compare.matches import Item, calls_of, dimensions_of, op_name
from tracelens_mcp.engine.findings.comparative.contest import Contest
from tracelens_mcp.engine.findings.comparative.efficiency import limit_of_leaves
from tracelens_mcp.engine.findings.comparative.gaps import Gap, summed_us
from tracelens_mcp.engine.findings.finding import DataTable
from tracelens_mcp.engine.text import KERNEL_WIDTH, milliseconds, number, shorten, shorten_frame

MAX_ROWS = 10
_KERNELS_NAMED = 3
_COMPUTE_HEADINGS = (
    *("Operation", "Args (T1)", "Kernel Path", "Kernel Name", "Trace 1 Time (ms)", "Trace 2 Time (ms)"),
    *("Count (T1/T2)", "Difference (ms)", "FLOPS/Byte (T1)", "Bound (T1)", "Kernel Name (T2)"),
)


def compute_table(contest: Contest, gap: Gap) -> DataTable:
    """A row for each op and shape, largest loss first. As the format has it, Difference is trace 2 less trace 1."""
    pair = gap.pair
    rows = sorted(_by_shape(gap), key=lambda row: summed_us(pair.reference, row[1]) - summed_us(pair.trace, row[0]))
    shown = [row for row in rows if row[0]][:MAX_ROWS]
    cells = [_compute_row(contest, ours, theirs) for ours, theirs in shown]
    if rest := [row for row in rows if not any(row is each for each in shown)]:
        ours, theirs = ([item for row in rest for item in row[side]] for side in (0, 1))
        cells.append(["(the rest)", None, None, None, *_times(contest, ours, theirs), None, None, None])
    return DataTable(_COMPUTE_HEADINGS, cells)


def fusion_table(gap: Gap) -> DataTable:
    rows: list[tuple[object, ...]] = []
    for label, side, items in (("1", gap.pair.trace, gap.ours), ("2", gap.pair.reference, gap.theirs)):
        kernels = defaultdict[tuple[str, str], list[Item]](list)
        for item in items:
            kernels[item[1].kernel, op_name(item[1])].append(item)
        ordered = sorted(kernels.values(), key=lambda own: -summed_us(side, own))
        for own in ordered[:MAX_ROWS]:
            leaf, launches = own[0][1], side.count(sum(leaf.launches for _, leaf in own))
            cost = "no" if leaf.bytes is None else "yes"
            kernel, op = shorten(leaf.kernel, KERNEL_WIDTH), shorten(op_name(leaf), 60)
            rows.append((kernel, leaf.category, f"{summed_us(side, own):.1f}", cost, label, op, launches))
        if rest := [item for own in ordered[MAX_ROWS:] for item in own]:
            rows.append(("(the rest)", None, f"{summed_us(side, rest):.1f}", None, label, None, None))
    return DataTable(("Kernel", "Type", "Duration (us)", "Perf model", "Trace", "Operation", "Launches"), rows)


def source_of(contest: Contest, items: list[Item]) -> str | None:
    """The source frame of the longest of these events."""
    view, events = contest.run.view, contest.run.events([leaf for _, leaf in items])
    source = owners.by_source(view).label(int(events[view.durations[events].argmax()])) if len(events) else None
    return None if source in (None, owners.UNATTRIBUTED) else shorten_frame(source or "", 120)


def _by_shape(gap: Gap) -> Iterator[tuple[list[Item], list[Item]]]:
    """A match is split by dimensions where both sides have the same ones."""
    rows = defaultdict[object, tuple[list[Item], list[Item]]](lambda: ([], []))
    for match in gap.matches:
        ours, theirs = ({dimensions_of(leaf) for _, leaf in items} for items in (match.ours, match.theirs))
        first = (match.ours or match.theirs)[0][1]
        for side, items in enumerate((match.ours, match.theirs)):
            for item in items:
                whole = (op_name(first), dimensions_of(item[1])) if ours == theirs and not match.replaced else match
                rows[whole][side].append(item)
    yield from rows.values()


def _compute_row(contest: Contest, ours: list[Item], theirs: list[Item]) -> list[object]:
    main = max((leaf for _, leaf in ours), key=lambda leaf: leaf.time_ns)
    alike = [leaf for _, leaf in ours if (op_name(leaf), leaf.shapes) == (op_name(main), main.shapes)]
    limit = limit_of_leaves(contest.pair.trace, alike)
    others = len({(op_name(leaf), leaf.shapes) for _, leaf in ours}) - 1
    return [
        shorten(op_name(main), KERNEL_WIDTH),
        (*main.shapes.split(", "), *[f"and {others} more"] * bool(others)) if main.shapes else None,
        source_of(contest, ours),
        _kernels(ours),
        *_times(contest, ours, theirs),
        f"{main.flops / main.bytes:.2f}" if main.flops is not None and main.bytes else None,
        f"{limit.bound}-bound" if limit else None,
        _kernels(theirs),
    ]


def _times(contest: Contest, ours: list[Item], theirs: list[Item]) -> tuple[str, ...]:
    pair = contest.pair
    time_us, reference_us = summed_us(pair.trace, ours), summed_us(pair.reference, theirs)
    counts = f"{number(calls_of(pair, pair.trace, ours))} / {number(calls_of(pair, pair.reference, theirs))}"
    return milliseconds(time_us), milliseconds(reference_us), counts, milliseconds(reference_us - time_us)


def _kernels(items: list[Item]) -> str | tuple[str, ...] | None:
    ordered = sorted((leaf for _, leaf in items), key=lambda leaf: -leaf.time_ns)
    names = [shorten(name, KERNEL_WIDTH) for name in dict.fromkeys(leaf.kernel for leaf in ordered)][:_KERNELS_NAMED]
    return tuple(f"Kernel {at}: {name}" for at, name in enumerate(names, 1)) if names[1:] else next(iter(names), None)
