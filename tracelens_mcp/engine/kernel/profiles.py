"""Choosing the instruction profile that a question is about."""

from tracelens_mcp.engine.errors import Notice, TraceLensError
from tracelens_mcp.engine.kernel import nsight_names as names
from tracelens_mcp.engine.kernel.bundle import Bundle, DispatchFolder
from tracelens_mcp.engine.kernel.capture_commands import NCU_SOURCE_PAGE
from tracelens_mcp.engine.kernel.dispatches import CounterSet, traced_dispatches
from tracelens_mcp.engine.kernel.pick import Pick, listed, not_among
from tracelens_mcp.engine.kernel.readers.dispatch_folder import read_dispatch_folder
from tracelens_mcp.engine.kernel.readers.listing import Listing, read_listing
from tracelens_mcp.engine.kernel.readers.nsight_source import read_source_page
from tracelens_mcp.engine.kernel.readers.pc_samples import read_pc_samples
from tracelens_mcp.engine.kernel.readers.waves import wave_files
from tracelens_mcp.engine.kernel.records import Profile
from tracelens_mcp.engine.text import shorten


def has_instructions(bundle: Bundle) -> bool:
    return bool(bundle.folders or bundle.of_kind("nsight_source", "pc_samples"))


def choose_profile(bundle: Bundle, pick: Pick) -> Profile:
    profile = _from_folders(bundle, pick) if bundle.folders else _from_sheets(bundle, pick)
    if profile.degenerate and profile.waves:
        ran = sum(bool(instruction.hit) for instruction in profile.instructions)
        message = (
            f"{profile.waves.early_exits} of {len(profile.waves.durations)} traced waves exit early: {ran:,} of "
            f"{len(profile.instructions):,} instructions ran. The stalls describe the prologue, not the kernel. "
            "Capture a larger problem, or a CU that gets work (--att-target-cu, --att-shader-engine-mask)."
        )
        profile.warnings.insert(0, Notice("degenerate_capture", message))
    return profile


def profile_from_metrics(counters: CounterSet) -> Profile | None:
    """Nsight's stall reasons for a whole kernel, where there is no source page."""
    found = ((names.STALL_METRIC.fullmatch(name), value) for name, value in counters.values.items())
    by_class = {names.stall_reason(metric[1]): value for metric, value in found if metric and value}
    if not by_class:
        return None
    first = counters.chosen[0]
    message = f"This export has stalls for the whole kernel only. For instructions, export: {NCU_SOURCE_PAGE}"
    warnings = [Notice("no_instructions", message)]
    unlisted = counters.values.get(names.CYCLES_PER_ISSUE, 0) - sum(by_class.values())
    if names.ISSUING not in by_class:
        by_class |= {names.UNLISTED: unlisted} if unlisted > 0 else {}
        rest = "the rest is under `other`" if unlisted > 0 else "shares are of those alone"
        message = f"The export names only some stall reasons; {rest}. The raw page of --set full has all."
        warnings.append(Notice("partial_stalls", message))
    return Profile(
        first.kernel, "nvidia", "nsight_metrics", "cycles_per_issue", first.origin, [], by_class,
        dispatch=counters.dispatch, warnings=warnings,
    )  # fmt: skip


def _from_folders(bundle: Bundle, pick: Pick) -> Profile:
    folders = bundle.folders
    if pick.tag is not None and not (folders := [folder for folder in folders if folder.tag == pick.tag]):
        raise not_among("tag", pick.tag, (folder.tag for folder in bundle.folders))
    if pick.dispatch is not None:
        ids = [folder.dispatch for folder in folders]
        if not (folders := [folder for folder in folders if folder.dispatch == pick.dispatch]):
            raise not_among("dispatch", pick.dispatch, ids)
    # Empty shells come last. Among the rest, `big` is the realistic problem, and more waves are more evidence.
    waves = {folder: len(wave_files(folder.path)) for folder in folders}
    ranked = sorted(folders, key=lambda folder: (not waves[folder], folder.tag != "big", -waves[folder]))
    folder, listing, kernel = _first_with_kernel(bundle, ranked, pick)
    profile = read_dispatch_folder(folder.path, listing, kernel, bundle.access)
    profile.tag, profile.dispatch = folder.tag, folder.dispatch
    if others := [_label(other) for other in ranked if other != folder and waves[other]]:
        message = f"This is {_label(folder)}. tag, dispatch or kernel picks another: {listed(others)}."
        profile.warnings.append(Notice("several_captures", message))
    return profile


def _first_with_kernel(bundle: Bundle, ranked: list[DispatchFolder], pick: Pick) -> tuple[DispatchFolder, Listing, str]:
    holders: dict[str, tuple[DispatchFolder, Listing]] = {}
    for folder in ranked:
        listing = read_listing(folder.path, bundle.access)
        for function in listing.functions:
            holders.setdefault(function.name, (folder, listing))
        if holders and pick.kernel is None:
            break
    if not holders:
        raise TraceLensError(
            "empty_att",
            f"The capture in {bundle.path} has no waves. Likely causes: the grid is too small to reach the traced CU "
            "(use a larger problem, --att-target-cu or --att-shader-engine-mask); --kernel-include-regex or "
            "--kernel-iteration-range matched no launch; or the trace decoder is missing (--att-library-path).",
        )
    kernel = pick.kernels(holders)[0]
    return *holders[kernel], kernel


def _label(folder: DispatchFolder) -> str:
    dispatch = folder.path.name if folder.dispatch is None else f"dispatch {folder.dispatch}"
    return f"{dispatch} (tag {folder.tag})" if folder.tag else dispatch


def _from_sheets(bundle: Bundle, pick: Pick) -> Profile:
    profiles = [profile for sheet in bundle.of_kind("nsight_source") for profile in read_source_page(sheet)]
    for sheet in bundle.of_kind("pc_samples"):
        profiles += read_pc_samples(sheet, {each.id: each.kernel for each in traced_dispatches(bundle, sheet.path)})
    if not (profiles := [profile for profile in profiles if _samples(profile)]):
        raise TraceLensError(
            "empty_att",
            f"{bundle.path} has no samples. The kernel may be shorter than the sampling interval, or ncu ran without "
            "the SourceCounters section (--set full has it).",
        )
    kernels = pick.kernels(profile.kernel for profile in profiles)
    matching = [profile for profile in profiles if profile.kernel in kernels]
    if pick.dispatch is not None:
        ids = [profile.dispatch for profile in matching]
        if not (matching := [profile for profile in matching if profile.dispatch == pick.dispatch]):
            raise not_among("dispatch", pick.dispatch, ids)
    chosen = max(matching, key=lambda profile: (_samples(profile), bool(profile.source_text)))
    if others := list(dict.fromkeys(_name(profile) for profile in matching if _name(profile) != _name(chosen))):
        message = f"This is the launch with the most samples. kernel or dispatch picks another: {listed(others)}."
        chosen.warnings.append(Notice("several_captures", message))
    return chosen


def _samples(profile: Profile) -> int:
    return sum(instruction.latency for instruction in profile.instructions)


def _name(profile: Profile) -> str:
    kernel = shorten(profile.kernel, 45)
    return kernel if profile.dispatch is None else f"dispatch {profile.dispatch}, {kernel}"
