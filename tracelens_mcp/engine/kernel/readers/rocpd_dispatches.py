"""Dispatches with their counters from a rocpd database, which rocprofv3 writes by default since ROCm 7."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.kernel.readers.devices import Gpu, device_text
from tracelens_mcp.engine.kernel.readers.rocprof_dispatches import counter_totals
from tracelens_mcp.engine.kernel.records import Dispatch, Launch
from tracelens_mcp.engine.readers.database import Database, is_database, open_database
from tracelens_mcp.engine.readers.rocprof import rocpd


def holds_counters(path: Path) -> bool:
    try:
        if not is_database(path):
            return False
        with open_database(path) as database:
            return any(rocpd.has_counters(database, suffix) for suffix in rocpd.table_suffixes(database))
    except (TraceLensError, OSError):
        return False


def read_database(path: Path) -> list[Dispatch]:
    """In the order of their ids. A merged database has a set of tables for each process."""
    with open_database(path) as database:
        found = [each for suffix in rocpd.table_suffixes(database) for each in _dispatches(database, suffix, path)]
    return sorted(found, key=lambda dispatch: dispatch.id)


def _dispatches(database: Database, suffix: str, path: Path) -> Iterator[Dispatch]:
    readings, gpus = _readings(database, suffix), dict(_gpus(database, suffix))
    symbols = database.rows(f"rocpd_info_kernel_symbol{suffix}", "id arch_vgpr_count accum_vgpr_count sgpr_count")
    registers = {kernel: counts for kernel, *counts in symbols}
    name = cache(lambda kernel: rocpd.symbol_name(database, suffix, kernel) or "unnamed kernel")
    columns = f"event_id dispatch_id kernel_id agent_id start end {rocpd.LAUNCH_SIZES}"
    for event, number, kernel, agent, start, end, *sizes in database.rows(f"rocpd_kernel_dispatch{suffix}", columns):
        if event not in readings or number is None:
            continue
        threads, workgroup = (math.prod(side or 0 for side in sides) or None for sides in (sizes[:3], sizes[3:6]))
        yield Dispatch(
            id=number,
            kernel=name(kernel),
            vendor="amd",
            origin=path,
            launch=Launch(threads, workgroup, *sizes[6:], *registers.get(kernel, ())),
            device=gpus.get(agent),
            time_ns=end - start if start and end and end > start else None,
            values=counter_totals(readings[event]),
        )


def _readings(database: Database, suffix: str) -> dict[int, dict[str, list[float]]]:
    """By event and counter, a value for each instance of the counter's hardware block."""
    names = dict(database.rows(f"rocpd_info_pmc{suffix}", "id name:text"))
    readings: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for event, counter, value in database.rows(f"rocpd_pmc_event{suffix}", "event_id pmc_id value:real"):
        if names.get(counter) and value is not None and 0 <= value < 2**64:
            readings[event][names[counter]].append(value)
    return readings


def _gpus(database: Database, suffix: str) -> Iterator[tuple[int, Gpu]]:
    for agent, device, dies in rocpd.gpu_agents(database, suffix):
        gpu = Gpu(**vars(device), dies=dies)
        yield agent, replace(gpu, name=device_text(gpu.name), gfx=device_text(gpu.gfx))
