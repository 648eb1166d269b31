"""A step runs the next larger captured graph, and computes rows that no request needs."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tracelens_mcp.engine.analyses.remedy import Remedy
from tracelens_mcp.engine.analyses.workload import Unit, workload_of
from tracelens_mcp.engine.costs.operands import operands_of
from tracelens_mcp.engine.costs.registry import depends_on_step
from tracelens_mcp.engine.findings.finding import Case, Evidence, Finding, Saving
from tracelens_mcp.engine.findings.serving.served import Served, served
from tracelens_mcp.engine.findings.system.shared import metrics, of_total
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.text import duration, percent, plural
from tracelens_mcp.engine.trace.columns import NONE, Floats, Ints, Mask, lookup

CAPTURED_SHARE = 0.75  # of the padding, what a denser list of sizes is taken to remove
REMARKED_PCT = 10
SIZES_LISTED = 5


def batch_padding(case: Case) -> Iterator[Finding]:
    if (steps := served(case.view)) is None:
        return
    sizes = _graph_sizes(case)
    known = steps.present & (steps.tokens > 0) & (sizes >= steps.tokens)
    if not (padded := known & (sizes > steps.tokens)).any():
        return
    padding_pct = 100 * float((sizes - steps.tokens)[known].sum() / sizes[known].sum())
    summary = (
        f"Padding is {percent(padding_pct)} of the tokens that graphs computed: {int(padded.sum()):,} of "
        f"{plural(int(known.sum()), 'step')} ran a graph captured for a larger batch."
    )
    share = np.zeros(len(case.view))
    for unit in workload_of(case.view).units if case.arch else ():
        events = unit.events[lookup(padded, case.view.gpu.step[unit.events], False) & case.view.gpu.joined[unit.events]]
        if case.arch and len(events):
            step = case.view.gpu.step[events]
            share[events] = _wasted_share(unit, case.arch, steps.tokens[step], sizes[step])
    wasted_ns = share * case.unclaimed_ns
    if case.is_worth_scoring(CAPTURED_SHARE * float(wasted_ns.sum()) / 1000):
        case.unclaimed_ns -= wasted_ns
        yield _finding(case, summary, share, float(wasted_ns.sum()) / 1000, _commonest(steps, sizes, padded))
    elif padding_pct >= REMARKED_PCT:
        judged = case.arch and case.view.gpu.joined.any()
        case.remarks.append(summary + (" It costs little: the weights are read once either way." if judged else ""))


def _graph_sizes(case: Case) -> Ints:
    """In tokens: from the capture, else from the annotation."""
    trace = case.view.trace
    stated = [
        (step and step.padded_requests and step.padded_tokens(step.padded_requests)) or NONE
        for step in trace.serving_steps()
    ]
    return np.where(trace.steps.graph_tokens > 0, trace.steps.graph_tokens, np.array(stated, np.int64))


def _wasted_share(unit: Unit, arch: Arch, tokens: Ints, sizes: Ints) -> Floats:
    """Of a call's time, by how much its roofline time would drop without the padded rows."""
    cost, call = unit.cost, unit.call
    # Attention skips padded rows.
    if cost is None or cost.unrated or call is None or not unit.time_ns or depends_on_step(call):
        return np.zeros(len(tokens))
    rows = [tensor.dims[0] for tensor in operands_of(call.args).tensors if tensor.dims]
    kept = np.where(np.isin(sizes, rows), tokens / sizes, 1.0)
    ceiling = arch.ceiling(cost.math) if cost.flops and cost.math else None
    compute_ns = cost.flops / ceiling.tflops / 1000 if cost.flops and ceiling else 0.0
    weights = cost.parameters.get("weight_bytes", 0)
    whole_ns = max(compute_ns, cost.bytes / arch.bandwidth_gb_per_s)
    real_ns = np.maximum(kept * compute_ns, (weights + kept * (cost.bytes - weights)) / arch.bandwidth_gb_per_s)
    share: Floats = (whole_ns - real_ns) / max(unit.time_ns / unit.count, whole_ns)
    return share


def _commonest(steps: Served, sizes: Ints, padded: Mask) -> list[tuple[int, int, int]]:
    """Tokens, graph size and number of steps, by the rows that they waste."""
    counts = Counter(zip(steps.tokens[padded].tolist(), sizes[padded].tolist(), strict=True))
    rows = [(tokens, size, count) for (tokens, size), count in counts.items()]
    return sorted(rows, key=lambda row: (row[0] - row[1]) * row[2])[:SIZES_LISTED]


def _finding(case: Case, summary: str, share: Floats, time_us: float, commonest: list[tuple[int, int, int]]) -> Finding:
    events, (tokens, size, _) = np.flatnonzero(share > 0), commonest[0]
    return Finding(
        tier="system",
        kind="batch_padding",
        category=None,
        title="Graphs compute rows of padding",
        insight=f"{summary} Most is wasted where {tokens:,} tokens run as {size:,}. On the roofline the extra rows "
        f"take {duration(time_us)}, {percent(case.share_pct(time_us))} of the timeline.",
        action=f"Capture graphs nearer the sizes that occur ({', '.join(str(row[0]) for row in commonest)}): "
        "cudagraph_capture_sizes in vLLM's --compilation-config, or SGLang's --cuda-graph-bs.",
        time_us=time_us,
        saving=Saving(CAPTURED_SHARE * time_us, time_us),
        evidence=[Evidence("steps"), Evidence("roofline")],
        identification="Each step's tokens against the size of the graph that it replayed. An op's waste is its "
        "roofline time at the captured size less that at the real one.",
        data=metrics(
            ("Time of padded rows", of_total(case, time_us)),
            *((f"{real:,} tokens run as {padded:,}", plural(count, "step")) for real, padded, count in commonest),
        ),
        reasoning="A graph's shapes are fixed, so a step is padded to the next captured size.",
        resolution="Each added size costs start-up time and graph memory, so add those that occur often. In a new "
        "trace, roofline's shapes should be near the tokens that steps gives.",
        remedy=Remedy(events, 1 - CAPTURED_SHARE * share[events]),
    )
