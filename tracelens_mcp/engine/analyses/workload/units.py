"""A view's GPU events as units of work: one per op and shape, with its category and cost.

With dynamic shapes there can be a unit for each call. So what covers all units reads the columns of `Workload`, and
makes a `Unit` only of those that it shows.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tracelens_mcp.engine.analyses.owners import Labelling
from tracelens_mcp.engine.analyses.workload.costing import Costing
from tracelens_mcp.engine.analyses.workload.signatures import Signatures, signatures_of
from tracelens_mcp.engine.costs.model import Cost, OpCall
from tracelens_mcp.engine.trace.columns import NONE, Ints, lookup
from tracelens_mcp.engine.trace.memo import OnDemand, memoised
from tracelens_mcp.engine.trace.view import View

COMMUNICATION = "communication"
MEMCPY = "memcpy"


@dataclass(frozen=True, eq=False)
class Unit:
    """The calls of one op with one set of arguments; or, for work with no op, the launches of one kernel."""

    name: str
    category: str
    cost: Cost | None
    """Of one call; where it varies with the serving step, the mean."""
    count: int
    time_ns: int
    events: Ints
    kernel: str
    """The kernel that takes most of its time."""
    partial: bool
    """Its events are only part of each call's work, so it has no cost."""
    read_call: Callable[[], OpCall | None] = field(repr=False)

    @functools.cached_property
    def call(self) -> OpCall | None:
        return self.read_call()


@dataclass(frozen=True, eq=False)
class Workload:
    """The first four have an entry for each unit, longest first. Collectives and copies are in no unit."""

    signatures: Signatures
    category: Labelling
    costs: OnDemand[Cost | None]
    units: OnDemand[Unit]
    unit_of_event: Ints
    categories: Labelling
    """Of each event."""


@memoised
def workload_of(view: View) -> Workload:
    signatures, names = signatures_of(view), view.trace.names
    costing, kernel = Costing(view, signatures), signatures.kernels.firsts()
    costs = OnDemand(len(signatures), costing.cost)

    def unit(index: int) -> Unit:
        return Unit(
            name=names[signatures.name.item(index)],
            category=costing.category.label(index),
            cost=costs[index],
            count=signatures.count.item(index),
            time_ns=signatures.time_ns.item(index),
            events=signatures.events[index],
            kernel=names[kernel.item(index)],
            partial=signatures.partial.item(index),
            read_call=functools.partial(costing.call, index),
        )

    unit_of_event = np.full(len(view), NONE, np.int64)
    unit_of_event[signatures.events.values] = np.repeat(np.arange(len(signatures)), signatures.events.sizes())
    categories = _event_categories(view, costing.category, unit_of_event)
    return Workload(signatures, costing.category, costs, OnDemand(len(signatures), unit), unit_of_event, categories)


def _event_categories(view: View, of_unit: Labelling, unit_of_event: Ints) -> Labelling:
    labels, of_event = list(of_unit.labels), lookup(of_unit.of_event, unit_of_event)
    for label, chosen in ((MEMCPY, view.copies), (COMMUNICATION, ~view.copies & ~view.computation)):
        if chosen.any():
            labels += [] if label in labels else [label]
            of_event[chosen] = labels.index(label)
    return Labelling(labels, of_event)
