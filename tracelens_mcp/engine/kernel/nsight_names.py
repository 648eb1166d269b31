"""Nsight Compute's names for the metrics and stall reasons in use. Each page of an export spells them its own way."""

import re

_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
_OF_ACTIVE_PEAK = ".avg.pct_of_peak_sustained_active"

DURATION = "gpu__time_duration.sum"
SM_PCT = "sm__throughput" + _OF_PEAK
MEMORY_PCT = "gpu__compute_memory_throughput" + _OF_PEAK
DRAM_PCT = "gpu__dram_throughput" + _OF_PEAK
DRAM_UNIT_PCT = "dram__throughput" + _OF_PEAK
L2_PCT = "lts__throughput" + _OF_PEAK
L1_PCT = "l1tex__throughput" + _OF_ACTIVE_PEAK
TENSOR_PCT = "sm__pipe_tensor_cycles_active" + _OF_PEAK
TENSOR_ACTIVE_PCT = "sm__pipe_tensor_cycles_active" + _OF_ACTIVE_PEAK
TENSOR_OPS_PREFIX = "sm__ops_path_tensor_"
READ_BYTES = "dram__bytes_read.sum"
WRITE_BYTES = "dram__bytes_write.sum"
DRAM_BYTES_PER_S = "dram__bytes.sum.per_second"
L2_HIT_PCT = "lts__t_sector_hit_rate.pct"
LOAD_SECTORS = "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum"
LOAD_REQUESTS = "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum"
LOCAL_STORE_SECTORS = "l1tex__t_sectors_pipe_lsu_mem_local_op_st.sum"
EXCESS_SECTORS = "derived__memory_l2_theoretical_sectors_global_excessive"
GLOBAL_SECTORS = "memory_l2_theoretical_sectors_global"
BANK_CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
SHARED_WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"
ACHIEVED_OCCUPANCY_PCT = "sm__warps_active" + _OF_ACTIVE_PEAK
ACHIEVED_WARPS = "sm__warps_active.avg.per_cycle_active"
ALLOWED_OCCUPANCY_PCT = "sm__maximum_warps_per_active_cycle_pct"
ALLOWED_WARPS = "sm__maximum_warps_avg_per_active_cycle"
CYCLES_PER_ISSUE = "smsp__average_warp_latency_per_inst_issued.ratio"
THREADS = "launch__thread_count"
BLOCK_SIZE = "launch__block_size"
REGISTERS = "launch__registers_per_thread"
STATIC_SHARED = "launch__shared_mem_per_block_static"
DYNAMIC_SHARED = "launch__shared_mem_per_block_dynamic"
SM_COUNT = "launch__sm_count"
BLOCK_LIMIT = "launch__occupancy_limit_"

BY_LABEL = {
    "dram__bytes_op_read.sum": READ_BYTES,  # as Blackwell's GDDR parts name them
    "dram__bytes_op_write.sum": WRITE_BYTES,
    "duration": DURATION,
    "compute_(sm)_throughput": SM_PCT,
    "compute_(sm)_[%]": SM_PCT,
    "memory_throughput": MEMORY_PCT,
    "memory_[%]": MEMORY_PCT,
    "dram_throughput": DRAM_PCT,
    "l2_cache_throughput": L2_PCT,
    "l1/tex_cache_throughput": L1_PCT,
    "l2_hit_rate": L2_HIT_PCT,
    "achieved_occupancy": ACHIEVED_OCCUPANCY_PCT,
    "achieved_active_warps_per_sm": ACHIEVED_WARPS,
    "theoretical_occupancy": ALLOWED_OCCUPANCY_PCT,
    "theoretical_active_warps_per_sm": ALLOWED_WARPS,
    "warp_cycles_per_issued_instruction": CYCLES_PER_ISSUE,
    "threads": THREADS,
    "block_size": BLOCK_SIZE,
    "registers_per_thread": REGISTERS,
    "static_shared_memory_per_block": STATIC_SHARED,
    "dynamic_shared_memory_per_block": DYNAMIC_SHARED,
    "#_sms": SM_COUNT,
    "block_limit_sm": BLOCK_LIMIT + "blocks",
    "block_limit_warps": BLOCK_LIMIT + "warps",
    "block_limit_registers": BLOCK_LIMIT + "registers",
    "block_limit_shared_mem": BLOCK_LIMIT + "shared_mem",
    "block_limit_barriers": BLOCK_LIMIT + "barriers",
}

STALL_METRIC = re.compile(r"smsp__average_warps_issue_stalled_(\w{1,40})_per_issue_active\.ratio")
ISSUING = "selected"  # listed among the stall reasons, though the warp issued
UNLISTED = "other"

_LONG_NAMES = {
    "lg": "lg_throttle",
    "long_sb": "long_scoreboard",
    "short_sb": "short_scoreboard",
    "math": "math_pipe_throttle",
    "mio": "mio_throttle",
    "tex": "tex_throttle",
    "imc": "imc_miss",
    "no_inst": "no_instruction",
    "no_instructions": "no_instruction",
    "dispatch": "dispatch_stall",
    "sleep": "sleeping",
}
# The first phrase that a rule's sentence holds tells which reason it describes.
_PHRASES = {
    "scoreboard dependency on a l1tex": "long_scoreboard",
    "scoreboard dependency on a mio": "short_scoreboard",
    "scoreboard dependency on an mio": "short_scoreboard",
    "local/global instruction queue": "lg_throttle",
    "local and global (lg)": "lg_throttle",
    "queue for texture": "tex_throttle",
    "mio (memory input/output) instruction queue": "mio_throttle",
    "mio instruction queue": "mio_throttle",
    "execution pipe": "math_pipe_throttle",
    "math pipe": "math_pipe_throttle",
    "memory barrier": "membar",
    "barrier": "barrier",
    "fixed latency": "wait",
    "constant cache": "imc_miss",
    "fetch an instruction": "no_instruction",
    "select the warp": "not_selected",
    "branch target": "branch_resolving",
    "after exit": "drain",
}


def kernel_name(printed: str) -> str:
    """The source page writes `kernel<(int)4>` where the others write `kernel<4>`."""
    return re.sub(r"\([\w :]+\)(?=-?\d)", "", printed)


def stall_metric(reason: str) -> str:
    return f"smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio"


def stall_reason(column: str) -> str:
    """The long name for a column or label such as `stall_long_sb`."""
    short = re.sub(r"^(stall_|smsp__pcsamp_warps_issue_stalled_)", "", column)
    return _LONG_NAMES.get(short, short)


def reason_in_words(sentence: str) -> str | None:
    return next((reason for phrase, reason in _PHRASES.items() if phrase in sentence.lower()), None)
