"""Which GPU's peaks a view is measured against."""

from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.hardware.catalog import recognise
from tracelens_mcp.engine.text import shorten
from tracelens_mcp.engine.trace.view import View


def arch_for(view: View, given: Arch | None = None) -> tuple[Arch | None, list[Notice]]:
    """The user's choice, else the model recognised from the trace."""
    recognised = recognise(view.device) if view.device else None
    if (
        given
        and recognised
        and given.name != recognised.name
        and given.compute_units not in (None, recognised.compute_units)
    ):
        message = f"The trace was recorded on {recognised.name}, but efficiencies are against {given.name}, as asked."
        return given, [Notice("arch_mismatch", message)]
    if given or recognised or not view.device:
        return given or recognised, []
    problem = (
        f"The GPU {shorten(view.device.name, 60)!r} is not known" if view.device.name else "The trace names no GPU"
    )
    message = f"{problem}, so efficiencies are null. Pass `arch`: a bundled name such as MI300X, or an arch file."
    return None, [Notice("unknown_arch", message)]
