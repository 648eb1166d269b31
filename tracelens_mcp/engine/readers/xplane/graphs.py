"""Which library call ran each kernel of a command buffer (a CUDA graph), where the profiler does not say.

A graph holds a stretch of the schedule. Fusions' kernels carry their names, so the kernels between two of them
belong to the library calls scheduled between the two. Where the counts disagree, nothing is assigned.
"""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise

from tracelens_mcp.engine.readers.xplane.hlo import Instruction

_CONTROL_FLOW = ("while", "conditional", "call")
_BEFORE_MAIN_KERNEL = re.compile(r"^Memset|init_device_workspace")
_AFTER_MAIN_KERNEL = re.compile(r"splitk_?reduce|PostGSU", re.IGNORECASE)
_NOT_A_LIBRARY_CALL = re.compile(r"^Memcpy|nccl|rccl")


def library_calls(
    kernels: Sequence[str], fusions: Sequence[Instruction | None], launched_alone: Collection[Instruction]
) -> dict[int, Instruction]:
    """By index into one launch's `kernels`. `fusions` has the instruction that each is named after, if any."""
    scheduled = [(index, one, one.position) for index, one in enumerate(fusions) if one and one.position is not None]
    if not scheduled:
        return {}
    _, last, last_position = max(scheduled, key=lambda entry: entry[2])
    schedule = last.computation.schedule
    outside = [position for position, one in enumerate(schedule) if one in launched_alone]
    before = max((position for position in outside if position < last_position), default=-1)
    after = min((position for position in outside if position > last_position), default=len(schedule))
    # Equal fusions share the kernel of the first of them, so a name that points backwards says nothing.
    anchors = [(-1, before)]
    for index, fusion, position in scheduled:
        if fusion.computation is last.computation and position > anchors[-1][1]:
            anchors.append((index, position))
    found: dict[int, Instruction] = {}
    for (left, low), (right, high) in pairwise([*anchors, (len(kernels), after)]):
        between = schedule[low + 1 : high]
        if not any(one.opcode in _CONTROL_FLOW for one in between):
            unnamed = [
                i for i in range(left + 1, right) if not fusions[i] and not _NOT_A_LIBRARY_CALL.search(kernels[i])
            ]
            found |= _in_order(kernels, unnamed, [one for one in between if one.opcode in ("custom-call", "sort")])
    return found


def _in_order(kernels: Sequence[str], indexes: list[int], calls: list[Instruction]) -> dict[int, Instruction]:
    if len(calls) == 1:
        return dict.fromkeys(indexes, calls[0])
    turns, mains = {}, 0
    for index in indexes:
        follows = bool(_AFTER_MAIN_KERNEL.search(kernels[index]))
        turns[index] = mains - follows
        mains += not follows and not _BEFORE_MAIN_KERNEL.search(kernels[index])
    return {index: calls[turn] for index, turn in turns.items() if 0 <= turn < mains} if mains == len(calls) else {}
