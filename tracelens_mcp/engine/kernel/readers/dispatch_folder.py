"""One `ui_output_agent_*_dispatch_*` folder of rocprofv3: a thread trace, or decoded PC samples."""

from pathlib import Path

from tracelens_mcp.engine.access import Access
from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.kernel.readers.listing import Listing
from tracelens_mcp.engine.kernel.readers.waves import read_residency, read_waves
from tracelens_mcp.engine.kernel.records import Profile, stall_by_kind
from tracelens_mcp.engine.kernel.waits import in_order, replay_counters
from tracelens_mcp.engine.text import shorten


def read_dispatch_folder(folder: Path, listing: Listing, kernel: str, access: Access) -> Profile:
    functions, sampled = listing.functions, listing.sampled
    instructions = [each for function in functions if function.name == kernel for each in function.instructions]
    profile = Profile(
        kernel=kernel,
        vendor="amd",
        kind="pc_samples" if sampled else "thread_trace",
        unit="samples" if sampled else "cycles",
        origin=folder,
        instructions=instructions,
        by_class=stall_by_kind(instructions),
    )
    if others := [shorten(function.name, 60) for function in functions if function.name != kernel]:
        message = f"Other functions ran in this capture and are left out: {', '.join(others[:4])}. kernel picks one."
        profile.warnings.append(Notice("several_functions", message))
    producers: dict[int, set[int]] = {}
    if not sampled:
        profile.waves, producers = read_waves(folder, instructions, access, profile.warnings)
        profile.residency = read_residency(folder, kernel, access)
    if profile.waves is None:
        producers = replay_counters(instruction for instruction in instructions if instruction.hit != 0)
    profile.producers = in_order(producers)
    return profile
