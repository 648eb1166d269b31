"""Which GPU's peaks a view is measured against."""

import numpy as np

from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.hardware.arch import Arch
from tracelens_mcp.engine.hardware.catalog import recognise
from tracelens_mcp.engine.results.base import Vendor
from tracelens_mcp.engine.text import shorten
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.tables import HostKind
from tracelens_mcp.engine.trace.view import View

_VENDOR_BY_WARP_SIZE: dict[int | None, Vendor] = {64: "amd", 32: "nvidia"}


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


def vendor_of(view: View, arch: Arch | None) -> Vendor | None:
    """Often known where the model is not."""
    return (arch.vendor if arch else None) or _recorded_vendor(view)


@memoised
def _recorded_vendor(view: View) -> Vendor | None:
    """The warp size comes last, as a Radeon has NVIDIA's."""
    trace, device = view.trace, view.device
    calls = [trace.names[name] for name in np.unique(trace.host.name[trace.host.kind == HostKind.API]).tolist()]
    if trace.metadata.format.startswith("rocp") or any(call.startswith("hip") for call in calls):
        return "amd"
    by_warp_size = _VENDOR_BY_WARP_SIZE.get(device.warp_size if device else None)
    return by_warp_size or ("nvidia" if any(call.startswith("cu") for call in calls) else None)
