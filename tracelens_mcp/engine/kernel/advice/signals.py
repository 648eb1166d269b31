"""All that the rules may look at, whichever of it the capture has."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tracelens_mcp.engine.kernel.capture import Capture
from tracelens_mcp.engine.kernel.figures.amd import amd_figures
from tracelens_mcp.engine.kernel.figures.common import Figures, bound
from tracelens_mcp.engine.kernel.figures.nsight import nsight_figures
from tracelens_mcp.engine.kernel.isa import is_shuffle
from tracelens_mcp.engine.kernel.locations import location
from tracelens_mcp.engine.kernel.occupancy import occupancy
from tracelens_mcp.engine.kernel.records import Instruction, Profile
from tracelens_mcp.engine.results.capture import Language, Occupancy
from tracelens_mcp.engine.results.counters import KernelRoofline


@dataclass(frozen=True)
class Signals:
    capture: Capture
    figures: Figures
    roofline: KernelRoofline
    occupancy: Occupancy
    languages: tuple[Language, ...]
    """Those that the kernel may be written in."""

    @property
    def instructions(self) -> list[Instruction]:
        return self.capture.profile.instructions if self.capture.profile else []

    @property
    def uses_matrix_cores(self) -> bool:
        compute = self.figures.compute
        return bool(compute.mfma_busy_pct or compute.mfma_inst_frac) or any(
            each.kind == "mfma" for each in self.instructions
        )

    def share(self, *classes: str) -> float:
        """The percentage of all stall in these classes."""
        by_class = self.capture.profile.by_class if self.capture.profile else {}
        return 100 * sum(by_class.get(name, 0) for name in classes) / (sum(by_class.values()) or 1)

    def stall(self, instruction: Instruction, name: str) -> int:
        """AMD classes are kinds of instruction; NVIDIA's are reasons, of which one instruction can have several."""
        if self.capture.vendor == "nvidia":
            return instruction.reasons.get(name, 0)
        return instruction.stall if instruction.kind == name else 0

    def share_where(self, name: str, applies: Callable[[Instruction], bool]) -> float:
        """The percentage of all stall that some instructions have in a class."""
        stalls = [(self.stall(instruction, name), instruction) for instruction in self.instructions]
        part = sum(stall for stall, instruction in stalls if stall and applies(instruction))
        return self.share(name) * part / (sum(stall for stall, _ in stalls) or 1)


def read_signals(capture: Capture, language: Language | None = None) -> Signals:
    figures = nsight_figures(capture) if capture.vendor == "nvidia" else amd_figures(capture)
    return Signals(
        capture, figures, bound(figures), occupancy(capture), (language,) if language else _languages(capture)
    )


def lgkmcnt_waits(profile: Profile) -> dict[str, list[Instruction]]:
    """The lgkmcnt waits by what they wait on: `lds`, `shuffle`, `smem`, `mixed` or `unknown`."""
    kinds = {each.code_line: "shuffle" if is_shuffle(each) else each.kind for each in profile.instructions}
    waits = defaultdict(list)
    for wait in profile.instructions:
        if wait.kind == "lgkmcnt" and wait.stall:
            on = {kinds[line] for line in profile.producers.get(wait.code_line, ())} & {"lds", "shuffle", "smem"}
            waits["mixed" if len(on) > 1 else next(iter(on), "unknown")].append(wait)
    return dict(waits)


def _languages(capture: Capture) -> tuple[Language, ...]:
    native: Language = "cuda" if capture.vendor == "nvidia" else "hip"
    sources = {instruction.source for instruction in capture.profile.instructions} if capture.profile else set()
    files = {location(source)[0].lower() for source in sources if source}
    python = " ".join(file for file in files if file.endswith(".py"))
    if "flydsl" in python:
        return ("flydsl",)
    if "triton" in python or capture.kernel.startswith("triton_") or (python and native == "cuda"):
        return ("triton",)
    if python:
        return ("triton", "flydsl")
    if files or "(" in capture.kernel:  # only C++ names carry their parameters
        return (native,)
    return ("triton", "cuda") if native == "cuda" else ("flydsl", "triton", "hip")
