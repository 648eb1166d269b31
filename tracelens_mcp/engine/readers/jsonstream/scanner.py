"""The compiled scanner, which spares the decoder the events that differ from an earlier one only in their numbers.

`scanner.c` splits a chunk of Chrome trace events into templates and numbers. A reader decodes the templates as it does
any events, and copies each resulting row as often as its template occurred. The scanner is built at installation where
there is a C compiler. Without it, or where it declines a chunk, the same tables come from decoding every event.
"""

import ctypes
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import numpy as np

from tracelens_mcp.engine.readers.jsonstream.runs import Batch, decode_list
from tracelens_mcp.engine.runtime.limits import JSON_DEPTH
from tracelens_mcp.engine.trace.columns import NONE, Ints

T = TypeVar("T")

SOURCE = Path(__file__).with_name("scanner.c")
# The build hook names the library after its source, so that an editable install never loads an outdated one.
LIBRARY = SOURCE.with_name(f"_scanner_{zlib.crc32(SOURCE.read_bytes()):08x}.so")

CHUNK_BYTES = 2**22  # a chunk twice as long has hardly more templates to decode; beyond this, only memory grows
MAX_THREADS = 8  # more would wait for the thread that decodes the templates, and each holds chunks in memory

_KEEP, _TAKE_NUMBER, _ENTER_ARGS = range(3)  # scanner.c's Action
_DEEPEST = 16 + 4  # scanner.c's MAX_DEPTH, inside the document, its event list, an event and its `args`
_BYTES_PER_EVENT = 32  # a chunk of events shorter than this is declined; torch.profiler's shortest take about 80


@dataclass(frozen=True)
class Number:
    """Says that a key's value is taken out of the templates, and into which column.

    A number that has a sign, an exponent or more decimals, or that reaches the limit, stays in its template.
    """

    column: str
    decimals: int = 0
    """The column holds the number times 10 to this power."""
    limit: int = (2**63 - 1) // 10


@dataclass(frozen=True)
class Repeats:
    """A chunk's events as copies of its templates."""

    template: Ints
    """Each event's template. Templates are in the order in which they first occur."""
    numbers: dict[str, Ints]
    """By column. A number that was taken out left 0 in the template, and one that was not is 0 here."""

    def events_of(self, templates: Ints) -> tuple[Ints, Ints]:
        """Find the events that have one of these templates, and give each one's position in `templates` too."""
        position_of_template = np.full(len(self.template), NONE)
        position_of_template[templates] = np.arange(len(templates))
        positions = position_of_template[self.template]
        events = np.flatnonzero(positions != NONE)
        return events, positions[events]


def keys_of(*kinds: type) -> dict[str, Number | None]:
    """List the keys that these structs decode, as keys whose values stay in the templates."""
    return {field.encode_name: None for kind in kinds for field in msgspec.structs.fields(kind)}


def is_available() -> bool:
    """Tell whether the scanner was built, and whatever it accepts is within the user's limit on nesting."""
    return _scan_events() is not None and JSON_DEPTH.value >= _DEEPEST


class Scanner:
    """Splits chunks of one format's events. Several threads may use it at once."""

    def __init__(self, event_keys: Mapping[str, Number | None], argument_keys: Mapping[str, Number | None]) -> None:
        """Take every key that the format's reader decodes, of an event and of its `args`. Others are dropped."""
        numbers = filter(None, (*event_keys.values(), *argument_keys.values()))
        self._columns = list(dict.fromkeys(number.column for number in numbers))
        keys = [self._key(name, number, in_args=False) for name, number in event_keys.items()]
        keys += [self._key(name, number, in_args=True) for name, number in argument_keys.items()]
        self._keys = (_Key * len(keys))(*keys)

    def scan(self, text: bytes) -> tuple[bytes, Repeats] | None:
        """Split a JSON array of events into an array of templates and their repeats. None if it is declined."""
        scan_events = _scan_events()
        if scan_events is None:
            return None
        max_rows, columns = len(text) // _BYTES_PER_EVENT, 1 + len(self._columns)
        rows = np.empty((max_rows, columns), np.int64)
        templates = np.empty(len(text) + 1, np.uint8)
        starts = np.empty(max_rows + 1, np.int32)
        slots = np.zeros(2 ** max_rows.bit_length(), np.int32)
        call = _Scan(
            text=text,
            length=len(text),
            keys=self._keys,
            key_count=len(self._keys),
            rows=rows.ctypes.data,
            max_rows=max_rows,
            columns=columns,
            templates=templates.ctypes.data,
            starts=starts.ctypes.data,
            slots=slots.ctypes.data,
            slot_count=len(slots),
        )
        if not (count := scan_events(call)):  # ctypes lets other threads run meanwhile
            return None
        template, *numbers = rows[:count].T.copy()
        repeats = Repeats(template, dict(zip(self._columns, numbers, strict=True)))
        return templates[: call.templates_length].tobytes(), repeats

    def _key(self, name: str, number: Number | None, in_args: bool) -> "_Key":
        key = (name.encode(), len(name.encode()), in_args)
        if number:
            return _Key(*key, _TAKE_NUMBER, 1 + self._columns.index(number.column), number.decimals, number.limit)
        return _Key(*key, _ENTER_ARGS if name == "args" and not in_args else _KEEP)


class ScanningDecoder(Generic[T]):
    """The `ChunkDecoder` that scans every chunk in a thread, and hands over its templates in the file's order."""

    def __init__(
        self, scanner: Scanner, element: type[T], collect: Callable[[Batch[T], Repeats], bool], cores: int
    ) -> None:
        """`collect` is given a chunk's templates, decoded as `element`, and says whether it took them."""
        threads = min(max(cores - 1, 1), MAX_THREADS)  # one core is for the thread that collects
        self.reach = range(threads + 2)  # one for each thread, one at hand, and the one that is being collected
        self._scanner = scanner
        self._element = element
        self._collect = collect
        self._threads = ThreadPoolExecutor(threads, "scan")

    def has_room(self, bytes_read: int, share_read: float) -> bool:
        """Say that it has, since `reach` alone bounds the chunks under way."""
        return True

    def submit(self, text: bytes) -> Callable[[], bool]:
        """Start scanning a chunk, and give the function that waits for it and collects its events."""
        scanning = self._threads.submit(self._scanner.scan, text)

        def merge() -> bool:
            if not (scanned := scanning.result()):
                return False
            text, repeats = scanned
            try:
                templates = decode_list(text, self._element)
            except msgspec.DecodeError:
                return False
            return self._collect(Batch(templates, text), repeats)

        return merge

    def close(self) -> None:
        """Stop the threads."""
        self._threads.shutdown(cancel_futures=True)


@contextmanager
def scanning(
    scanner: Scanner, element: type[T], collect: Callable[[Batch[T], Repeats], bool], cores: int
) -> Iterator[ScanningDecoder[T] | None]:
    """Run a `ScanningDecoder`, or give None if the scanner is not available."""
    if is_available():
        with closing(ScanningDecoder(scanner, element, collect, cores)) as decoder:
            yield decoder
    else:
        yield None


class _Key(ctypes.Structure):
    """scanner.c's Key."""

    _fields_ = (
        ("text", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("length", "in_args", "action", "column", "decimals", "limit")),
    )


class _Scan(ctypes.Structure):
    """scanner.c's Scan."""

    _fields_ = (
        ("text", ctypes.c_char_p),
        ("length", ctypes.c_int64),
        ("keys", ctypes.POINTER(_Key)),
        ("key_count", ctypes.c_int64),
        ("rows", ctypes.c_void_p),
        ("max_rows", ctypes.c_int64),
        ("columns", ctypes.c_int64),
        ("templates", ctypes.c_void_p),
        ("starts", ctypes.c_void_p),
        ("slots", ctypes.c_void_p),
        ("slot_count", ctypes.c_int64),
        ("templates_length", ctypes.c_int64),
    )


@cache
def _scan_events() -> Callable[[_Scan], int] | None:
    try:
        function = ctypes.CDLL(str(LIBRARY)).scan_events
    except OSError:
        return None
    function.argtypes, function.restype = [ctypes.POINTER(_Scan)], ctypes.c_int64
    return function
