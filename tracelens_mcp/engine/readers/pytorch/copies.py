"""Which GPU events move memory, which way, and how much."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from tracelens_mcp.engine.readers.pytorch.events import whole
from tracelens_mcp.engine.trace.columns import NONE
from tracelens_mcp.engine.trace.kernel_categories import ROCM_COPY_KERNEL, ROCM_FILL_KERNEL
from tracelens_mcp.engine.trace.tables import Direction, GpuEvents, GpuKind, HostSpans

# ROCm 7.1 files as kernels what the versions before and after it call copies and memsets.
_MISFILED = {
    "MEMORY_COPY_": GpuKind.MEMCPY,
    ROCM_COPY_KERNEL: GpuKind.MEMCPY,
    ROCM_FILL_KERNEL: GpuKind.MEMSET,
}
_ROUTE = re.compile(r"\b([HDAP])to([HDAP])\b|(H)(?:OST|ost)_?(?:TO|To)_?(D|H)|(D)(?:EVICE|evice)_?(?:TO|To)_?(D|H)")
_DIRECTIONS = {
    "HD": Direction.HOST_TO_DEVICE,
    "DH": Direction.DEVICE_TO_HOST,
    "DD": Direction.DEVICE_TO_DEVICE,
    "PP": Direction.PEER_TO_PEER,
    "HH": Direction.HOST_TO_HOST,
}
_HIP_MEMCPY_KINDS = {1: Direction.HOST_TO_DEVICE, 2: Direction.DEVICE_TO_HOST, 3: Direction.DEVICE_TO_DEVICE}


class _CopyCall(msgspec.Struct):
    size: Any = None
    bytes: Any = None  # its name in later versions
    kind: Any = None


def describe_copies(
    host: HostSpans, gpu: GpuEvents, names: Sequence[str], blobs: Sequence[bytes], *, refile: bool
) -> GpuEvents:
    """Without `refile`, events keep the kinds that they were written with."""
    used, which = np.unique(gpu.name, return_inverse=True)
    texts = [names[index] for index in used.tolist()]
    true_kind = np.array([_true_kind(text) for text in texts], np.int8)[which]
    kind = np.where(refile & (true_kind != NONE), true_kind, gpu.kind)
    direction = np.zeros(len(used), np.int8)
    for index in np.unique(which[kind == GpuKind.MEMCPY]).tolist():
        direction[index] = _direction(texts[index])
    gpu = gpu.replace(kind=kind, direction=np.where(kind == GpuKind.MEMCPY, direction[which], Direction.UNKNOWN))
    return _with_facts_of_calls(host, gpu, blobs)


def _true_kind(name: str) -> int:
    if not name.startswith(tuple(_MISFILED)):
        return NONE
    return next(kind for prefix, kind in _MISFILED.items() if name.startswith(prefix))


def _direction(name: str) -> Direction:
    found = _ROUTE.search(name)
    ends = "".join(filter(None, found.groups())) if found else ""
    return _DIRECTIONS.get(ends.replace("A", "D"), Direction.UNKNOWN)  # A is a CUDA array, which is on the device


def _with_facts_of_calls(host: HostSpans, gpu: GpuEvents, blobs: Sequence[bytes]) -> GpuEvents:
    """ROCm leaves the size to the call, and names a copy to or from pinned host memory DtoD."""
    calls = np.flatnonzero((host.correlation > 0) & (host.args != NONE))
    moves = np.flatnonzero(gpu.kind != GpuKind.KERNEL)
    _, in_calls, _ = np.intersect1d(host.correlation[calls], gpu.correlation[moves], return_indices=True)
    if not len(in_calls):
        return gpu
    calls = calls[in_calls]
    correlations = host.correlation[calls]
    moves = moves[np.isin(gpu.correlation[moves], correlations)]
    call = np.searchsorted(correlations, gpu.correlation[moves])
    used, which = np.unique(host.args[calls[call]], return_inverse=True)
    size, asked = np.array([_size_and_direction(blobs[index]) for index in used.tolist()], np.int64)[which].T

    sizes, direction = gpu.bytes.copy(), gpu.direction.copy()
    unsized = (sizes[moves] == NONE) & (np.bincount(call)[call] == 1)  # a copy in pieces: each one's share is unknown
    sizes[moves[unsized]] = size[unsized]
    doubtful = np.isin(direction[moves], (Direction.UNKNOWN, Direction.DEVICE_TO_DEVICE))
    corrected = doubtful & (gpu.kind[moves] == GpuKind.MEMCPY) & (asked != Direction.UNKNOWN)
    direction[moves[corrected]] = asked[corrected]
    return gpu.replace(bytes=sizes, direction=direction)


def _size_and_direction(blob: bytes) -> tuple[int, int]:
    try:
        call = msgspec.json.decode(blob, type=_CopyCall)
    except msgspec.DecodeError:
        return NONE, Direction.UNKNOWN
    return max(whole(call.size), whole(call.bytes), NONE), _HIP_MEMCPY_KINDS.get(whole(call.kind), Direction.UNKNOWN)
