"""How to do without one blocking call, by what made it."""

from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.trace import Trace

_READ_BACKS = {"aten::item", "aten::_local_scalar_dense"}
_TESTS = {"aten::is_nonzero", "aten::equal", "aten::allclose"}
_DYNAMIC_SHAPES = ("aten::nonzero", "aten::masked_select", "aten::unique", "aten::_unique", "aten::repeat_interleave")
_INDEXING = {"aten::index", "aten::index_put", "aten::index_put_"}


def sync_advice(trace: Trace, call: int, copies: bool) -> str:
    """`copies` says whether the call itself is a copy."""
    around = trace.ancestors(call)
    ops = [trace.host_name(row) for row in around if trace.host.kind[row] == HostKind.OP]
    ops = [op for op in ops if op.startswith("aten::")]
    if any("grad_scaler.py(" in trace.host_name(row) for row in around):
        return "GradScaler reads its overflow flag back. Give the optimizer fused=True, or train in bf16 without it."
    if _TESTS.intersection(ops):
        return "Python branches on a tensor's value. Use torch.where, or decide from what the host already knows."
    if any(op.startswith(_DYNAMIC_SHAPES) for op in ops):
        return "the result's size depends on the data; use a fixed-size form such as torch.where or a mask."
    if ops and ops[0] in _READ_BACKS:
        return "keep the value on the GPU (no .item() or float()), or read it only every N steps."
    if _READ_BACKS.intersection(ops):
        return f"{ops[0]} reads a tensor's value back. Pass sizes and bounds as Python numbers, or use another op."
    if _INDEXING.intersection(ops) and "aten::copy_" in ops:
        return "the index or value is on the CPU, and is uploaded at every use. Put it on the GPU once."
    if copies or "aten::to" in ops or "aten::copy_" in ops:
        how = "non_blocking=True" if ops else "MemcpyAsync"
        return f"copy through pinned memory with {how}, and wait only where the data is used."
    return "drop the wait, or let a stream wait for an event instead of the host."
