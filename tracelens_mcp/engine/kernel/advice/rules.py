"""Which remedy each signal calls for, ranked by the share of the stall that it addresses."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tracelens_mcp.engine.kernel.advice.remedies import REMEDIES
from tracelens_mcp.engine.kernel.advice.signals import Signals, lgkmcnt_waits
from tracelens_mcp.engine.kernel.figures.common import BUSY_PCT, L1_LED, SATURATED_PCT
from tracelens_mcp.engine.kernel.isa import access_bytes, is_shuffle, is_spill, waits_on_both
from tracelens_mcp.engine.kernel.locations import shown
from tracelens_mcp.engine.kernel.records import Instruction
from tracelens_mcp.engine.kernel.waits import producers_of
from tracelens_mcp.engine.results.base import Confidence
from tracelens_mcp.engine.results.capture import Evidence, Recommendation

# Percentages of all stall from which a class gets advice.
_MEMORY_PCT, _LDS_WAIT_PCT, _LDS_PCT, _MINOR_PCT, _MATH_PCT, _DOMINANT_PCT = 10, 15, 8, 5, 15, 30
_POOR_L2_PCT = 70
_WASTED_FRAC = 0.15
_CONFLICT_PCT = 5
_FEW_WAVES_PCT = 25
_WIDEST_BYTES = 16


@dataclass(frozen=True)
class _Lead:
    rule: str
    stall_class: str | None = None
    share: float = 0
    """Of the stall, or of the GPU left idle, that it addresses."""
    counter: tuple[str, float] | None = None
    """A counter's figure that confirms it, or that is the only evidence."""
    among: Callable[[Instruction], bool] = lambda _: True
    caveat: str = ""


def recommend(signals: Signals) -> list[Recommendation]:
    profile = signals.capture.profile
    if profile and profile.waves and profile.degenerate:
        early = 100 * profile.waves.early_exits / len(profile.waves.durations)
        leads = [_Lead("recapture", counter=("traced waves that exit early, %", early))]
    elif (busy := signals.figures.compute.mfma_busy_pct or 0) >= SATURATED_PCT and signals.roofline.bound == "compute":
        # Waves must wait somewhere while the matrix cores work, so no stall is a fault.
        leads = [_Lead("less_matrix_work", counter=("matrix cores busy, %", busy))]
    else:
        leads = sorted((lead for rule in _RULES for lead in rule(signals)), key=lambda lead: -lead.share)
    first_of_each = [lead for place, lead in enumerate(leads) if lead.rule not in {each.rule for each in leads[:place]}]
    return [_recommendation(signals, lead, rank) for rank, lead in enumerate(first_of_each, 1)]


def _memory_waits(signals: Signals) -> Iterator[_Lead]:
    name = "long_scoreboard" if signals.capture.vendor == "nvidia" else "vmcnt"
    share, memory, roofline = signals.share(name), signals.figures.memory, signals.roofline
    waiting = share > _MEMORY_PCT
    if roofline.limiting_unit in ("HBM", "DRAM") and memory.hbm_pct_of_peak:
        bandwidth = ("memory bandwidth, % of peak", memory.hbm_pct_of_peak)
        if memory.hbm_pct_of_peak >= SATURATED_PCT:
            yield _Lead("fewer_bytes", name if waiting else None, share, bandwidth)
            return
        yield _Lead("fewer_bytes", counter=bandwidth, caveat="Bandwidth is the busiest unit here, but not saturated.")
    if not waiting:
        return
    yield from _hiding(signals, name)
    # A low hit rate is a fault only where tiles share operands.
    if signals.uses_matrix_cores and memory.l2_hit_rate is not None and memory.l2_hit_rate < _POOR_L2_PCT:
        yield _Lead("locality", name, share, ("L2 hit rate, %", memory.l2_hit_rate))


def _hiding(signals: Signals, name: str) -> Iterator[_Lead]:
    """Only a wait in a loop has a next tile to prefetch. Every wave runs the first instruction once."""
    share, both = signals.share(name), signals.share_where(name, waits_on_both)
    caveat = f"{both:.0f} of the class's {share:.0f} points also wait on lgkmcnt." if both > _MINOR_PCT else ""
    if not (once := signals.instructions[0].hit if signals.instructions else None):
        caveat += " If the wait is in no loop, give each thread more elements instead."
        yield _Lead("prefetch", name, share, caveat=caveat.strip())
        return
    repeated = {each.code_line for each in signals.instructions if (each.hit or 0) > once}
    single = {each.code_line for each in signals.instructions} - repeated
    for rule, among in (("prefetch", _on_lines(repeated)), ("loads_in_flight", _on_lines(single))):
        if (part := signals.share_where(name, among)) > _MINOR_PCT:
            yield _Lead(rule, name, part, among=among, caveat=caveat)


def _coalescing(signals: Signals) -> Iterator[_Lead]:
    memory = signals.figures.memory
    name = max(("lg_throttle", "long_scoreboard", "drain", "vmem_load", "vmcnt"), key=signals.share)
    for signal, wasted in (
        ("global sectors wasted, %", memory.excess_sector_frac),
        ("memory reads of only 32 bytes, %", memory.partial_32b_frac),
    ):
        if wasted and wasted > _WASTED_FRAC:
            share = signals.share(name)
            yield _Lead("coalesce", name if share else None, share, (signal, 100 * wasted))


def _memory_queue(signals: Signals) -> Iterator[_Lead]:
    def is_narrow(instruction: Instruction) -> bool:
        return (access_bytes(instruction) or _WIDEST_BYTES) < _WIDEST_BYTES

    name = max(("vmem_load", "vmem_store", "lg_throttle"), key=signals.share)
    if (narrow := signals.share_where(name, is_narrow)) > _MINOR_PCT:
        yield _Lead("wide_access", name, narrow, among=is_narrow)
    if (rest := signals.share(name) - narrow) > _MEMORY_PCT:
        yield _Lead("fewer_accesses", name, rest, among=lambda instruction: not is_narrow(instruction))
    if (share := signals.share("drain")) > _MATH_PCT:
        yield _Lead("store_drain", "drain", share)


def _cache_limit(signals: Signals) -> Iterator[_Lead]:
    """Wasted sectors and bank conflicts fill a cache too, and have remedies of their own."""
    unit, figures = signals.roofline.limiting_unit or "", signals.figures
    wasteful = (figures.memory.excess_sector_frac or 0) > _WASTED_FRAC
    conflicted = (figures.lds.bank_conflict_pct or 0) > _CONFLICT_PCT
    busy = signals.roofline.utilisation_pct.get(unit, 0)
    if unit in (L1_LED, "L2") and busy >= BUSY_PCT and not (wasteful or conflicted):
        yield _Lead("cache_traffic", counter=(f"{unit} throughput, % of peak", busy))


def _lds_queue(signals: Signals) -> Iterator[_Lead]:
    conflicts, has_lds = signals.figures.lds.bank_conflict_pct, signals.occupancy.lds_bytes != 0
    queue = max(("lds", "mio_throttle"), key=signals.share)
    shuffling = signals.share_where(queue, is_shuffle)
    if conflicts is not None and conflicts > _CONFLICT_PCT and has_lds:
        name = max((queue, "short_scoreboard"), key=signals.share)
        share = signals.share(name)
        yield _Lead("bank_conflicts", name if share else None, share, ("LDS bank conflicts, %", conflicts))
    elif (share := signals.share(queue) - shuffling) > _LDS_PCT and has_lds:
        rule = "bank_conflicts" if conflicts is None else "fewer_lds_accesses"
        yield _Lead(rule, queue, share, among=lambda instruction: not is_shuffle(instruction))
    if shuffling > _LDS_PCT:
        yield _Lead("shuffles", queue, shuffling, among=is_shuffle)


def _lds_waits(signals: Signals) -> Iterator[_Lead]:
    if (share := signals.share("short_scoreboard")) > _LDS_WAIT_PCT:
        if signals.occupancy.lds_bytes != 0:
            yield _Lead("lds_earlier", "short_scoreboard", share, caveat="Special functions stall here too.")
        else:
            caveat = "With no shared memory, these waits are on special functions or shuffles."
            yield _Lead("less_math", "short_scoreboard", share, caveat=caveat)
    if signals.capture.profile and signals.share("lgkmcnt") > _LDS_WAIT_PCT:
        waits = lgkmcnt_waits(signals.capture.profile)
        producers = {"lds_earlier": ["lds"], "scalar_loads": ["smem"], "shuffles": ["shuffle"]}
        producers["lds_earlier" if signals.occupancy.lds_bytes != 0 else "shuffles"].append("mixed")
        for rule, kinds in producers.items():
            among = _on_lines({wait.code_line for kind in kinds for wait in waits.get(kind, ())})
            if (share := signals.share_where("lgkmcnt", among)) > _MINOR_PCT:
                yield _Lead(rule, "lgkmcnt", share, among=among)


def _single_classes(signals: Signals) -> Iterator[_Lead]:
    for name, threshold, rule in (
        ("barrier", _MINOR_PCT, "barriers"),
        ("mfma", _MINOR_PCT, "matrix_pipe"),
        ("valu", _MATH_PCT, "less_math"),
        ("math_pipe_throttle", _MATH_PCT, "matrix_pipe" if signals.uses_matrix_cores else "less_math"),
        ("wait", _DOMINANT_PCT, "dependencies"),
    ):
        if (share := signals.share(name)) > threshold:
            yield _Lead(rule, name, share)
    if signals.roofline.limiting_unit == "VALU":
        yield _Lead("less_math", counter=("VALU busy, %", signals.roofline.utilisation_pct["VALU"]))


def _resources(signals: Signals) -> Iterator[_Lead]:
    scratch, occupancy, launch = signals.figures.scratch, signals.occupancy, signals.capture.launch
    if spills := sum(each.hit or 0 for each in signals.instructions if is_spill(each)):
        yield _Lead("spills", counter=("spill instructions executed", spills))
    elif scratch.bytes_per_thread:
        yield _Lead("spills", counter=("scratch bytes per thread", scratch.bytes_per_thread))
    elif scratch.local_store_bytes:
        yield _Lead("spills", counter=("bytes stored to local memory", scratch.local_store_bytes))
    workgroups = (launch.grid_threads or 0) / (launch.workgroup_size or 1)
    if signals.roofline.bound in ("memory", "compute"):
        return
    if launch.workgroup_size and 0 < workgroups < (units := signals.capture.compute_units or 0):
        idle = 100 * (1 - workgroups / units)
        yield _Lead("small_grid", share=idle, counter=("CUs with no workgroup, %", idle))
    # Few waves matter only where waves are seen waiting for memory, and where the grid could supply more.
    waiting = signals.share("vmcnt", "long_scoreboard") > _DOMINANT_PCT
    supplied = (occupancy.grid_waves_per_cu or float("inf")) > (occupancy.waves_per_cu or 0)
    if waiting and supplied and occupancy.waves_per_cu and (occupancy.occupancy_pct or 100) < _FEW_WAVES_PCT:
        yield _Lead(
            "occupancy", counter=(f"waves per CU, limited by {occupancy.binding_limiter}", occupancy.waves_per_cu)
        )


_RULES = (_coalescing, _memory_waits, _memory_queue, _cache_limit, _lds_queue, _lds_waits, _single_classes, _resources)


def _on_lines(lines: set[int]) -> Callable[[Instruction], bool]:
    return lambda instruction: instruction.code_line in lines


def _costliest(signals: Signals, lead: _Lead) -> Instruction | None:
    if lead.rule == "coalesce" and (wasteful := [each for each in signals.instructions if each.excess_sectors]):
        return max(wasteful, key=lambda instruction: instruction.excess_sectors)  # the stall lands on a later one
    name = lead.stall_class or ""
    stalled = (each for each in signals.instructions if signals.stall(each, name) and lead.among(each))
    return max(stalled, key=lambda instruction: signals.stall(instruction, name), default=None)


def _recommendation(signals: Signals, lead: _Lead, rank: int) -> Recommendation:
    remedy = REMEDIES[lead.rule]
    expected = "The gain cannot be told from this capture."
    if lead.stall_class:
        expected = f"Acts on {round(lead.share, 2):.1f}% of the stall. Waves overlap, so the time saved is less."
    return Recommendation(
        rank=rank,
        rule=lead.rule,
        bubble_class=lead.stall_class,
        knob=remedy.knob,
        code_change=remedy.change,
        api=remedy.api(signals.languages),
        expected=expected,
        confidence=_confidence(lead),
        uncertainty=f"{remedy.uncertainty} {lead.caveat}".strip(),
        next_experiment=remedy.experiment,
        evidence=_evidence(signals, lead),
    )


def _confidence(lead: _Lead) -> Confidence:
    """High takes two kinds of evidence: a large stall, and a counter that explains it."""
    if lead.share < _DOMINANT_PCT:
        return "medium" if lead.counter and not lead.caveat and lead.rule not in ("recapture", "occupancy") else "low"
    return "high" if lead.counter and lead.stall_class else "medium"


def _evidence(signals: Signals, lead: _Lead) -> Evidence:
    part = "" if math.isclose(lead.share, signals.share(lead.stall_class or "")) else "this part of "
    signal, value = lead.counter or (f"{part}{lead.stall_class}, % of stall", lead.share)
    profile, instruction = signals.capture.profile, _costliest(signals, lead)
    if not (profile and instruction and lead.stall_class):
        return Evidence(signal=signal, value=round(value, 2))
    stall = signals.stall(instruction, lead.stall_class)
    by_source = {each.source or each.code_line: each for each in reversed(producers_of(profile, instruction))}
    return Evidence(
        signal=signal,
        value=round(value, 2),
        stall_pct_of_class=100 * stall / profile.by_class[lead.stall_class] if stall else None,
        code_line=instruction.code_line,
        inst=shown(instruction.text),
        source=shown(instruction.source),
        waits_on=sorted(by_source.values(), key=lambda producer: producer.code_line)[:2],
    )
