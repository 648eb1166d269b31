"""Why a recurrent layer is slow: its time steps cannot run together."""

from tracelens_mcp.engine.findings.compute.causes.settings import half_precision
from tracelens_mcp.engine.findings.compute.diagnosis import Diagnose, Diagnosis
from tracelens_mcp.engine.findings.compute.work import Work
from tracelens_mcp.engine.text import duration, plural


def time_steps(work: Work) -> Diagnosis | None:
    if work.model != "rnn":
        return None
    sizes, kernels = work.sizes, round(work.kernels_per_call)
    shorter = f", and {half_precision(work)}" if sizes["dtype"] == "fp32" else ""
    return Diagnosis(
        "time steps that run one after another",
        f"It takes {plural(sizes['tokens'], 'token')} through {plural(sizes['layers'], 'layer')} of "
        f"{sizes['hidden']:,} in {plural(kernels, 'kernel')}, which average {duration(work.call_us / kernels)}.",
        f"give each time step more rows, with a larger batch or more and shorter sequences{shorter}.",
        "Each step multiplies only one row for each sequence by the recurrent weights, and reads them all again.",
    )


CAUSES: tuple[Diagnose, ...] = (time_steps,)
