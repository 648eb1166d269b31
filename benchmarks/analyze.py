"""Time and memory of the main job on one trace, as ratios to json.load of the same file.

python -m benchmarks.analyze TRACE [--no-baseline] [--hta PYTHON]
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from unittest import mock

import psutil
from mcp import Client, StdioServerParameters

SERVER = [sys.executable, "-m", "tracelens_mcp"]
SAMPLE_S = 0.02
JSON_LOAD = """
import gzip, json, sys, time
started = time.perf_counter()
document = json.load((gzip.open if sys.argv[1].endswith(".gz") else open)(sys.argv[1], "rb"))
print(time.perf_counter() - started)
"""
HTA = """
import os, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir=os.path.dirname(sys.argv[1]))
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
"""
WARM_CALLS = [
    *(("top_ops", {"by": by}) for by in ("op", "category", "shape", "kernel", "module", "source")),
    *((tool, {}) for tool in ("timeline_breakdown", "roofline", "idle_gaps", "launches", "memory", "steps")),
    *((tool, {}) for tool in ("fusion_candidates", "findings")),
]


def tree_mb(root: psutil.Process) -> float:
    """Shared pages count once where the system can tell."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.rss)
    return total / 1e6


def timed(words: Sequence[object], cache: Path, sample_s: float = 0) -> tuple[float, float]:
    """Seconds, and the peak MB among samples this far apart, if any. Frequent samples slow the command down."""
    started, peak = time.perf_counter(), 0.0
    environment = os.environ | {"TRACELENS_CACHE_DIR": str(cache)}
    process = psutil.Popen(list(map(str, words)), env=environment, stdout=subprocess.DEVNULL)
    while sample_s and process.poll() is None:
        peak = max(peak, tree_mb(process))
        time.sleep(sample_s)
    if process.wait():
        sys.exit(f"{words[0]} failed")
    return time.perf_counter() - started, peak


async def session(cache: Path, calls: Sequence[tuple[str, Mapping[str, str]]]) -> list[float]:
    """Start a server. Gives the seconds until it has listed its tools, and then those of each call."""
    environment = os.environ | {"TRACELENS_CACHE_DIR": str(cache)}
    started = time.perf_counter()
    async with Client(StdioServerParameters(command=SERVER[0], args=SERVER[1:], env=environment)) as client:
        await client.list_tools()
        seconds = [time.perf_counter() - started]
        # The client takes up to 50 ms to compile a tool's output schema, which is none of the server's time.
        with mock.patch.object(client.session, "validate_tool_result"):
            for tool, arguments in calls:
                started = time.perf_counter()
                answer = await client.call_tool(tool, dict(arguments))
                if answer.is_error and "not_available" not in str(answer.content):  # a trace may hold no memory events
                    sys.exit(f"{tool} failed")
                seconds.append(time.perf_counter() - started)
    return seconds


async def served(trace: Path, cache: Path) -> dict[str, float]:
    """Time calls on a trace that a server has just loaded into this empty cache, and first calls to later servers."""
    on_trace = [(tool, {"trace": str(trace), **arguments}) for tool, arguments in WARM_CALLS]
    load = ("load_trace", {"path": str(trace)})
    start, _, *seconds = await session(cache, [load, *on_trace])
    return {
        "start to tools/list": start,
        "first answer from the disk cache": (await session(cache, on_trace[:1]))[-1],
        "findings as the first question": (await session(cache, [load, on_trace[-1]]))[-1],
        "median tool call": statistics.median(seconds),
        "slowest tool call": max(seconds),
        **{
            f"  {tool} {arguments.get('by', '')}": each
            for (tool, arguments), each in zip(WARM_CALLS, seconds, strict=True)
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--no-baseline", action="store_true", help="skip json.load, which needs 6 × the JSON's size")
    parser.add_argument("--hta", metavar="PYTHON", help="an interpreter that has HolisticTraceAnalysis, to time it too")
    options = parser.parse_args()
    trace = options.trace.resolve()
    baseline = None if options.no_baseline else float(subprocess.check_output([sys.executable, "-c", JSON_LOAD, trace]))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        analyze = [*SERVER, "analyze", trace, "-o", scratch / "report"]
        peaks = {"cold analyze": timed(analyze, scratch / "sampled", sample_s=SAMPLE_S)[1]}
        figures = {"cold analyze": min(timed(analyze, scratch / f"cache{run}")[0] for run in range(2))}
        figures |= asyncio.run(served(trace, scratch / "served"))
        if options.hta:
            hta = [options.hta, "-c", HTA, trace]
            figures["HolisticTraceAnalysis"] = timed(hta, scratch)[0]
            peaks["HolisticTraceAnalysis"] = timed(hta, scratch, sample_s=SAMPLE_S)[1]
    if baseline:
        print(f"{'json.load':34} {baseline:8.3f} s")
    for name, seconds in figures.items():
        ratio = f"{seconds / baseline:8.4f} × json.load" if baseline else ""
        print(f"{name:34} {seconds:8.3f} s {ratio}" + (f"  peak {peaks[name]:.0f} MB" if name in peaks else ""))


if __name__ == "__main__":
    main()
