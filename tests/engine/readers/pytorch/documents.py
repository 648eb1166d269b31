"""Small synthetic traces written event by event, so that a test can bend any field."""

import json

from tracelens_mcp.engine.trace.columns import NONE

T0 = 4_000_000_000


def span(category, name, start, duration, args=None, pid=100, tid=100):
    event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": T0 + start, "dur": duration}
    return {**event, "args": args or {}}


def on_gpu(name, start, duration, args=None, category="kernel", device=0, stream=7):
    return span(category, name, start, duration, {"device": device, "stream": stream, **(args or {})}, device, stream)


def flow(phase, flow_id, time, pid=100, tid=100, category="ac2g"):
    return {"ph": phase, "id": flow_id, "pid": pid, "tid": tid, "ts": T0 + time, "cat": category, "name": category}


def step():
    """Two ops on two threads, each launching on its own stream."""
    shapes = {"Input Dims": [[2, 3], [3, 4]], "Input type": ["float", "float"]}
    return [
        span("user_annotation", "ProfilerStep#1", 0, 1000),
        span("python_function", "model.py(10): forward", 5, 895.5, {"Python id": 1}),
        span("cpu_op", "aten::mm", 60, 30, {"External id": 3, "Sequence number": 9, **shapes}),
        span("cuda_runtime", "cudaLaunchKernel", 70, 10, {"External id": 3, "correlation": 12}),
        on_gpu("gemm", 100, 100.125, {"External id": 3, "correlation": 12, "grid": [64, 1, 1]}),
        span("cpu_op", "aten::relu", 110, 30, {"External id": 4}, tid=101),
        span("cuda_driver", "cuLaunchKernel", 120, 10, {"External id": 4, "correlation": 13}, tid=101),
        on_gpu("relu", 150, 60, {"External id": 4, "correlation": 13}, stream=20),
    ]


def text_of(events, **header):
    return json.dumps({**header, "traceEvents": events})


def rows(recording, table):
    """A table's rows in a fixed order, with every index replaced by what it stands for."""
    pools = {
        "name": recording.names,
        "args": [json.loads(blob) for blob in recording.blobs],
        "thread": [thread.tid for thread in recording.metadata.threads],
        "stream": recording.metadata.streams,
        "awaited_stream": recording.metadata.streams,
    }
    columns = {
        name: [None if value == NONE else pools[name][value] if name in pools else value for value in values.tolist()]
        for name, values in getattr(recording, table).columns().items()
    }
    found = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return sorted(found, key=lambda row: (row.get("start") or row.get("time") or 0, json.dumps(row)))


def pick(recording, table, *names):
    return [tuple(row[name] for name in names) if len(names) > 1 else row[names[0]] for row in rows(recording, table)]


def everything(recording):
    return recording.metadata, [rows(recording, table) for table in ("host", "gpu", "memory", "syncs", "flows")]


def warnings(recording):
    return " ".join(notice.message for notice in recording.metadata.notices)
