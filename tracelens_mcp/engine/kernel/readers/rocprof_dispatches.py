"""Dispatches from rocprofv3's counter and kernel files, and from rocprof-compute's `pmc_perf.csv`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.kernel.readers.devices import Gpu, gpu_of, gpus_near
from tracelens_mcp.engine.kernel.readers.sheets import COUNTER_COLUMN, Sheet, column_key, damaged
from tracelens_mcp.engine.kernel.records import Dispatch, Launch
from tracelens_mcp.engine.readers.kernel_names import without_descriptor
from tracelens_mcp.engine.text import plural

_Key = tuple[str, str | None, str | None]  # dispatch, process and kernel

_CHANNEL = re.compile(r"\[\d+\]$")
# Derived shares and means, which must not be added up over a dispatch's rows.
_AVERAGED = re.compile(r"(?i)[a-z0-9]*(hit|busy|stalled|conflict|percent|util|utilization|occupancy\w*)$")


def read_dispatches(sheet: Sheet, context: Sequence[Sheet], warnings: list[Notice]) -> list[Dispatch]:
    """In the order of their ids. `context` holds the files that may name the GPU."""
    gpus = gpus_near(sheet.path, context)
    header = next(sheet.rows(), [])
    counters = {column_key(name): name for name in header if COUNTER_COLUMN.match(name) or _AVERAGED.match(name)}
    dispatches: dict[_Key, Dispatch] = {}
    # rocprof-compute joins its passes in one file, where only the time tells two readings of a counter apart.
    passes: dict[tuple[_Key, str | None], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for position, record in enumerate(_whole_records(sheet, header, warnings)):
        number = record.get("dispatch_id") or record.get("index") or record.get("correlation_id") or str(position)
        key = (number, record.get("guid") or record.get("process_id"), record.get("kernel_name"))
        if key not in dispatches:
            dispatches[key] = _dispatch(sheet, record, number, gpus)
        readings = passes[key, record.get("start_timestamp")]
        if sheet.kind == "counter_rows":
            readings[record["counter_name"]].append(_counter_value(sheet, record, number))
        for column, name in counters.items():
            if (value := sheet.number(record[column])) is not None:
                readings[name] = [value]
    for (key, _), readings in passes.items():
        dispatches[key].values = counter_totals(readings) | dispatches[key].values
    return sorted(dispatches.values(), key=lambda dispatch: dispatch.id)


def _whole_records(sheet: Sheet, header: list[str], warnings: list[Notice]) -> Iterator[dict[str, str]]:
    columns = {column_key(name) for name in header if name}
    if sheet.kind == "counter_rows" and not {"counter_name", "counter_value"} <= columns:
        raise damaged(sheet.path, "the quotes in its header do not pair up")
    short = 0
    for record in sheet.records():
        if columns <= record.keys() and (record.get("kernel_name") or record.get("kernelname")):
            yield record
        else:
            short += 1
    if short:
        message = f"{plural(short, 'incomplete row')} of {sheet.path.name} left out; the file may be cut short."
        warnings.append(Notice("incomplete_rows", message))


def _counter_value(sheet: Sheet, record: dict[str, str], number: str) -> float:
    value = sheet.number(text := record["counter_value"])
    if value is None and text.lower().lstrip("-") not in ("", "nan", "inf", "n/a"):
        raise damaged(sheet.path, f"{record['counter_name']!r:.60} of dispatch {number:.20} is {text!r:.40}")
    return math.nan if value is None else value


def counter_totals(readings: dict[str, list[float]]) -> dict[str, float]:
    """One figure a counter. Channels, as rows or as `NAME[n]` columns, add up to `NAME_sum`."""
    totals: dict[str, float] = {}
    channels: dict[str, float] = defaultdict(float)
    for name, values in readings.items():
        value = fmean(values) if _AVERAGED.match(name) else sum(values)
        if _CHANNEL.search(name):
            channels[_CHANNEL.sub("_sum", name)] += value
        else:
            totals[name] = value
    return {name: value for name, value in (channels | totals).items() if not math.isnan(value)}


def _dispatch(sheet: Sheet, record: dict[str, str], number: str, gpus: dict[int, Gpu]) -> Dispatch:
    def whole(*columns: str) -> int | None:
        return sheet.whole(next((record[column] for column in columns if column in record), None))

    def size(column: str, older: str) -> int | None:
        sides = [whole(f"{column}_{axis}") or 0 for axis in "xyz"]
        return math.prod(sides) or whole(column, older) or None

    if (dispatch_id := sheet.whole(number)) is None:
        raise damaged(sheet.path, f"{number!r:.40} is not a dispatch id")
    launch = Launch(
        grid_threads=size("grid_size", "grd"),
        workgroup_size=size("workgroup_size", "wgr"),
        lds_bytes=whole("lds_block_size", "lds_per_workgroup", "group_segment_size", "lds"),
        scratch_bytes=whole("scratch_size", "scratch_per_workitem", "private_segment_size", "scr"),
        vgprs=whole("vgpr_count", "arch_vgpr"),
        accum_vgprs=whole("accum_vgpr_count", "accum_vgpr"),
        sgprs=whole("sgpr_count", "sgpr"),
    )
    start, end = whole("start_timestamp", "beginns"), whole("end_timestamp", "endns")
    rounded = "e" in record.get("end_timestamp", "").lower()  # as a spreadsheet leaves it: 8.1097E+14
    return Dispatch(
        id=dispatch_id,
        kernel=without_descriptor((record.get("kernel_name") or record["kernelname"]).strip()),
        vendor="amd",
        origin=sheet.path,
        launch=launch,
        device=gpu_of(gpus, sheet.whole(record.get("agent_id", "").removeprefix("Agent "))),
        time_ns=end - start if start is not None and end is not None and end > start and not rounded else None,
    )
