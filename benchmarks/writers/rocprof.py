"""rocprofv3's five outputs. The machine has two CPU agents and two GPUs; the run uses agent 3, which is GPU 1."""

import csv
from collections.abc import Iterable, Iterator
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import orjson
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as perfetto

from benchmarks.writers.nsight import insert
from benchmarks.writers.run import SECRET, Call, Copy, Kernel, Run
from tracelens_mcp.engine.trace.tables import Interner

PRODUCT = "AMD Instinct MI300X"
CPU, GPU = 0, 3
_AGENTS = ((0, "CPU", 0), (1, "CPU", 1), (2, "GPU", 0), (3, "GPU", 1))
_MARKERS = "MARKER_CORE_RANGE_API"


def _domain(call: Call) -> str:
    return "HSA_CORE_API" if call.name.startswith("hsa_") else "HIP_RUNTIME_API_EXT"


def _work_items(kernel: Kernel) -> list[int]:
    return [blocks * size for blocks, size in zip(kernel.grid, kernel.block, strict=True)]


def _route(copy: Copy) -> tuple[str, int, int]:
    return ("MEMORY_COPY_HOST_TO_DEVICE", CPU, GPU) if copy.to_device else ("MEMORY_COPY_DEVICE_TO_HOST", GPU, CPU)


def write_csv(folder: Path, run: Run) -> Path:
    def table(name: str, header: str, rows: Iterable[tuple[Any, ...]]) -> Path:
        path = folder / f"{run.pid}_{name}.csv"
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
            writer.writerow(header.split())
            writer.writerows(rows)
        return path

    timed = "Correlation_Id Start_Timestamp End_Timestamp"
    agents = [(node, kind, 304, "gfx942", PRODUCT) for node, kind, _ in _AGENTS]
    table("agent_info", "Logical_Node_Id Agent_Type Cu_Count Name Product_Name", agents)
    for name, calls in (("hip", run.calls), ("marker", run.markers)):
        rows = (
            (_MARKERS if name == "marker" else _domain(c), c.name, run.pid, c.tid, c.correlation, c.start, c.end)
            for c in calls
        )
        table(f"{name}_api_trace", f"Domain Function Process_Id Thread_Id {timed}", rows)
    copies = [(*_route(c), c.correlation, c.start, c.end) for c in run.copies]
    table("memory_copy_trace", f"Direction Source_Agent_Id Destination_Agent_Id {timed}", copies)
    sizes = " ".join(f"{size}_Size_{axis}" for size in ("Workgroup", "Grid") for axis in "XYZ")
    kernels = (
        (
            "KERNEL_DISPATCH",
            f"Agent {GPU}",
            1,
            k.stream,
            k.name,
            k.correlation,
            k.start,
            k.end,
            0,
            0,
            32,
            0,
            16,
            *k.block,
            *_work_items(k),
        )
        for k in run.kernels
    )
    resources = "LDS_Block_Size Scratch_Size VGPR_Count Accum_VGPR_Count SGPR_Count"
    return table("kernel_trace", f"Kind Agent_Id Queue_Id Stream_Id Kernel_Name {timed} {resources} {sizes}", kernels)


def write_rocpd(folder: Path, *runs: Run) -> Path:
    path = folder / f"{runs[0].pid}_results.db"
    for run in runs:
        _write_rocpd_tables(path, run)
    return path


def _write_rocpd_tables(path: Path, run: Run) -> None:
    def table(name: str, columns: str, rows: Iterable[tuple[Any, ...]]) -> None:
        insert(path, f"rocpd_{name}_0000_{run.pid}", columns, rows)

    def event(correlation: int, category: str, extdata: str = "{}") -> int:
        events.append((len(events), strings[category], correlation, 0, extdata))
        return len(events) - 1

    strings, symbols, events = Interner(), Interner(), []
    table("info_process", "id environment command", [(run.pid, f'{{"TOKEN": "{SECRET}"}}', SECRET)])
    agents = [(*agent, PRODUCT, "gfx942", '{"cu_count": 304}') for agent in _AGENTS]
    table("info_agent", "id type type_index product_name name extdata", agents)
    sizes = " ".join(f"{size}_size_{axis}" for size in ("workgroup", "grid") for axis in "xyz")
    kernels = (
        (
            k.start,
            k.end,
            run.pid,
            event(k.correlation, "KERNEL_DISPATCH"),
            GPU,
            symbols[k.name],
            k.stream,
            1,
            0,
            0,
            *k.block,
            *_work_items(k),
        )
        for k in run.kernels
    )
    common, segments = "start end pid event_id", "group_segment_size private_segment_size"
    table("kernel_dispatch", f"{common} agent_id kernel_id stream_id queue_id {segments} {sizes}", kernels)
    copies = [
        (c.start, c.end, run.pid, event(c.correlation, "MEMORY_COPY"), strings[_route(c)[0]], *_route(c)[1:], c.bytes)
        for c in run.copies
    ]
    table("memory_copy", f"{common} name_id src_agent_id dst_agent_id size", copies)
    regions = [(c.start, c.end, run.pid, event(c.correlation, _domain(c)), c.tid, strings[c.name]) for c in run.calls]
    for m in run.markers:
        text = orjson.dumps({"message": m.name}).decode()
        regions.append(
            (m.start, m.end, run.pid, event(m.correlation, _MARKERS, text), m.tid, strings["roctxThreadRangeA"])
        )
    table("region", f"{common} tid name_id", regions)
    table("event", "id category_id stack_id correlation_id extdata", events)
    table("info_kernel_symbol", "id display_name kernel_name", [(i, name, name) for i, name in enumerate(symbols)])
    table("string", "id string", enumerate(strings))


def write_json(folder: Path, *runs: Run) -> Path:
    path = folder / f"{runs[0].pid}_results.json"
    with path.open("wb") as file:
        file.write(b'{"rocprofiler-sdk-tool":[')
        for index, run in enumerate(runs):
            file.write(b"," * bool(index))
            _write_json_process(file, run)
        file.write(b"]}")
    return path


def _write_array(file: BinaryIO, items: Iterable[object]) -> None:
    file.write(b"[")
    file.writelines(b",\n" * bool(index) + orjson.dumps(item) for index, item in enumerate(items))
    file.write(b"]")


def _write_json_process(file: BinaryIO, run: Run) -> None:
    def record(one: Kernel | Copy | Call, domain: str, operation: str, **more: object) -> dict[str, object]:
        return {
            **{"size": 184, "kind": list(domains).index(domain), "operation": domains[domain][operation]},
            **{"thread_id": getattr(one, "tid", 7), "correlation_id": {"internal": one.correlation, "external": 0}},
            **{"start_timestamp": one.start, "end_timestamp": one.end, **more},
        }

    def dispatch(k: Kernel) -> dict[str, object]:
        info = {
            **{"size": 72, "agent_id": {"handle": 900 + GPU}, "queue_id": {"handle": 1}, "kernel_id": symbols[k.name]},
            **{"dispatch_id": k.correlation, "private_segment_size": 0, "group_segment_size": 0},
            "workgroup_size": dict(zip("xyz", k.block, strict=True)),
            "grid_size": dict(zip("xyz", _work_items(k), strict=True)),
        }
        return record(k, "KERNEL_DISPATCH", "COMPLETE", dispatch_info=info, stream_id={"handle": k.stream})

    def copy(c: Copy) -> dict[str, object]:
        name, source, destination = _route(c)
        ends = {"src_agent_id": {"handle": 900 + source}, "dst_agent_id": {"handle": 900 + destination}}
        return record(c, "MEMORY_COPY", name, bytes=c.bytes, **ends)

    symbols = Interner()
    domains = {
        name: Interner() for name in ("HSA_CORE_API", "HIP_RUNTIME_API_EXT", _MARKERS, "MEMORY_COPY", "KERNEL_DISPATCH")
    }
    records = {
        "kernel_dispatch": map(dispatch, run.kernels),
        "hip_api": (record(c, _domain(c), c.name) for c in run.calls),
        "marker_api": (record(m, _MARKERS, "roctxThreadRangeA") for m in run.markers),
        "memory_copy": map(copy, run.copies),
    }
    file.write(b'{"metadata":%b,"buffer_records":{' % orjson.dumps({"pid": run.pid, "command": [SECRET]}))
    for index, (key, items) in enumerate(records.items()):
        file.write(b"," * bool(index) + orjson.dumps(key) + b":")
        _write_array(file, items)
    described = {"name": "gfx942", "product_name": PRODUCT, "cu_count": 304}
    tables = {
        "agents": [
            {"id": {"handle": 900 + node}, "type": 1 + (kind == "GPU"), "gpu_index": ordinal, **described}
            for node, kind, ordinal in _AGENTS
        ],
        "kernel_symbols": [{"kernel_id": index, "formatted_kernel_name": name} for index, name in enumerate(symbols)],
        "strings": {
            "buffer_records": [{"kind": name, "operations": list(names)} for name, names in domains.items()],
            "marker_api": [{"key": m.correlation, "value": m.name} for m in run.markers],
        },
    }
    file.write(b"}," + orjson.dumps(tables)[1:])


def _slices(run: Run) -> Iterator[tuple[str, str, dict[str, int | str]]]:
    def timed(one: Kernel | Copy | Call) -> dict[str, int | str]:
        times = {"begin_ns": one.start, "end_ns": one.end, "delta_ns": abs(one.end - one.start)}
        return {**times, "kind": 11, "corr_id": one.correlation, "tid": getattr(one, "tid", 7)}

    for call in run.calls:
        yield f"{_domain(call)[:3].lower()}_api", call.name, timed(call)
    for marker in run.markers:
        yield "marker_api", marker.name, timed(marker)
    for copy in run.copies:
        name, source, destination = _route(copy)
        yield (
            "memory_copy",
            name,
            timed(copy) | {"src_agent": source, "dst_agent": destination, "copy_bytes": copy.bytes},
        )
    for k in run.kernels:
        place = {"agent": f"Agent-{GPU}", "queue": 1, "stream_ID": k.stream, "kernel_id": 1}
        sizes = {"workgroup_size": prod(k.block), "grid_size": prod(_work_items(k)), "group_segment_size": 0}
        yield "kernel_dispatch", k.name, timed(k) | place | sizes


def write_traceconv(folder: Path, run: Run) -> Path:
    def events() -> Iterator[dict[str, object]]:
        yield {"args": {"name": SECRET}, "cat": "__metadata", "name": "process_name", "ph": "M", "pid": run.pid}
        for category, name, args in _slices(run):
            event = {"args": args, "cat": category, "name": name, "pid": run.pid, "ts": int(args["begin_ns"]) // 1000}
            if category.endswith("_api"):
                yield event | {"ph": "X"}
            else:
                yield from (event | {"ph": "b"}, event | {"ph": "e", "args": {}})

    path = folder / f"{run.pid}_results.traceconv.json"
    with path.open("wb") as file:
        file.write(b'{"traceEvents":')
        _write_array(file, events())
        file.write(b"}")
    return path


def write_pftrace(folder: Path, run: Run) -> Path:
    path = folder / f"{run.pid}_results.pftrace"
    pools = {name: Interner() for name in ("event_categories", "event_names", "debug_annotation_names")}

    def interned(packet: Any, pool: str, text: str) -> int:
        if text not in pools[pool]:
            getattr(packet.interned_data, pool).add(iid=pools[pool][text] + 1, name=text)
        return pools[pool][text] + 1

    trace = perfetto.Trace()
    trace.packet.add().clock_snapshot.clocks.add(clock_id=6, timestamp=1)
    first = trace.packet.add(trusted_packet_sequence_id=2, sequence_flags=1)
    first.track_descriptor.process.MergeFrom(perfetto.ProcessDescriptor(pid=run.pid, cmdline=[SECRET]))
    with path.open("wb") as file:
        for category, name, args in _slices(run):
            for kind, time in ((1, args["begin_ns"]), (2, args["end_ns"])):
                packet = trace.packet.add(timestamp=time, trusted_packet_sequence_id=2, sequence_flags=2)
                packet.trusted_uid, packet.timestamp_clock_id = 0, 6
                packet.track_event.type, packet.track_event.track_uuid = kind, 2**63 + 5
            packet, event = trace.packet[-2], trace.packet[-2].track_event
            event.category_iids.append(interned(packet, "event_categories", category))
            event.name_iid = interned(packet, "event_names", name)
            event.flow_ids.append(int(args["corr_id"]))
            for key, value in args.items():
                field = "string_value" if isinstance(value, str) else "uint_value"
                event.debug_annotations.add(name_iid=interned(packet, "debug_annotation_names", key), **{field: value})
            if len(trace.packet) > 1000:
                file.write(trace.SerializeToString())
                trace = perfetto.Trace()
        file.write(trace.SerializeToString())
    return path
