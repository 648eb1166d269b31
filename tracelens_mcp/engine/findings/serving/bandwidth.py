"""Decode reads all the weights and the whole KV cache for each token. At full bandwidth only fewer bytes help."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tracelens_mcp.engine.analyses.least_time import limit_of
from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.analyses.workload import Unit, workload_of
from tracelens_mcp.engine.costs.dtypes import SIZES
from tracelens_mcp.engine.findings.compute.table import data_table
from tracelens_mcp.engine.findings.compute.targets import attainable_share
from tracelens_mcp.engine.findings.compute.work import Work
from tracelens_mcp.engine.findings.finding import Case, Evidence, Finding, Saving
from tracelens_mcp.engine.findings.serving.served import served
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.text import duration, percent, size
from tracelens_mcp.engine.trace.view import View

QUANTISED_SHARE = 0.75  # of the time of the bytes removed, what an 8-bit kernel is taken to save
DOMINANT_SHARE = 0.5  # of an op's bytes
REMARKED_SHARE = 0.1  # of decode's kernel time


@dataclass(frozen=True)
class _Traffic:
    kind: str
    what: str
    bytes_key: str
    dtype_key: str
    """Keys of `Cost.parameters`."""
    quantise: str
    amortise: str


_TRAFFIC = (
    _Traffic(
        "weight_bandwidth_bound",
        "weights",
        "weight_bytes",
        "weight_dtype",
        "Quantise the weights to 8 bits (--quantization fp8), and check accuracy.",
        "Serve more tokens for each read of the weights: raise concurrency (vLLM's --max-num-seqs, SGLang's "
        "--max-running-requests), or use speculative decoding.",
    ),
    _Traffic(
        "kv_bandwidth_bound",
        "KV cache",
        "cache_bytes",
        "cache_dtype",
        "Keep the cache in 8 bits (--kv-cache-dtype fp8, or fp8_e4m3 in SGLang), and check accuracy.",
        "A larger batch does not help, as each request reads its own cache; shorter contexts and speculation do.",
    ),
)


@dataclass(frozen=True)
class _Reader:
    """A unit that mostly reads one kind of traffic."""

    unit: Unit
    bytes: int
    """Of that traffic, in all its calls."""
    efficiency: float
    attainable: float
    """Below this efficiency there is more to gain from tuning, which the compute rules report."""
    removable: float
    """The share of its bytes that 8-bit storage would remove."""


def window_remark(case: Case) -> Iterator[Finding]:
    workload = workload_of(case.view)
    attention = [unit for unit in workload.units.at(np.flatnonzero(workload.signatures.per_step).tolist()) if unit.cost]
    if quick := [unit for unit in attention if unit.cost and unit.cost.unrated]:
        calls, time_ns = sum(unit.count for unit in quick), sum(unit.time_ns for unit in quick)
        case.remarks.append(
            f"{calls:,} of {sum(unit.count for unit in attention):,} attention calls ({duration(time_ns / 1000)}) are "
            "sliding-window layers, by their kernels or the rhythm of their times. The window's size is not recorded, "
            "so they have no roofline and claim no saving."
        )
    yield from ()


def bandwidth_bound_decode(case: Case) -> Iterator[Finding]:
    view, steps = case.view, served(case.view)
    if steps is None or case.arch is None or not steps.decode.any():
        return
    only_decode = (steps.decode == steps.present).all() and (view.gpu.step >= 0).all()
    decode = view if only_decode else View(view.trace, replace(view.scope, phase="decode"))
    units, count = workload_of(decode).units, int(steps.decode.sum())
    decode_ns = sum(unit.time_ns for unit in units)
    for traffic in _TRAFFIC:
        readers = [reader for unit in units if (reader := _reader(unit, traffic, case.arch))]
        if traffic.what == "KV cache" and (fast := [reader for reader in readers if reader.efficiency > 1]):
            case.remarks.append(_too_quick_remark(fast, count))
            readers = [reader for reader in readers if reader not in fast]
        time_ns = sum(reader.unit.time_ns for reader in readers)
        if not time_ns or time_ns < REMARKED_SHARE * decode_ns:
            continue
        summary = _summary(traffic, readers, count, decode_ns, case.arch)
        near = [reader for reader in readers if reader.attainable <= reader.efficiency <= 1]
        if 2 * sum(reader.unit.time_ns for reader in near) >= time_ns:
            yield _finding(case, decode, traffic, near, summary)
        else:
            advice = _advice(traffic, readers)
            case.remarks.append(f"{summary} Kernel tuning comes first; past it, only reading less helps. {advice}")


def _reader(unit: Unit, traffic: _Traffic, arch: Arch) -> _Reader | None:
    cost, limit = unit.cost, limit_of(unit.cost, arch)
    if cost is None or limit is None or limit.bound != "memory" or not unit.time_ns:
        return None
    read = cost.parameters.get(traffic.bytes_key, 0)
    if not read or read < DOMINANT_SHARE * cost.bytes:
        return None
    stored = cost.parameters.get(traffic.dtype_key)
    width = SIZES.get(stored, 1) if stored else _gemm_weight_size(read, cost.parameters)
    removable = read / cost.bytes * max(1 - 1 / width, 0)
    efficiency = limit.time_ns * unit.count / unit.time_ns
    return _Reader(unit, read * unit.count, efficiency, attainable_share(unit.category, cost, limit, arch), removable)


def _gemm_weight_size(read: int, parameters: Mapping[str, Any]) -> float:
    """From its bytes, since a GEMM's `dtype` is that of the activations."""
    elements = parameters.get("N", 0) * parameters.get("K", 0) * parameters.get("B", 1)
    return float(read / elements) if elements else 1.0


def _summary(traffic: _Traffic, readers: list[_Reader], steps: int, decode_ns: int, arch: Arch) -> str:
    read, time_ns = sum(reader.bytes for reader in readers), sum(reader.unit.time_ns for reader in readers)
    return (
        f"Reading the {traffic.what} bounds {percent(100 * time_ns / decode_ns)} of decode's kernel time: "
        f"{size(read / steps)} a step in {duration(time_ns / steps / 1000)} "
        f"({read / time_ns / 1000:.2f} of {arch.bandwidth_gb_per_s / 1000:g} TB/s)."
    )


def _too_quick_remark(fast: list[_Reader], steps: int) -> str:
    calls = sum(reader.unit.count for reader in fast) // steps
    return (
        f"{calls:,} attention calls a step are too quick to have read the whole context (up to "
        f"{percent(100 * max(reader.efficiency for reader in fast))} of the bandwidth): probably sliding-window layers "
        "or a shared prefix, which shapes do not show. Their FLOPs and bytes are overstated, and they claim no saving."
    )


def _advice(traffic: _Traffic, readers: list[_Reader]) -> str:
    wide = 2 * sum(reader.unit.time_ns for reader in readers if reader.removable)
    mostly_wide = wide >= sum(reader.unit.time_ns for reader in readers)
    return f"{traffic.quantise} {traffic.amortise}" if mostly_wide else traffic.amortise


def _finding(case: Case, decode: View, traffic: _Traffic, readers: list[_Reader], summary: str) -> Finding:
    events = np.searchsorted(case.view.rows, decode.rows[np.concatenate([reader.unit.events for reader in readers])])
    removable = np.repeat([reader.removable for reader in readers], [len(reader.unit.events) for reader in readers])
    time_us, high_us = case.unclaimed_us(events), float((removable * case.unclaimed_ns[events]).sum()) / 1000
    advice = _advice(traffic, readers)
    scored = advice != traffic.amortise
    parts = np.split(events, np.cumsum([len(reader.unit.events) for reader in readers])[:-1])
    works = [
        Work(case, replace(reader.unit, events=own), case.unclaimed_us(own))
        for reader, own in zip(readers, parts, strict=True)
    ]
    return Finding(
        tier="compute",
        kind=traffic.kind,
        category=readers[0].unit.category,
        title=f"Decode is bound by reading the {traffic.what}",
        insight=f"{summary} Kernels taking {duration(time_us)} in all are as near the bandwidth as good kernels "
        "get, so tuning them gains little.",
        action=advice,
        time_us=time_us,
        saving=Saving(QUANTISED_SHARE * high_us, high_us) if scored else None,
        evidence=[Evidence("roofline", {"phase": "decode", "category": readers[0].unit.category})],
        identification=f"Memory-bound ops of decode steps whose bytes are mostly the {traffic.what}.",
        data=data_table(works),
        reasoning=f"A decode step has few tokens, so each byte of the {traffic.what} feeds few FLOPs.",
        resolution="At full bandwidth the time follows the bytes. After a change, roofline with phase=decode should "
        "show fewer bytes at about the same tb_per_s.",
        remedy=Remedy(events, 1 - QUANTISED_SHARE * removable) if scored else None,
        events=events,
        library=works[0].library,
        caveat="The saving is for 8-bit storage, which changes the model's outputs." if scored else None,
    )
