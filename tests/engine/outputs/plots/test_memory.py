import numpy as np

from tracelens_mcp.engine.analyses.shared.memory_use import MemoryCurve
from tracelens_mcp.engine.outputs.plots.memory import outline


def test_the_outline_keeps_each_pixel_columns_peak_and_its_last_point():
    time_ns = np.array([0, 1, 2, 3, 4, 500_000, 500_001, 500_002, 1_000_000])
    allocated = np.array([1, 2, 9, 3, 4, 5, 8, 7, 6])

    assert outline(MemoryCurve(time_ns, allocated, allocated)).tolist() == [0, 2, 4, 6, 7, 8]
