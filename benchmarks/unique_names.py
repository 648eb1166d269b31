"""Reading speed on a synthetic trace in which no name and no shape repeats, so that interning gains nothing.

    python -m benchmarks.unique_names --megabytes 400 [--keep trace.json.gz]

Each reading runs in a fresh process. `--keep` saves the trace, for timing `tracelens-mcp analyze` on it.
"""

import argparse
import gzip
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil

from tracelens_mcp.engine.readers.pytorch import FORMAT

_FIRST_US = 2_000_000_000_000
_CALL_US = 50
_HEADER = {"deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3", "numSms": 132, "warpSize": 32}]}


def call_events(n: int) -> Iterator[dict[str, Any]]:
    """One GEMM: two frames, the op, its launch, its kernel and the arrow between those two."""
    start = _FIRST_US + n * _CALL_US + 0.125
    host, gpu = {"pid": 100, "tid": 100}, {"pid": 0, "tid": 7}
    rows, inner, columns = 64 + n % 1000, 64 + n // 1000, 64 + n % 7
    shapes = {
        "Concrete Inputs": ["", ""],
        "Input type": ["c10::BFloat16", "c10::BFloat16"],
        "Input Strides": [[inner, 1], [columns, 1]],
        "Input Dims": [[rows, inner], [inner, columns]],
    }
    ids = {"External id": n + 1, "correlation": n + 1}
    launch = {"device": 0, "stream": 7, "grid": [rows, inner, 1], "block": [256, 1, 1], "registers per thread": 128}
    for category, name, place, offset, duration, args in (
        ("python_function", f"nn.Module: Linear_{n}", host, 0, 40, {"Python id": 2 * n}),
        ("python_function", f"model/layer_{n}.py({n % 900}): forward", host, 1, 38, {"Python id": 2 * n + 1}),
        ("cpu_op", "aten::mm" if n % 2 else f"custom::op_{n}", host, 2, 30, {"External id": n + 1, **shapes}),
        ("cuda_runtime", "cudaLaunchKernel", host, 10, 5, ids),
        ("kernel", f"void gemm_kernel<{rows}, {inner}, {columns}>(Params)", gpu, 20, 40, ids | launch),
    ):
        yield {"ph": "X", "cat": category, "name": name, **place, "ts": start + offset, "dur": duration, "args": args}
    yield {"ph": "s", "id": n + 1, **host, "ts": start + 10, "cat": "ac2g", "name": "ac2g"}
    yield {"ph": "f", "id": n + 1, **gpu, "ts": start + 20, "cat": "ac2g", "name": "ac2g", "bp": "e"}


def write_trace(path: Path, json_bytes: int) -> int:
    """Gives the number of kernels."""
    with gzip.open(path, "wt", compresslevel=1, encoding="utf-8") as file:
        written = file.write(json.dumps(_HEADER)[:-1] + ', "traceEvents": [\n')
        calls = 0
        while written < json_bytes:
            written += file.write(",\n" * bool(calls) + ",\n".join(map(json.dumps, call_events(calls))))
            calls += 1
        file.write("\n]}\n")
    return calls


def read_with_tracelens(path: Path) -> int:
    return len(FORMAT.read([path])[0].gpu)


def read_with_json_load(path: Path) -> int:
    with gzip.open(path) as file:
        return sum(event["cat"] == "kernel" for event in json.load(file)["traceEvents"])


def _peak_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _measure(read: Callable[[Path], int], path: Path) -> tuple[int, float, float, int]:
    wall, cpu = time.perf_counter(), time.process_time()
    kernels = read(path)
    return kernels, time.perf_counter() - wall, time.process_time() - cpu, _peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=400, help="size of the JSON")
    parser.add_argument("--keep", type=Path, help="write the trace here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = options.keep or Path(folder) / "unique_names.json.gz"
        kernels = write_trace(path, int(options.megabytes * 1e6))
        print(f"synthetic trace: {options.megabytes:g} MB of JSON, {7 * kernels:,} events, {kernels:,} kernels")
        walls = []
        for label, read in (("reader", read_with_tracelens), ("json.load", read_with_json_load)):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                found, wall, cpu, peak = process.submit(_measure, read, path).result()
            if found != kernels:
                sys.exit(f"{label} found {found:,} kernels")
            print(f"{label:10} {wall:6.2f} s, {cpu:6.2f} s of CPU, {peak / 1e6:6.0f} MB at the peak")
            walls.append(wall)
        print(f"reader / json.load: {walls[0] / walls[1]:.2f}")


if __name__ == "__main__":
    main()
