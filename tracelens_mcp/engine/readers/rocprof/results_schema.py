"""The parts of `*_results.json` that are read. The command line, host name and paths are not among them."""

import msgspec

from tracelens_mcp.engine.readers.rocprof.json_values import Whole
from tracelens_mcp.engine.trace.columns import NONE


class Part(msgspec.Struct, frozen=True, gc=False):
    """Holds no cycles, so the garbage collector need not track millions of them."""


class Handle(Part, frozen=True):
    handle: Whole = NONE


class Correlation(Part, frozen=True):
    internal: Whole = NONE


class Size(Part, frozen=True):
    x: Whole = NONE
    y: Whole = NONE
    z: Whole = NONE


class Record(Part, frozen=True):
    start_timestamp: Whole = NONE
    end_timestamp: Whole = NONE
    correlation_id: Correlation = Correlation()
    kind: Whole = NONE
    operation: Whole = NONE
    thread_id: Whole = NONE
    stream_id: Handle = Handle()


class DispatchInfo(Part, frozen=True):
    kernel_id: Whole = NONE
    agent_id: Handle = Handle()
    queue_id: Handle = Handle()
    grid_size: Size = Size()
    workgroup_size: Size = Size()
    group_segment_size: Whole = NONE
    private_segment_size: Whole = NONE


class Dispatch(Record, frozen=True):
    dispatch_info: DispatchInfo = DispatchInfo()


class Copy(Record, frozen=True):
    bytes: Whole = NONE
    src_agent_id: Handle = Handle()
    dst_agent_id: Handle = Handle()


class Symbol(Part, frozen=True):
    kernel_id: Whole = NONE
    kernel_name: str = ""
    formatted_kernel_name: str = ""
    arch_vgpr_count: Whole = NONE
    accum_vgpr_count: Whole = NONE
    sgpr_count: Whole = NONE


class MemoryBank(Part, frozen=True):
    size_in_bytes: Whole = 0


class Agent(Part, frozen=True):
    id: Handle = Handle()
    type: Whole = NONE
    gpu_index: Whole = NONE
    name: str = ""
    product_name: str = ""
    cu_count: Whole = 0
    wave_front_size: Whole = 0
    max_engine_clk_fcompute: Whole = 0
    mem_banks: tuple[MemoryBank, ...] = ()


class Domain(Part, frozen=True):
    kind: str = ""
    operations: tuple[str, ...] = ()


class MarkerText(Part, frozen=True):
    key: Whole = NONE
    value: str = ""
