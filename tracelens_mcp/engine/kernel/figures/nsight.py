"""Figures from Nsight Compute's metrics."""

from tracelens_mcp.engine.kernel import nsight_names as names
from tracelens_mcp.engine.kernel.capture import Capture
from tracelens_mcp.engine.kernel.capture_commands import capture_command
from tracelens_mcp.engine.kernel.figures.common import L1_LED, Figures, Readings
from tracelens_mcp.engine.kernel.records import ratio
from tracelens_mcp.engine.results.counters import Compute, Lds, Memory, MissingCounters, Scratch

_SECTOR_BYTES = 32
_NEEDS = {
    "bound": (names.SM_PCT, names.MEMORY_PCT),
    "read_bytes": (names.READ_BYTES,),
    "write_bytes": (names.WRITE_BYTES,),
    "l2_hit_rate": (names.L2_HIT_PCT,),
    "sectors_per_request": (names.LOAD_SECTORS, names.LOAD_REQUESTS),
    "bank_conflict_pct": (names.BANK_CONFLICTS, names.SHARED_WAVEFRONTS),
    "mfma_busy_pct": (names.TENSOR_PCT,),
    "occupancy": (names.ALLOWED_WARPS,),
}


def nsight_figures(capture: Capture) -> Figures:
    readings = Readings(capture.counters.values if capture.counters else {})
    memory = _memory(capture, readings)
    # These metrics nest by source and target type, so the largest is the total.
    operations = [
        value
        for name, value in readings.values.items()
        if name.startswith(names.TENSOR_OPS_PREFIX) and name.endswith(".sum")
    ]
    local = readings.whole(names.LOCAL_STORE_SECTORS)
    return Figures(
        memory=memory,
        compute=Compute(
            mfma_busy_pct=readings.get(names.TENSOR_PCT, names.TENSOR_ACTIVE_PCT),
            matrix_flops=round(max(operations)) if operations else None,
        ),
        lds=Lds(
            bank_conflict_pct=ratio(readings.get(names.BANK_CONFLICTS), readings.get(names.SHARED_WAVEFRONTS), 100),
            bank_conflict_cycles=readings.whole(names.BANK_CONFLICTS),
        ),
        scratch=Scratch(local_store_bytes=None if local is None else _SECTOR_BYTES * local),
        memory_units=_memory_units(readings, memory),
        compute_units={"SM": readings.get(names.SM_PCT)},
        used=readings.used,
        missing=_missing(capture, Readings(readings.values)),
    )


def _memory(capture: Capture, readings: Readings) -> Memory:
    read, written = readings.whole(names.READ_BYTES), readings.whole(names.WRITE_BYTES)
    time_ns = capture.counters.time_ns if capture.counters else None
    rate = ratio(read + written, time_ns) if read is not None and written is not None else None
    excess = ratio(readings.get(names.EXCESS_SECTORS), readings.get(names.GLOBAL_SECTORS))
    return Memory(
        read_bytes=read,
        write_bytes=written,
        calibrated=read is not None,
        achieved_hbm_gbs_rough=ratio(readings.get(names.DRAM_BYTES_PER_S), 1e9) if rate is None else rate,
        peak_hbm_gbs=capture.arch.peak_bandwidth_gb_per_s if capture.arch else None,
        hbm_pct_of_peak=readings.get(names.DRAM_PCT, names.DRAM_UNIT_PCT),
        l2_hit_rate=readings.get(names.L2_HIT_PCT),
        sectors_per_request=ratio(readings.get(names.LOAD_SECTORS), readings.get(names.LOAD_REQUESTS)),
        excess_sector_frac=capture.profile.excess_sector_frac if excess is None and capture.profile else excess,
    )


def _memory_units(readings: Readings, memory: Memory) -> dict[str, float | None]:
    """Nsight's memory throughput is that of its busiest level, over the elapsed time."""
    overall = readings.get(names.MEMORY_PCT)
    levels = {"DRAM": memory.hbm_pct_of_peak, "L2": readings.get(names.L2_PCT)}
    if overall is None:
        return levels
    if any(pct is not None and pct >= overall - 0.05 for pct in levels.values()):
        return levels
    # L1's own metric covers active cycles only, so it can pass the overall figure without being the limit.
    l1 = readings.get(names.L1_PCT)
    return levels | {L1_LED if l1 is not None and l1 >= overall - 0.05 else "memory system": overall}


def _missing(capture: Capture, readings: Readings) -> list[MissingCounters]:
    absent = {figure: [name for name in needs if readings.get(name) is None] for figure, needs in _NEEDS.items()}
    if not (lacking := [figure for figure, metrics in absent.items() if metrics]):
        return []
    metrics = [name for figure in lacking for name in absent[figure]]
    command = capture_command("nvidia", capture.kernel, capture.launch_number)
    return [MissingCounters(figures=lacking, counters=metrics, command=command)]
