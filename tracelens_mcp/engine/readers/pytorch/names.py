"""Names as written, to the names and kinds of the tables."""

import re
from collections.abc import Sequence

import numpy as np

from tracelens_mcp.engine.trace.columns import NONE, Ints, lookup
from tracelens_mcp.engine.trace.tables import GpuEvents, HostKind, HostSpans, Interner

_MODULE = "nn.Module: "
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_WINDOWS_PATH = re.compile(r"[^\n\t\r\b\f()]*+[\n\t\r\b\f][^()]*\.py(?=\(\d+\): )")
_UNDO_ESCAPES = str.maketrans({"\n": r"\n", "\t": r"\t", "\r": r"\r", "\b": r"\b", "\f": r"\f"})
# Until 2022 the ranges that PyTorch itself records were filed as ops.
_BUILT_IN_RANGES = ("ProfilerStep#", "Optimizer.", "enumerate(DataLoader)#")


def tidy_names(host: HostSpans, gpu: GpuEvents, written: Sequence[object]) -> tuple[HostSpans, GpuEvents, list[str]]:
    """Gives a pool of only the names in use. Each distinct name is looked at once."""
    pool = Interner[str]()
    kind, name = host.kind.copy(), host.name.copy()
    for old_kind, tidy in (
        (HostKind.FRAME, _frame),
        (HostKind.OP, _op),
        (HostKind.ANNOTATION, None),
        (HostKind.API, None),
    ):
        rows = np.flatnonzero(host.kind == old_kind)
        old = host.name[rows]
        used = _used(old, len(written))
        new_name, new_kind = np.zeros(len(written), np.int32), np.full(len(written), old_kind, np.int8)
        texts = _texts(written, used)
        if tidy and texts:
            new_kind[used], texts = zip(*map(tidy, texts), strict=True)  # type: ignore[assignment]
        new_name[used] = list(map(pool.__getitem__, texts))
        kind[rows], name[rows] = new_kind[old], new_name[old]
    used = _used(gpu.name, len(written))
    new_name[used] = list(map(pool.__getitem__, _texts(written, used)))
    return host.replace(kind=kind, name=name), gpu.replace(name=new_name[gpu.name]), list(pool)


def tidy_blobs(host: HostSpans, gpu: GpuEvents, written: Sequence[bytes]) -> tuple[HostSpans, GpuEvents, list[bytes]]:
    """Gives a pool of only the blobs in use; an empty one is none."""
    used = _used(np.concatenate([host.args[host.args >= 0], gpu.args]), len(written))
    used = [index for index in used if written[index] != b"{}"]
    renumbered = np.full(len(written), NONE, np.int32)
    renumbered[used] = np.arange(len(used))
    blobs = [written[index].replace(b'{"Input dims":', b'{"Input Dims":') for index in used]
    return host.replace(args=lookup(renumbered, host.args)), gpu.replace(args=renumbered[gpu.args]), blobs


def _used(indices: Ints, count: int) -> list[int]:
    seen = np.zeros(count, np.bool_)
    seen[indices] = True
    return np.flatnonzero(seen).tolist()


def _texts(written: Sequence[object], used: list[int]) -> list[str]:
    return ["" if (name := written[index]) is None else str(name) for index in used]


def _frame(name: str) -> tuple[int, str]:
    if name.startswith(_MODULE):
        return HostKind.MODULE, name[len(_MODULE) :]
    if " at 0x" in name:
        name = _ADDRESS.sub("", name)
    if not name.isprintable() and (path := _WINDOWS_PATH.match(name)):
        # "pkg\net\train.py" is valid JSON, but its writer meant no newline and no tab.
        name = path[0].translate(_UNDO_ESCAPES) + name[path.end() :]
    return HostKind.FRAME, name


def _op(name: str) -> tuple[int, str]:
    return HostKind.ANNOTATION if name.startswith(_BUILT_IN_RANGES) else HostKind.OP, name
