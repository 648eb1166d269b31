"""Names as written, to the names and kinds of the tables."""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tracelens_mcp.engine.readers.kernel_names import kernel_name
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.tables import GpuEvents, HostKind, HostSpans, Interner

_MODULE = "nn.Module: "
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_WINDOWS_PATH = re.compile(r"[^\n\t\r\b\f()]*+[\n\t\r\b\f][^()]*\.py(?=\(\d+\): )")
_UNDO_ESCAPES = str.maketrans({"\n": r"\n", "\t": r"\t", "\r": r"\r", "\b": r"\b", "\f": r"\f"})
# Until 2022 the ranges that PyTorch itself records were filed as ops.
_BUILT_IN_RANGES = ("ProfilerStep#", "Optimizer.", "enumerate(DataLoader)#")


def tidy_names(host: HostSpans, gpu: GpuEvents, pool: Iterable[object]) -> tuple[HostSpans, GpuEvents, list[str]]:
    """Gives a pool of only the names in use. Each distinct name is looked at once."""
    written = ["" if name is None else str(name) for name in pool]
    is_frame, is_op = host.kind == HostKind.FRAME, host.kind == HostKind.OP
    kind = host.kind.copy()
    kind[is_frame & _starts_with(written, host.name[is_frame], _MODULE)[host.name]] = HostKind.MODULE
    kind[is_op & _starts_with(written, host.name[is_op], _BUILT_IN_RANGES)[host.name]] = HostKind.ANNOTATION

    names = Interner[str]()

    def renumbered(old: Ints, tidy: Callable[[str], str]) -> Ints:
        used = _used(old, len(written))
        new = np.zeros(len(written), np.int32)
        new[used] = list(map(names.__getitem__, map(tidy, map(written.__getitem__, used))))
        return new[old]

    name = np.empty_like(host.name)
    name[is_frame] = renumbered(host.name[is_frame], _frame_name)
    name[~is_frame] = renumbered(host.name[~is_frame], _span_name)
    return host.replace(kind=kind, name=name), gpu.replace(name=renumbered(gpu.name, kernel_name)), list(names)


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


def _starts_with(written: list[str], among: Ints, prefix: str | tuple[str, ...]) -> Mask:
    found = np.zeros(len(written), np.bool_)
    found[[index for index in _used(among, len(written)) if written[index].startswith(prefix)]] = True
    return found


def _span_name(name: str) -> str:
    """SGLang's shape discovery numbers the functions that it wraps, differently in each run."""
    return re.sub(r"_\d+$", "", name) if name.startswith("sglang_profiler::") else name


def _frame_name(name: str) -> str:
    if " at 0x" in name:
        name = _ADDRESS.sub("", name)
    if not name.isprintable() and (path := _WINDOWS_PATH.match(name)):
        # "pkg\net\train.py" is valid JSON, but its writer meant no newline and no tab.
        name = path[0].translate(_UNDO_ESCAPES) + name[path.end() :]
    return name.removeprefix(_MODULE)
