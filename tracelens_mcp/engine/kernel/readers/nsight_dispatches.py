"""Launches from the details and raw pages of an Nsight Compute CSV export."""

import math
import re
from dataclasses import replace

from tracelens_mcp.engine.kernel import nsight_names as names
from tracelens_mcp.engine.kernel.readers.devices import device_text
from tracelens_mcp.engine.kernel.readers.sheets import Sheet, column_key, damaged
from tracelens_mcp.engine.kernel.records import Dispatch, Launch, NsightRule
from tracelens_mcp.engine.trace.tables import Device

_NANOSECONDS = {"ns": 1, "us": 1e3, "µs": 1e3, "ms": 1e6, "s": 1e9}
_SCALED_BYTES = re.compile(r"([kmgt])(i?)(byte|b)")
_STALL_SENTENCE = re.compile(r"spends ([\d.,]+) cycles being stalled ([^.]*)")
_EXCESS_SECTORS = re.compile(r"total of (\d{1,20}) excessive sectors \(\d+% of the total (\d{1,20}) sectors")


def read_launches(sheet: Sheet) -> list[Dispatch]:
    launches: dict[tuple[str | None, ...], Dispatch] = {}
    units: dict[str, str] = {}
    gpu_names: dict[int, str] = {}
    for record in sheet.records():
        if not (record.get("id") or launches):
            units = record  # the raw page's second row
        if not (record.get("id") and record.get("kernel_name")):
            continue
        key = (record["id"], record.get("process_id"), record["kernel_name"])
        launch = launches.get(key) or launches.setdefault(key, _launch(sheet, record))
        if sheet.kind == "nsight_details":
            _add_details_row(sheet, launch, record)
            continue
        gpu_names[launch.id] = record.get("device__attribute_display_name", "")
        for column, text in record.items():
            if "__" in column or column.startswith("memory_"):
                _add_metric(launch, names.BY_LABEL.get(column, column), sheet.number(text), units.get(column, ""))
    for launch in launches.values():
        _describe(launch, gpu_names.get(launch.id))
    return list(launches.values())


def _launch(sheet: Sheet, record: dict[str, str]) -> Dispatch:
    if (launch_id := sheet.whole(record["id"])) is None:
        raise damaged(sheet.path, f"{record['id']!r:.40} is not a launch ID")
    block, grid = _volume(record.get("block_size")), _volume(record.get("grid_size"))
    capability = sheet.number(record.get("cc"))
    return Dispatch(
        id=launch_id,
        kernel=names.kernel_name(record["kernel_name"]),
        vendor="nvidia",
        origin=sheet.path,
        launch=Launch(grid_threads=block * grid if block and grid else None, workgroup_size=block),
        device=Device(id=0, compute_capability=f"{capability:.1f}" if capability else None, warp_size=32),
        process=record.get("process_id", ""),
    )


def _volume(dimensions: str | None) -> int | None:
    sides = re.findall(r"\d{1,12}", dimensions or "", re.ASCII)[:3]
    return math.prod(map(int, sides)) if sides else None


def _add_details_row(sheet: Sheet, launch: Dispatch, record: dict[str, str]) -> None:
    if rule := record.get("rule_name"):
        description = record.get("rule_description", "")
        launch.rules.append(NsightRule(rule, description, sheet.number(record.get("estimated_speedup"))))
        _add_figures_of_rule(sheet, launch, description)
        return
    label, unit = column_key(record.get("metric_name", "")), record.get("metric_unit", "")
    if label == "memory_throughput" and unit != "%":
        name = names.DRAM_BYTES_PER_S
    elif label.startswith("stall_") or label == "selected":
        name = names.stall_metric(names.stall_reason(label))
    else:
        name = names.BY_LABEL.get(label, label)
    _add_metric(launch, name, sheet.number(record.get("metric_value")), unit)


def _add_figures_of_rule(sheet: Sheet, launch: Dispatch, description: str) -> None:
    """By default a details page gives stalls and wasted sectors only inside the text of its rules."""
    if (stall := _STALL_SENTENCE.search(description)) and (reason := names.reason_in_words(stall[2])):
        _add_if_new(launch, names.stall_metric(reason), sheet.number(stall[1]))
    if excess := _EXCESS_SECTORS.search(description):
        _add_if_new(launch, names.EXCESS_SECTORS, float(excess[1]))
        _add_if_new(launch, names.GLOBAL_SECTORS, float(excess[2]))


def _add_if_new(launch: Dispatch, name: str, value: float | None) -> None:
    if value is not None:
        launch.values.setdefault(name, value)


def _add_metric(launch: Dispatch, name: str, value: float | None, unit: str) -> None:
    if value is None:
        return
    numerator = unit.lower().partition("/")[0]
    if name == names.DURATION:
        if nanoseconds := _NANOSECONDS.get(numerator.replace("second", "s")):
            launch.values[name] = value * nanoseconds
    elif scaled := _SCALED_BYTES.fullmatch(numerator):
        launch.values[name] = value * (1024 if scaled[2] else 1000) ** ("kmgt".index(scaled[1]) + 1)
    else:
        launch.values[name] = value


def _describe(launch: Dispatch, gpu_name: str | None) -> None:
    def whole(*metrics: str) -> int | None:
        found = [launch.values[metric] for metric in metrics if metric in launch.values]
        return round(sum(found)) if found else None

    launch.time_ns = launch.values.get(names.DURATION) or None
    launch.launch = Launch(
        grid_threads=launch.launch.grid_threads or whole(names.THREADS),
        workgroup_size=launch.launch.workgroup_size or whole(names.BLOCK_SIZE),
        lds_bytes=whole(names.STATIC_SHARED, names.DYNAMIC_SHARED),
        vgprs=whole(names.REGISTERS),
    )
    if launch.device:
        units = whole(names.SM_COUNT) or whole("device__attribute_multiprocessor_count")
        launch.device = replace(launch.device, name=device_text(gpu_name), compute_units=units)
