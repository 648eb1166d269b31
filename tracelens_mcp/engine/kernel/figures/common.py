"""The figures that counters give on either vendor, and the bound that follows from them."""

from dataclasses import dataclass, field

from tracelens_mcp.engine.results.base import Confidence
from tracelens_mcp.engine.results.counters import Compute, KernelRoofline, Lds, Memory, MissingCounters, Scratch

L1_LED = "memory (mostly L1)"
SATURATED_PCT = 80
BUSY_PCT = 60  # Nsight Compute's own line between a limit of throughput and one of latency
_LEADING_PCT = 40
_MOSTLY_MATRIX = 0.5
_MOSTLY_MISSES_PCT = 50


class Readings:
    """Counters by name, remembering which ones were used."""

    def __init__(self, values: dict[str, float]) -> None:
        self.values = values
        self.used: dict[str, float] = {}
        self._spelling = {name.lower(): name for name in values}

    def get(self, *names: str) -> float | None:
        """The first that was collected, with or without `_sum`."""
        for name in names:
            if key := self._spelling.get(name.lower()) or self._spelling.get(name.lower().removesuffix("_sum")):
                self.used[key] = self.values[key]
                return self.values[key]
        return None

    def whole(self, *names: str) -> int | None:
        value = self.get(*names)
        return None if value is None else round(value)


@dataclass
class Figures:
    memory: Memory
    compute: Compute
    lds: Lds
    scratch: Scratch
    memory_units: dict[str, float | None]
    """How busy each unit was, as a percentage of its peak."""
    compute_units: dict[str, float | None]
    used: dict[str, float]
    missing: list[MissingCounters] = field(default_factory=list)


def bound(figures: Figures) -> KernelRoofline:
    """From how busy the units were; failing that from the mix of work, which is only a hint. Never from occupancy."""
    memory = {unit: pct for unit, pct in figures.memory_units.items() if pct is not None}
    compute = {unit: pct for unit, pct in figures.compute_units.items() if pct is not None}
    units = memory | compute
    basis = "Of peak: " + ", ".join(f"{unit} {pct:.1f}%" for unit, pct in units.items()) + "."
    if not units:
        return _hinted(figures, "No unit's utilisation was collected.", units)
    busiest = max(units, key=units.__getitem__)
    top, others = units[busiest], compute if busiest in memory else memory
    confidence: Confidence
    if top >= BUSY_PCT:
        confidence = "high" if top >= SATURATED_PCT else "medium"
    elif not others:
        return _hinted(figures, f"{basis} How busy {'compute' if memory else 'memory'} was is unknown.", units)
    elif top >= max(_LEADING_PCT, 2 * max(others.values())):
        confidence, basis = "low", f"{basis} {busiest} leads but is not saturated, so latency matters too."
    else:
        basis += f" None reaches {BUSY_PCT}%, so the waves wait, or a unit that was not measured is the limit."
        return KernelRoofline(bound="latency", bound_basis=basis, confidence="medium", utilisation_pct=units)
    return KernelRoofline(
        bound="memory" if busiest in memory else "compute",
        bound_basis=basis,
        confidence=confidence,
        limiting_unit=busiest,
        utilisation_pct=units,
    )


def _hinted(figures: Figures, lack: str, units: dict[str, float]) -> KernelRoofline:
    matrix, hits = figures.compute.mfma_inst_frac, figures.memory.l2_hit_rate
    if matrix is not None and matrix >= _MOSTLY_MATRIX:
        basis = f"{lack} Only a hint: {matrix:.0%} of vector instructions are MFMA."
        return KernelRoofline(bound="compute", bound_basis=basis, confidence="low", utilisation_pct=units)
    if hits is not None and hits < _MOSTLY_MISSES_PCT:
        basis = f"{lack} Only a hint: {hits:.1f}% of L2 accesses hit."
        return KernelRoofline(bound="memory", bound_basis=basis, confidence="low", utilisation_pct=units)
    return KernelRoofline(bound=None, bound_basis=f"{lack} Collect the missing counters.", utilisation_pct=units)
