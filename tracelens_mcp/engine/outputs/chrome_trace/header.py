"""The top-level keys of an exported trace, from the facts that loading kept."""

from collections.abc import Sequence
from typing import Any

from tracelens_mcp.engine.readers.pytorch.header import RANK_HEADERS, RECORDED_FORMAT, VISIBLE_GPUS
from tracelens_mcp.engine.trace.tables import Device, Metadata


def header(ranks: Sequence[Metadata], base_ns: int) -> dict[str, Any]:
    """Ranks differ in their devices and process groups, so a merged file has a header for each."""
    shared = {"schemaVersion": 1, "displayTimeUnit": "ms", "baseTimeNanoseconds": max(base_ns, 0)}
    if len(ranks) == 1:
        return shared | _of_rank(ranks[0])
    return shared | {RANK_HEADERS: {str(metadata.rank): _of_rank(metadata) for metadata in ranks}}


def _of_rank(metadata: Metadata) -> dict[str, Any]:
    groups = [
        _known(pg_name=group.name, pg_desc=group.description, pg_size=group.size, ranks=group.ranks)
        for group in metadata.process_groups
    ]
    job = _known(backend=metadata.backend, rank=metadata.rank, world_size=metadata.world_size, pg_config=groups or None)
    return {
        RECORDED_FORMAT: metadata.format,
        VISIBLE_GPUS: metadata.visible_gpus,
        **_known(deviceProperties=list(map(_properties, metadata.devices)), distributedInfo=job or None),
    }


def _properties(device: Device) -> dict[str, Any]:
    major, _, minor = (device.compute_capability or "").partition(".")
    return _known(
        id=device.id,
        name=device.name,
        totalGlobalMem=device.memory_bytes,
        computeMajor=int(major) if major.isdecimal() else None,
        computeMinor=int(minor) if minor.isdecimal() else None,
        warpSize=device.warp_size,
        numSms=device.compute_units,
        clockMHz=device.clock_mhz,
        gcnArchName=device.gfx,
    )


def _known(**facts: object) -> dict[str, Any]:
    return {key: value for key, value in facts.items() if value is not None}
