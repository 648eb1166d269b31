"""`code.json`: the instructions of a thread trace or of decoded PC samples, with their totals."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from tracelens_mcp.engine.access import Access
from tracelens_mcp.engine.kernel.isa import amd_class
from tracelens_mcp.engine.kernel.readers.documents import Count, read_document
from tracelens_mcp.engine.kernel.records import Instruction
from tracelens_mcp.engine.readers.kernel_names import without_descriptor

LISTING_NAME = "code.json"
SAMPLE_REASONS = (
    "none", "no_instruction", "alu_dependency", "waitcnt", "internal", "barrier", "lost_arbitration", "pipe_stall",
    "other", "sleep",
)  # fmt: skip


class _Row(msgspec.Struct, array_like=True, gc=False):
    text: str
    unused: msgspec.Raw
    code_line: Count
    source: str | None
    code_object: msgspec.Raw
    address: Annotated[int, msgspec.Meta(ge=0)] | None
    hit: Count
    latency: Count
    stall: Count
    idle: Count = 0
    issued: Count = 0
    stalled: Count = 0
    reasons: list[Count] | None = None


class _Document(msgspec.Struct):
    code: list[_Row] | None


@dataclass
class Function:
    name: str
    instructions: list[Instruction] = field(default_factory=list)

    @property
    def latency(self) -> int:
        return sum(instruction.latency for instruction in self.instructions)


@dataclass(frozen=True)
class Listing:
    functions: list[Function]
    """Those that ran, busiest first; none in an empty shell."""
    sampled: bool = False
    """Whether the figures count PC samples."""


def read_listing(folder: Path, access: Access) -> Listing:
    if not os.path.lexists(folder / LISTING_NAME):
        return Listing([])
    rows = read_document(folder / LISTING_NAME, _Document, access).code or []
    sampled = not any(row.hit for row in rows) and any(row.issued or row.stalled for row in rows)
    functions = [Function("unnamed kernel")]
    for row in rows:
        if row.text.startswith(";"):
            name = row.source or row.text[1:]  # the source column demangles it
            functions.append(Function(without_descriptor(name.strip())))
        else:
            functions[-1].instructions.append(_sampled(row) if sampled else _traced(row))
    ran = [function for function in functions if function.latency]
    return Listing(sorted(ran, key=lambda function: -function.latency), sampled)


def _traced(row: _Row) -> Instruction:
    text = row.text.strip()
    latency = max(row.latency, row.stall)
    return Instruction(
        row.code_line, text, amd_class(text), row.source or "", row.address, row.hit, latency, row.stall, row.idle
    )


def _sampled(row: _Row) -> Instruction:
    text = row.text.strip()
    reasons = {reason: count for reason, count in zip(SAMPLE_REASONS, row.reasons or (), strict=False) if count}
    samples = row.issued + row.stalled
    return Instruction(
        row.code_line, text, amd_class(text), row.source or "", row.address, None, samples, row.stalled, None, reasons
    )
