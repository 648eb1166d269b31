"""rocprofv3's PC sampling CSV: a row per sample, with the instruction's text but not its address."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.kernel.isa import BUBBLES, amd_class
from tracelens_mcp.engine.kernel.readers.sheets import Sheet
from tracelens_mcp.engine.kernel.records import Instruction, Profile, stall_by_kind

_ALL_KERNELS = "all sampled kernels"
_ISSUED = "issued"
_REASON_PREFIX = "rocprofiler_pc_sampling_instruction_not_issued_reason_"
_NO_ADDRESSES = Notice(
    "no_addresses",
    "This file has no addresses: equal instructions of one source line count as one, code lines are ranks, and "
    "waits are not tied to loads. Add --kernel-trace to tell kernels apart.",
)
_HOST_TRAP = Notice(
    "stalls_inferred",
    "Host-trap samples do not say whether a wave was stalled, so only samples on waits and barriers count as stalls. "
    "--pc-sampling-method stochastic records it.",
)

_Samples = dict[tuple[str, str], Counter[str]]


def read_pc_samples(sheet: Sheet, kernels: Mapping[int | None, str]) -> list[Profile]:
    """A profile for each kernel, over all its dispatches. `kernels` names the dispatch ids."""
    by_kernel: dict[str, _Samples] = defaultdict(lambda: defaultdict(Counter))
    stochastic = False
    for record in sheet.records():
        if not (text := record.get("instruction")):
            continue
        if "wave_issued_instruction" in record:
            stochastic = True
            reason = record.get("stall_reason", "").lower().removeprefix(_REASON_PREFIX)[:40] or "other"
            outcome = _ISSUED if record["wave_issued_instruction"] == "1" else reason
        else:
            outcome = "waiting" if amd_class(text) in BUBBLES else _ISSUED
        kernel = kernels.get(sheet.whole(record.get("dispatch_id")), _ALL_KERNELS)
        by_kernel[kernel][text, record.get("instruction_comment", "")][outcome] += 1
    return [_profile(sheet, kernel, samples, stochastic) for kernel, samples in by_kernel.items()]


def _profile(sheet: Sheet, kernel: str, samples: _Samples, stochastic: bool) -> Profile:
    instructions = []
    for rank, ((text, source), outcomes) in enumerate(sorted(samples.items(), key=lambda item: -item[1].total()), 1):
        stalls = {reason: count for reason, count in outcomes.items() if reason != _ISSUED}
        reasons, stall = stalls if stochastic else {}, sum(stalls.values())
        instructions.append(
            Instruction(rank, text, amd_class(text), source, None, None, outcomes.total(), stall, None, reasons)
        )
    warnings = [_NO_ADDRESSES] if stochastic else [_NO_ADDRESSES, _HOST_TRAP]
    return Profile(
        kernel, "amd", "pc_samples", "samples", sheet.path, instructions, stall_by_kind(instructions), warnings=warnings
    )
