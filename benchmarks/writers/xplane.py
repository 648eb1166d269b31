"""JAX's XSpace file, with HLO modules."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.writers.run import SECRET, Run
from tracelens_mcp.engine.readers.xplane.schema import SCHEMA, message_classes
from tracelens_mcp.engine.trace.tables import Interner

Event = tuple[str, int, int, Mapping[str, int | str]]
"""A name, a start and an end in nanoseconds, and stats."""

_MESSAGES = message_classes(
    SCHEMA
    | {
        "Space": "Plane[] planes=1, string[] hostnames=4",
        "Line": SCHEMA["Line"] + ", Event[] events=4",
        "Event": "int64 metadata_id=1, int64 offset_ps=2, int64 duration_ps=3, Stat[] stats=4",
    }
)
_ELEMENT_TYPES = {"s8": 2, "s32": 4, "f32": 11, "bf16": 16}
_LINE_START_NS = 1000
H100 = {
    "device_vendor": "Nvidia",
    "gpu_device_name": "NVIDIA H100 80GB HBM3",
    "core_count": 132,
    "compute_cap_major": 9,
}


class Computation:
    """Instructions are scheduled in the order added, and the last is the root."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.proto = module.computations.add(id=len(module.computations) + 1)
        self._schedule = module.schedule.sequences.add(key=self.proto.id).value.ids

    def add(self, name: str, opcode: str, shape: str, *operands: int, **fields: Any) -> int:
        """`shape` is like "bf16[8,4]", or several of those joined by spaces for a tuple. Returns the id."""
        local_id = len(self.proto.instructions) + 1
        instruction = self.proto.instructions.add(
            name=name.encode(),
            opcode=opcode.encode(),
            id=self.proto.id << 32 | local_id,
            operand_ids=operands,
            **fields,
        )
        arrays = shape.split()
        for text in arrays:
            array = instruction.shape.members.add() if arrays[1:] else instruction.shape
            dtype, _, dims = text.rstrip("]").partition("[")
            array.element_type = _ELEMENT_TYPES[dtype]
            array.dims.extend(int(size) for size in dims.split(",") if size)
        if arrays[1:]:
            instruction.shape.element_type = 13
        self.proto.root_id = instruction.id
        self._schedule.append(instruction.id)
        return local_id

    def parameters(self, *shapes: str) -> list[int]:
        return [
            self.add(f"p{self.proto.id}.{i}", "parameter", shape, parameter_number=i) for i, shape in enumerate(shapes)
        ]

    def body(self) -> "Computation":
        """For a fusion, which names it in `called_ids`."""
        return Computation(self.module)


class Space:
    def __init__(self) -> None:
        self.proto = _MESSAGES["Space"](hostnames=[SECRET])
        self._modules: dict[int, Any] = {}

    def module(self, program_id: int) -> Computation:
        """The entry computation of a new module."""
        hlo = self._modules[program_id] = _MESSAGES["Hlo"]()
        hlo.module.name, hlo.module.id = b"jit_step", program_id
        return Computation(hlo.module)

    def plane(
        self, name: str, lines: Mapping[str, Iterable[Event]], stats: Mapping[str, int | str] | None = None
    ) -> None:
        plane = self.proto.planes.add(name=name.encode())
        event_ids, stat_ids = Interner(), Interner()

        def add_stats(target: Any, values: Mapping[str, int | str]) -> None:
            for key, value in values.items():
                if isinstance(value, str):
                    target.add(metadata_id=stat_ids[key] + 1, reference=stat_ids[value] + 1)
                else:
                    target.add(metadata_id=stat_ids[key] + 1, unsigned=value)

        add_stats(plane.stats, stats or {})
        for number, (line_name, events) in enumerate(lines.items(), 1):
            line = plane.lines.add(id=number, name=line_name.encode(), timestamp_ns=_LINE_START_NS * number)
            for event_name, start, end, values in events:
                times = {"offset_ps": (start - line.timestamp_ns) * 1000, "duration_ps": (end - start) * 1000}
                add_stats(line.events.add(metadata_id=event_ids[event_name] + 1, **times).stats, values)
        for entries, ids in ((plane.event_metadata, event_ids), (plane.stat_metadata, stat_ids)):
            for text, index in ids.items():
                entries.add(key=index + 1).value.name = text.encode()

    def write(self, folder: Path) -> Path:
        plane = self.proto.planes.add(name=b"/host:metadata")
        plane.stat_metadata.add(key=1).value.name = b"Hlo Proto"
        for key, (program_id, hlo) in enumerate(self._modules.items(), 1):
            metadata = plane.event_metadata.add(key=key).value
            metadata.name = b"jit_step(%d)" % program_id
            metadata.stats.add(metadata_id=1, data=hlo.SerializeToString())
        path = folder / "host.xplane.pb"
        path.write_bytes(self.proto.SerializeToString())
        return path


def kernel_stats(
    correlation: int,
    hlo_op: str,
    program_id: int = 1,
    grid: Sequence[int] = (1, 1, 1),
    block: Sequence[int] = (1, 1, 1),
) -> dict[str, int | str]:
    sizes = f"grid:{','.join(map(str, grid))} block:{','.join(map(str, block))}"
    return {
        **{"correlation_id": correlation, "kernel_details": f"regs:32 static_shared:0 dynamic_shared:0 {sizes}"},
        **{"tf_op": "XlaModule:", "hlo_op": hlo_op, "hlo_module": "jit_step", "program_id": program_id},
    }


def write_run(folder: Path, run: Run) -> Path:
    """Each kernel name is one fusion of one module."""
    space = Space()
    entry = space.module(1)
    body = entry.body()
    body.add("negate", "negate", "f32[64]", *body.parameters("f32[64]"))
    (x,) = entry.parameters("f32[64]")
    ops = {name: f"fusion.{index}" for index, name in enumerate(dict.fromkeys(k.name for k in run.kernels))}
    for op in ops.values():
        entry.add(op, "fusion", "f32[64]", x, called_ids=[body.proto.id], origin={"scope": b"jit(step)/layer/neg"})
    kernels = (
        (k.name, k.start, k.end, kernel_stats(k.correlation, ops[k.name], 1, k.grid, k.block)) for k in run.kernels
    )
    copies = [
        (
            "MemcpyH2D" if c.to_device else "MemcpyD2H",
            c.start,
            c.end,
            {"correlation_id": c.correlation, "memcpy_details": f"size:{c.bytes}"},
        )
        for c in run.copies
    ]
    space.plane("/device:GPU:0", {"Stream #3(Compute)": kernels, "Stream #4(MemcpyH2D)": copies}, H100)
    calls = [(c.name, c.start, c.end, {"correlation_id": c.correlation, "device_id": 0}) for c in run.calls]
    space.plane("/host:CPU", {"python": calls + [(m.name, m.start, m.end, {}) for m in run.markers]})
    return space.write(folder)
