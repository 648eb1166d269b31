"""The HLO instruction behind each GPU event."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.readers.assembly import Assembly
from tracelens_mcp.engine.readers.distinct import map_distinct
from tracelens_mcp.engine.readers.wire import TextPool, as_text
from tracelens_mcp.engine.readers.xplane.graphs import library_calls
from tracelens_mcp.engine.readers.xplane.hlo import Instruction, Program
from tracelens_mcp.engine.readers.xplane.hlo_facts import facts_of
from tracelens_mcp.engine.readers.xplane.schema import MESSAGES
from tracelens_mcp.engine.text import plural
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, Table, column
from tracelens_mcp.engine.trace.tables import GpuEvents, GpuKind

_NUMBERING = re.compile(r"([._]\d+)+$")
_GRAPH = "command_buffer"


@dataclass(frozen=True, eq=False)
class Tags(Table):
    """What the profiler says about each GPU event. All but the two ids index the pool of texts."""

    program: Ints = column(np.int64)
    scope_range: Ints = column(np.int64)  # differs between two executions of an instruction, where it is recorded
    module: Ints = column(np.int32)
    instruction: Ints = column(np.int32)
    scope: Ints = column(np.int32)
    details: Ints = column(np.int32)


@dataclass(frozen=True)
class Op:
    """`name`, `scope` and `source` index the names, and `args` the blobs."""

    name: int
    args: int
    scope: int
    source: int
    keywords: dict[str, Any]
    instruction: Instruction | None
    neighbourhood: object
    """Equal for ops that run in turn: their computation, or their program where its module is missing."""


class Ops:
    def __init__(self, assembly: Assembly, texts: TextPool) -> None:
        self.found: list[Op] = []
        self._assembly, self._texts = assembly, texts
        self._modules: dict[int, bytes] = {}
        self._program = cache(self._parse)
        self._indexes: dict[object, int] = {}
        self._launched_alone: set[Instruction] = set()
        self._tf32 = False

    def add_modules(self, modules: Iterable[tuple[int, bytes]]) -> None:
        """By program id: names repeat, as when one function is compiled for several shapes."""
        self._modules.update(modules)

    def assign(self, gpu: GpuEvents, tags: Tags, *, tf32: bool) -> Ints:
        """Each event's index into `found`, or NONE."""
        self._tf32 = tf32
        names = list(self._assembly.names)

        def find(program_id: int, module: int, tag: int, scope: int, kernel: int) -> int:
            if tag == NONE:
                return NONE
            program, name = self._program(program_id), self._texts[tag]
            if name.startswith(_GRAPH):
                instruction = program.by_kernel.get(names[kernel]) if program else None
            elif instruction := program.by_name.get(name) if program else None:
                self._launched_alone.add(instruction)
            return self._op(
                program_id, self._text(module), instruction.name if instruction else name, instruction, scope
            )

        ops = map_distinct(find, tags.program, tags.module, tags.instruction, tags.scope, gpu.name)
        in_graph = map_distinct(lambda tag: self._text(tag).startswith(_GRAPH), tags.instruction) == 1
        self._find_library_calls(gpu, tags, np.flatnonzero(in_graph), ops, names)
        self._warn_of_unknown(ops, gpu.kind == GpuKind.KERNEL, in_graph)
        return ops

    def _find_library_calls(self, gpu: GpuEvents, tags: Tags, rows: Ints, ops: Ints, names: list[str]) -> None:
        @cache
        def completed(program_id: int, module: int, kernels: tuple[int, ...], known: tuple[int, ...]) -> list[int]:
            fusions = [self.found[op].instruction for op in known]
            calls = library_calls([names[kernel] for kernel in kernels], fusions, self._launched_alone)
            return [
                self._op(program_id, self._text(module), calls[index].name, calls[index], by_order=True)
                if index in calls
                else op
                for index, op in enumerate(known)
            ]

        rows = rows[np.lexsort((gpu.start[rows], gpu.correlation[rows]))]
        bounds = np.flatnonzero(np.diff(gpu.correlation[rows], prepend=NONE - 1, append=NONE - 1)).tolist()
        for first, last in pairwise(bounds):
            launch, row = rows[first:last], rows[first]
            shape = (tuple(gpu.name[launch].tolist()), tuple(ops[launch].tolist()))
            ops[launch] = completed(int(tags.program[row]), int(tags.module[row]), *shape)

    def _op(
        self,
        program_id: int,
        module: str,
        name: str,
        instruction: Instruction | None,
        tagged_scope: int = NONE,
        *,
        by_order: bool = False,
    ) -> int:
        key = (program_id, module, name, by_order)
        if key not in self._indexes:
            self._indexes[key] = len(self.found)
            names = self._assembly.names
            scope = (as_text(instruction.proto.origin.scope) if instruction else "") or self._text(tagged_scope)
            source = instruction.program.source_of(instruction) if instruction else None
            facts = facts_of(instruction, tf32=self._tf32) if instruction else {}
            # A scope ends with the primitive's name; one without a slash names an argument.
            place = scope.rpartition("/")[0] or module
            op = Op(
                name=names[f"xla::{(instruction and instruction.target) or _NUMBERING.sub('', name)}"],
                args=self._assembly.blob(facts | {"Matched by order": by_order or None}),
                scope=names[place] if place else NONE,
                source=names[source] if source else NONE,
                keywords={"hlo_op": name, "hlo_module": module or None, "scope": scope or None},
                instruction=instruction,
                neighbourhood=instruction.computation if instruction else (program_id, module),
            )
            self.found.append(op)
        return self._indexes[key]

    def _text(self, index: int) -> str:
        return "" if index == NONE else self._texts[index]

    def _parse(self, program_id: int) -> Program | None:
        try:
            return Program(MESSAGES["Hlo"].FromString(self._modules[program_id]).module)
        except (KeyError, DecodeError):
            return None

    def _warn_of_unknown(self, ops: Ints, is_kernel: Mask, in_graph: Mask) -> None:
        unknown = is_kernel & (map_distinct(lambda op: op != NONE and not self.found[op].instruction, ops) == 1)
        if count := int((unknown & in_graph).sum()):
            message = (
                f"{plural(count, 'kernel')} in command buffers could not be tied to an HLO op, and so have no shapes. "
                "Record with XLA_FLAGS=--xla_gpu_enable_command_buffer= to name them all."
            )
            self._assembly.notices.append(Notice("hlo_unmatched", message))
        if count := int((unknown & ~in_graph).sum()):
            message = (
                f"The profile lacks the HLO of {plural(count, 'kernel')}, which therefore have no shapes. "
                "Record with ProfileOptions.enable_hlo_proto on, as it is by default."
            )
            self._assembly.notices.append(Notice("hlo_missing", message))
