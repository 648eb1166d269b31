"""GPU memory over time."""

import numpy as np

from tracelens_mcp.engine.analyses.shared.memory_use import MemoryCurve
from tracelens_mcp.engine.outputs.plots.axis import Axis
from tracelens_mcp.engine.outputs.plots.canvas import OTHER, PALETTE, size_unit, time_unit
from tracelens_mcp.engine.outputs.plots.chart import Chart, Key, Point
from tracelens_mcp.engine.runtime.text import size
from tracelens_mcp.engine.trace.columns import Floats, Ints

_PIXEL_COLUMNS = 800  # about the width of the axes


def memory_png(curve: MemoryCurve) -> bytes:
    """Draw allocated and reserved memory, and mark the peak."""
    unit, unit_us = time_unit(int(curve.time_ns[-1] - curve.time_ns[0]) / 1000)
    peak = int(np.argmax(curve.allocated_bytes))
    top = int(max(curve.allocated_bytes[peak], curve.reserved_bytes.max(), 1))
    bytes_unit, scale = size_unit(top)
    shown, time = outline(curve), curve.time_ns / 1000 / unit_us
    has_reserved = curve.reserved_bytes.min() >= 0
    reserved = [Key("reserved", OTHER, "solid")] if has_reserved else []
    chart = Chart(
        f"GPU memory: {size(int(curve.allocated_bytes[peak]))} allocated at the peak",
        _time_axis(time[0], time[-1], unit),
        Axis.linear(0, 1.08 * top / scale, bytes_unit, most_steps=6),
        height=260,
        legend=[Key("allocated", PALETTE[0]), *reserved, Key("peak", mark="dot")],
    )
    allocated = [(time[0], 0), *_stairs(time[shown], curve.allocated_bytes[shown] / scale), (time[-1], 0)]
    chart.area(allocated, PALETTE[0])
    chart.line(allocated, PALETTE[0], width=0.7)  # or a spike that is narrower than a pixel would fade away
    if has_reserved:
        chart.line(_stairs(time[shown], curve.reserved_bytes[shown] / scale), OTHER, width=1.7)
    chart.dot((time[peak], curve.allocated_bytes[peak] / scale), 4.5, "black")
    return chart.png()


def _time_axis(start: float, end: float, unit: str) -> Axis:
    """Make an axis with room at both ends for a peak that lies there."""
    margin = 0.02 * (end - start or 1)
    return Axis.linear(start - margin, end + margin, f"time ({unit})")


def _stairs(time: Floats, values: Floats) -> list[Point]:
    """Return the corners of a line on which each value holds until the next."""
    return list(zip(np.repeat(time, 2)[1:].tolist(), np.repeat(values, 2)[:-1].tolist(), strict=True))


def outline(curve: MemoryCurve) -> Ints:
    """Return the highest and the last point of each pixel column, which is all that can be seen."""
    elapsed = curve.time_ns - curve.time_ns[0]
    column = (elapsed / max(int(elapsed[-1]), 1) * _PIXEL_COLUMNS).astype(np.int64)
    last = np.flatnonzero(np.append(np.diff(column) > 0, True))
    first, allocated = np.append(0, last[:-1] + 1), curve.allocated_bytes
    highest = np.flatnonzero(allocated == np.repeat(np.maximum.reduceat(allocated, first), last - first + 1))
    return np.union1d(np.append(0, last), highest[np.searchsorted(highest, last, side="right") - 1])
