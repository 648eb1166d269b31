"""CUDA calls and NVTX ranges."""

import re
from functools import cache
from itertools import islice

import numpy as np
import orjson

from tracelens_mcp.engine.readers.assembly import NO_TIME, Assembly
from tracelens_mcp.engine.readers.database import Database
from tracelens_mcp.engine.readers.distinct import map_distinct
from tracelens_mcp.engine.trace.columns import NONE, Ints
from tracelens_mcp.engine.trace.tables import HostKind, HostSpans, Thread

ID_BITS = 24
"""A global id is machine, pid and tid, from the high bits down; shifting by this leaves the process."""
ID_MASK = (1 << ID_BITS) - 1

_BACKTRACE_DUPLICATE = 67
_RANGE_TYPES = (59, 60, 70, 71)  # push/pop and start/end, from NVTX and from NVTXT files
_THREAD_NAME_TYPE = 39
_BATCH_ROWS = 100_000
_VERSION_SUFFIX = re.compile(r"(_v\d+|_ptsz|_ptds)+$")
_MPI_RANK = re.compile(r"MPI Rank (\d{1,9})")
# What torch.autograd.profiler.emit_nvtx appends to the name of a range.
_TORCH_DETAILS = re.compile(r", (?=(?:seq|op_id|sizes) = )")
_TORCH_SEQUENCE = re.compile(r"\bseq = (\d{1,18})")
_TORCH_SIZES = re.compile(r"\bsizes = (\[[\d\[\], ]*\])")
_TORCH_OP = re.compile(r"[a-z_][a-z0-9_]*::|record_param_comms$")


class HostReader:
    def __init__(self, database: Database, assembly: Assembly) -> None:
        self._database, self._assembly = database, assembly
        self._string = cache(lambda string_id: database.text("StringIds", "value", string_id))
        self._thread_names = dict(database.rows("ThreadNames", "globalTid nameId"))

    def read(self) -> None:
        self._read_calls()
        self._read_ranges()
        for global_tid, rank in self._database.rows("MPI_RANKS", "globalTid rank"):
            if global_tid is not None and rank is not None and rank >= 0:
                self._assembly.processes[global_tid >> ID_BITS].rank = rank

    def _read_calls(self) -> None:
        columns = "start end globalTid correlationId nameId eventClass"
        for batch in self._database.batches("CUPTI_ACTIVITY_KIND_RUNTIME", columns):
            real = batch["eventClass"] != _BACKTRACE_DUPLICATE
            calls = {name: values[real] for name, values in batch.items()}
            spans = HostSpans.of(
                start=calls["start"],
                end=calls["end"],
                kind=HostKind.API,
                name=map_distinct(self._call_name, calls["nameId"]),
                correlation=calls["correlationId"],
            )
            self._add(calls["globalTid"], spans)

    def _read_ranges(self) -> None:
        rows = self._database.rows("NVTX_EVENTS", "start end globalTid eventType text:text textId")
        while batch := list(islice(rows, _BATCH_ROWS)):
            ranges = []
            for start, end, global_tid, event_type, inline, text_id in batch:
                if global_tid is None:
                    continue
                if event_type in _RANGE_TYPES and start is not None:
                    text = inline or self._string(text_id) or "(unnamed range)"
                    ranges.append((global_tid, start, NO_TIME if end is None else end, *self._describe(text)))
                elif event_type == _THREAD_NAME_TYPE and (rank := _MPI_RANK.fullmatch(inline or "")):
                    self._assembly.processes[global_tid >> ID_BITS].rank = int(rank[1])
            tids, start, end, kind, name, args, sequence = np.array(ranges, np.int64).reshape(-1, 7).T
            self._add(tids, HostSpans.of(start=start, end=end, kind=kind, name=name, args=args, sequence=sequence))

    def _describe(self, text: str) -> tuple[int, int, int, int]:
        """The kind, name, arguments and sequence number of a range. PyTorch's operators become ops."""
        name, *details = _TORCH_DETAILS.split(text, maxsplit=1)
        name_id = self._assembly.names[name]
        sequence = _TORCH_SEQUENCE.search(details[0]) if details else None
        if not (sequence or (details and _TORCH_OP.match(name))):
            return HostKind.ANNOTATION, name_id, NONE, NONE
        args = self._assembly.blob({"Input Dims": _sizes(details[0])}) if "sizes" in details[0] else NONE
        return HostKind.OP, name_id, args, int(sequence[1]) if sequence else NONE

    def _call_name(self, string_id: int) -> int:
        return self._assembly.names[_VERSION_SUFFIX.sub("", self._string(string_id) or "(unnamed call)")]

    def _thread(self, global_tid: int) -> int:
        pid, tid = (global_tid >> ID_BITS) & ID_MASK, global_tid & ID_MASK
        return self._assembly.threads[Thread(str(pid), str(tid), self._string(self._thread_names.get(global_tid)))]

    def _add(self, global_tids: Ints, spans: HostSpans) -> None:
        self._assembly.add(global_tids >> ID_BITS, spans.replace(thread=map_distinct(self._thread, global_tids)))


def _sizes(details: str) -> object:
    found = _TORCH_SIZES.search(details)
    try:
        # Writing it back refuses nesting that the blob could not hold.
        return orjson.Fragment(orjson.dumps(orjson.loads(found[1]))) if found else None
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return None
