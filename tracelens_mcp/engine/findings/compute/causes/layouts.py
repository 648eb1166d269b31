"""Kernels that only change a tensor's layout for a convolution."""

import re

from tracelens_mcp.engine.findings.compute.causes.settings import channels_last
from tracelens_mcp.engine.findings.compute.diagnosis import Diagnosis
from tracelens_mcp.engine.findings.compute.work import Work, function_name
from tracelens_mcp.engine.text import percent

CONVERSION_KERNELS = r"nchwToNhwc|nhwcToNchw|^batched_transpose|^transpose_(NCHW2|CNHW2)"
_NOTICEABLE = 0.05  # of the op's time


def conversions(work: Work) -> Diagnosis | None:
    kernel = next(filter(re.compile(CONVERSION_KERNELS).search, work.kernels), None)
    if kernel is None or work.sizes.get("layout") == "channels_last":
        return None
    share = work.share_of(CONVERSION_KERNELS)
    if share < _NOTICEABLE:
        return None
    extent = f"{percent(100 * share)} of that is kernels like {function_name(kernel)}, which convert"
    return Diagnosis(
        "layout conversions around convolutions",
        f"{extent if work.unit.call else 'It converts'} tensors between NCHW and NHWC.",
        f"{channels_last(work)}.",
        "The fast convolution kernels read channels last. Given channels first, the library transposes the input "
        "and the filter before every call, and the result after it.",
    )
