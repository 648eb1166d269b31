"""The fields that are read from an event. Whatever is not named here is never decoded."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct, field

from tracelens_mcp.engine.readers.jsonstream.batch import list_decoder
from tracelens_mcp.engine.trace.columns import NONE, Ints

T = TypeVar("T")

Label = int | float | str | None
"""Process, thread and stream ids are labels: negative, 64 bits wide, or text."""

_NO_ARGS = Raw(b"{}")


class Event(Struct, gc=False):
    """Fields are in the order written, which the decoder tries first."""

    ph: str = ""
    cat: str | None = None
    name: str | int | None = None
    pid: Label = None
    tid: Label = None
    ts: float | None = None
    dur: float | None = None
    args: Raw = _NO_ARGS  # most events are Python frames, whose arguments are of no use
    id: Label = None


class HostIds(Struct, gc=False):
    external_id: Any = field(name="External id", default=NONE)
    old_external_id: Any = field(name="external id", default=NONE)
    correlation: Any = NONE
    sequence: Any = field(name="Sequence number", default=NONE)


class GpuIds(HostIds, gc=False):
    device: Label = None
    stream: Label = None
    bytes: Any = NONE


class SyncArgs(GpuIds, gc=False):
    cuda_sync_kind: str | None = None
    wait_on_stream: Label = None
    wait_on_cuda_event_record_corr_id: Any = NONE


class MemoryArgs(Struct, gc=False):
    device_type: Any = field(name="Device Type", default=0)
    device: Any = field(name="Device Id", default=NONE)
    address: Any = field(name="Addr", default=NONE)
    bytes: Any = field(name="Bytes", default=0)
    allocated: Any = field(name="Total Allocated", default=NONE)
    reserved: Any = field(name="Total Reserved", default=NONE)


class RankArgs(Struct, gc=False):
    rank: int | None = None


class NameArgs(Struct, gc=False):
    name: str | None = None


def _blob_type(name: str, keys: Iterable[str]) -> type[Struct]:
    """A struct that carries these keys from decoding to encoding without parsing their values."""
    names = {f"key{index}": key for index, key in enumerate(keys)}
    fields = [(attribute, Raw, Raw()) for attribute in names]
    return msgspec.defstruct(name, fields, rename=names, omit_defaults=True, gc=False)


_SHAPE_KEYS = ("Input Dims", "Input dims", "Input type", "Input Strides", "Concrete Inputs")
_TRITON_KEYS = (
    "kernel_backend", "kernel_name", "kernel_kwargs", "kernel_hash", "kernel_file", "num_warps", "num_stages",
)  # fmt: skip
_COLLECTIVE_KEYS = (
    "Collective name", "dtype", "In msg nelems", "Out msg nelems", "In split size", "Out split size", "Group size",
    "Process Group Name", "Process Group Description", "Process Group Ranks", "Global rank start",
    "Global rank stride", "Rank", "Src Rank", "Dst Rank", "Seq",
)  # fmt: skip
_LAUNCH_KEYS = ("grid", "block", "shared memory", "kind")
_OCCUPANCY_KEYS = ("registers per thread", "blocks per SM", "warps per SM", "est. achieved occupancy %")

OpBlob = _blob_type("OpBlob", (*_SHAPE_KEYS, *_TRITON_KEYS, *_COLLECTIVE_KEYS))
ApiBlob = _blob_type("ApiBlob", ("kernel", *_LAUNCH_KEYS, "size", "bytes"))
GpuBlob = _blob_type("GpuBlob", (*_LAUNCH_KEYS, *_OCCUPANCY_KEYS, *_COLLECTIVE_KEYS))


class Arguments:
    """The `args` of some events, decoded together."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._each = list(map(attrgetter("args"), events))
        self._text = b"[%b]" % b",".join(self._each)

    def decoded(self, kind: type[T]) -> list[T]:
        """Arguments of another shape than `kind` count as absent."""
        try:
            return list_decoder(kind).decode(self._text)
        except msgspec.DecodeError:
            return [_decode_one(args, kind) for args in self._each]


def _decode_one(args: Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(args, type=kind, strict=False)
    except msgspec.DecodeError:
        return kind()


def whole(value: object, absent: int = NONE) -> int:
    """A 64-bit integer from a number or its text. An unsigned one keeps its bits."""
    try:
        number = int(value, 16) if isinstance(value, str) and value.startswith("0x") else int(value)  # type: ignore[call-overload]
    except (TypeError, ValueError, OverflowError):
        return absent
    if not -(2**63) <= number < 2**64:
        return absent
    return int(number if number < 2**63 else number - 2**64)


def whole_column(items: Sequence[object], attribute: str, absent: int = NONE) -> Ints:
    get = attrgetter(attribute)
    try:
        return np.fromiter(map(get, items), np.int64, len(items))
    except (TypeError, ValueError, OverflowError):
        return np.array([whole(get(item), absent) for item in items], np.int64)
