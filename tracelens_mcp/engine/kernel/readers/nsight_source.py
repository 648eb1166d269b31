"""The source page of an Nsight Compute CSV export, as SASS alone or as `cuda,sass`."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field, replace

from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.kernel import nsight_names as names
from tracelens_mcp.engine.kernel.capture_commands import NCU_SOURCE_PAGE
from tracelens_mcp.engine.kernel.isa import sass_class
from tracelens_mcp.engine.kernel.readers.sheets import Sheet, column_key
from tracelens_mcp.engine.kernel.records import Instruction, Profile, ratio
from tracelens_mcp.engine.kernel.waits import follow_registers, in_order

_STALL_COLUMN = re.compile(r"(stall_|smsp__pcsamp_warps_issue_stalled_)(?!.*not_issued)\w{1,40}")
_SAMPLE_COLUMNS = ("#_samples", "smsp__pcsamp_sample_count", "warp_stall_sampling_(all_samples)")
_ADDRESS = re.compile(r"(0x)?[0-9a-fA-F]{1,16}")


@dataclass
class _Launch:
    kernel: str
    by_address: dict[int, Instruction] = field(default_factory=dict)
    source_text: dict[str, dict[int, str]] = field(default_factory=dict)
    sectors: int = 0


def read_source_page(sheet: Sheet) -> list[Profile]:
    """A profile for each launch. The page has no launch IDs, so they are numbered in order."""
    launches: list[_Launch] = []
    columns: list[str] = []
    path = source = ""
    for row in sheet.rows(from_header=False):
        label, keys = column_key(row[0]), [column_key(cell) for cell in row] if "source" in map(str.lower, row) else []
        if label in ("file_path", "file_name") and len(row) > 1:
            path = row[1]
        elif label in ("kernel_name", "function_name") and len(row) > 1:
            # With source lines, one launch has a block for each of its files.
            same = label == "function_name" and launches and launches[-1].kernel == names.kernel_name(row[1])
            if not same or path in launches[-1].source_text:
                launches.append(_Launch(names.kernel_name(row[1])))
        elif keys:
            columns, source = keys, ""
            launches = launches or [_Launch("unnamed kernel")]
        elif columns:
            record = dict(zip(columns, row, strict=False))  # of two Source columns, the SASS one is later
            if (line := sheet.whole(record.get("line_no"))) is not None and len(row) > 1:
                source = f"{path}:{line}"
                launches[-1].source_text.setdefault(path, {})[line] = row[1]
            _add_instruction(sheet, launches[-1], record, source)
    if not any(launch.by_address for launch in launches):
        raise TraceLensError("not_available", f"{sheet.path} lists no SASS. Export it with: {NCU_SOURCE_PAGE}")
    # Some versions print each launch twice. Two real launches never have the same samples.
    distinct = [launch for launch, _ in itertools.groupby(launches) if launch.by_address]
    return [_profile(sheet, launch, index) for index, launch in enumerate(distinct)]


def _add_instruction(sheet: Sheet, launch: _Launch, record: dict[str, str], source: str) -> None:
    if (
        not _ADDRESS.fullmatch(record.get("address", ""))
        or (address := int(record["address"], 16)) in launch.by_address
    ):
        return
    reasons = {
        names.stall_reason(column): count
        for column, text in record.items()
        if text != "0" and _STALL_COLUMN.fullmatch(column) and (count := sheet.whole(text))
    }
    listed = sum(reasons.values())
    samples = max(listed, *(sheet.whole(record.get(column)) or 0 for column in _SAMPLE_COLUMNS))
    if samples > listed:
        reasons[names.UNLISTED] = samples - listed
    text = " ".join(record.get("source", "").split())
    hit = sheet.whole(record.get("instructions_executed") or record.get("inst_executed"))
    stall = samples - reasons.get(names.ISSUING, 0)
    excess = sheet.whole(record.get("l2_theoretical_sectors_global_excessive")) or 0
    launch.by_address[address] = Instruction(
        0, text, sass_class(text), source, address, hit, samples, stall, None, reasons, excess
    )
    launch.sectors += sheet.whole(record.get("l2_theoretical_sectors_global")) or 0


def _profile(sheet: Sheet, launch: _Launch, index: int) -> Profile:
    listing = [replace(each, code_line=line) for line, (_, each) in enumerate(sorted(launch.by_address.items()), 1)]
    reasons: Counter[str] = Counter()
    for instruction in listing:
        reasons.update(instruction.reasons)
    return Profile(
        kernel=launch.kernel,
        vendor="nvidia",
        kind="nsight_source",
        unit="samples",
        origin=sheet.path,
        instructions=listing,
        by_class=dict(reasons),
        dispatch=index,
        producers=in_order(follow_registers(listing)),
        source_text=launch.source_text,
        excess_sector_frac=ratio(sum(each.excess_sectors for each in listing), launch.sectors),
    )
