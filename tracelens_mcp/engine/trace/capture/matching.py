"""Finds the captured graph behind each graph launch. Launches that ran the same kernels are aligned once."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tracelens_mcp.engine.progress import check_cancelled
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.capture.alignment import LEAST_SHARED, Alignment, Replayed, align
from tracelens_mcp.engine.trace.capture.graphs import Graph, GraphSet, work_of
from tracelens_mcp.engine.trace.capture.shelf import Shelf
from tracelens_mcp.engine.trace.columns import NONE, Ints
from tracelens_mcp.engine.trace.naming import is_graph_launch, named
from tracelens_mcp.engine.trace.step_names import ServingStep
from tracelens_mcp.engine.trace.steps import step_at
from tracelens_mcp.engine.trace.tables import HostKind, Interner
from tracelens_mcp.engine.trace.trace import Trace

Miss = Literal["no_batch", "no_match", "no_step", "ambiguous"]


@dataclass(frozen=True, eq=False)
class Match:
    source: GraphSet
    graph: Graph
    alignment: Alignment


@dataclass(frozen=True, eq=False)
class Launch:
    step: int
    events: Ints
    """Rows of the replay's GPU events, in order of start."""
    outcome: Match | Miss


def match_launches(replay: Trace, shelf: Shelf) -> list[Launch]:
    """One for each graph launch that ran anything."""
    events, programs, program_of = _replayed(replay)
    serving, matcher = replay.serving_steps(), _Matcher(programs)
    passes = [(step, serving[step] if step >= 0 else None, rows) for step, rows in _launches_by_step(replay, events)]
    launches = []
    if any(serving) and len(shelf.batches) > 1:  # nothing says which size ran outside a server's steps
        strays = [row for step, _, rows in passes if step < 0 for row in rows if row in events]
        launches += [Launch(NONE, events[row], "no_step") for row in strays]
        passes = [each for each in passes if each[0] >= 0]
    shelf.prepare((batch, len(rows) > 1) for _, batch, rows in passes)
    for step, batch, rows in passes:
        check_cancelled()
        ran, piecewise = tuple(program_of.get(row, NONE) for row in rows), len(rows) > 1
        outcomes = matcher.outcomes(ran, shelf.sets_for(batch, piecewise), batch is not None)
        if piecewise and not _any_match(outcomes) and (full := _full_graphs(shelf, batch)):
            outcomes = matcher.outcomes(ran, full, True)
        launches += [Launch(step, events[row], to) for row, to in zip(rows, outcomes, strict=True) if row in events]
    return launches


def _any_match(outcomes: Sequence[Match | Miss]) -> bool:
    return any(isinstance(outcome, Match) for outcome in outcomes)


def _full_graphs(shelf: Shelf, step: ServingStep | None) -> tuple[GraphSet, ...]:
    """Several launches in a step may also be a full graph beside a draft model's, or one run several times."""
    return shelf.sets_for(step, piecewise=False) if step else ()


def _replayed(replay: Trace) -> tuple[dict[int, Ints], list[Replayed], dict[int, int]]:
    """Each launch's events, the distinct programs that launches ran, and which of them each launch ran."""
    gpu = replay.gpu
    rows = np.flatnonzero(gpu.in_graph)
    alike = Groups.by(gpu.kind[rows], gpu.name[rows])
    works = [work_of(int(gpu.kind[row]), replay.gpu_name(row)) for row in rows[alike.first].tolist()]
    by_launch, keys = Groups.by(gpu.launch[rows]), Interner[tuple[bytes, bool]]()
    events: dict[int, Ints] = {}
    programs: list[Replayed] = []
    program_of: dict[int, int] = {}
    for launch, members in zip(gpu.launch[rows[by_launch.first]].tolist(), by_launch.members(), strict=True):
        own, codes = rows[members], alike.of_row[members]
        stream = gpu.stream[own]
        concurrent = bool(((stream[1:] != stream[:-1]) & (gpu.start[own[1:]] < gpu.end[own[:-1]])).any())
        events[launch], program_of[launch] = own, keys[codes.tobytes(), concurrent]
        if len(keys) > len(programs):
            programs.append(Replayed(tuple(works[code] for code in codes.tolist()), concurrent))
    return events, programs, program_of


def _launches_by_step(replay: Trace, events: dict[int, Ints]) -> Iterator[tuple[int, list[int]]]:
    """In time order. A launch that left no GPU record keeps its place, since order tells the pieces apart."""
    host, layer = replay.host, replay.layer(HostKind.API)
    calls = layer.rows[named(replay.names, host.name[layer.rows], is_graph_launch)]
    working, outer = np.array(list(events), np.int64), layer.parent_of(calls)
    in_working = np.isin(outer, working) | np.isin(calls, layer.parent_of(working))
    calls = calls[np.isin(calls, working) | ~in_working]  # a runtime call and the driver call in it are one
    calls = calls[np.argsort(host.start[calls], kind="stable")]
    steps = step_at(host, replay.steps, host.start[calls])
    groups = Groups.by(steps)
    for step, members in zip(steps[groups.first].tolist(), groups.members(), strict=True):
        yield step, calls[members].tolist()


class _Matcher:
    def __init__(self, programs: list[Replayed]) -> None:
        self._programs = programs
        self.outcomes = functools.cache(self._outcomes)
        self._aligned = functools.cache(self._align)
        self._alone = functools.cache(self._match_alone)

    def _outcomes(self, ran: tuple[int, ...], sets: tuple[GraphSet, ...], one_pass: bool) -> list[Match | Miss]:
        """The k-th launch takes the k-th graph. Failing that a launch may take any graph, unless it is a piece."""
        if not sets:
            return ["no_batch"] * len(ran)
        orders = [order for source in sets if (order := self._in_order(ran, source))]
        loose = tuple(source for source in sets if not one_pass or len(source.graphs) == 1)
        decide = functools.cache(_agreed)
        return [
            decide(options) if (options := tuple(filter(None, column))) else self._alone(program, loose)
            for program, *column in zip(ran, *orders, strict=True)
        ]

    def _in_order(self, ran: tuple[int, ...], source: GraphSet) -> list[Match | None] | None:
        graphs = source.graphs
        if len(ran) % len(graphs):
            return None
        order = [self._aligned(program, source, graphs[k % len(graphs)]) for k, program in enumerate(ran)]
        events = sum(len(self._programs[program].work) for program in ran if program != NONE)
        recognised = sum(len(match.alignment.node) for match in order if match)
        return order if recognised >= LEAST_SHARED * events else None

    def _match_alone(self, program: int, sets: tuple[GraphSet, ...]) -> Match | Miss:
        options = [self._aligned(program, source, graph) for source in sets for graph in source.graphs]
        return _agreed(found) if (found := tuple(filter(None, options))) else "no_match"

    def _align(self, program: int, source: GraphSet, graph: Graph) -> Match | None:
        alignment = None if program == NONE else align(self._programs[program], graph)
        return Match(source, graph, alignment) if alignment else None


def _agreed(options: tuple[Match, ...]) -> Match | Miss:
    """Of the graphs that fit best, the first; without the events to which another gives different arguments."""
    most = max(option.alignment.paired for option in options)
    best, *rivals = (option for option in options if option.alignment.paired == most)
    if not rivals:
        return best
    node = best.alignment.node.copy()
    for rival in rivals:
        for event, (own, other) in enumerate(zip(node.tolist(), rival.alignment.node.tolist(), strict=True)):
            if other == NONE or (own != NONE and best.graph.nodes[own] != rival.graph.nodes[other]):
                node[event] = NONE
    alignment = replace(best.alignment, node=node)
    return replace(best, alignment=alignment) if alignment.paired >= LEAST_SHARED * most else "ambiguous"
