import dataclasses

import pytest

from benchmarks.writers import WRITERS
from benchmarks.writers.run import T0, Call, Run
from tests.engine.readers.loaded import SMALL_RUN


@pytest.mark.parametrize("name", ["rocpd", "rocprofv3-csv"])
def test_a_launcher_with_no_gpu_work_is_not_rank_zero(ask, tmp_path, name):
    WRITERS[name](tmp_path, Run(pid=6, calls=[Call("hipGetDeviceCount", T0, T0 + 5, 1)]))
    for pid in (70, 80):
        WRITERS[name](tmp_path, dataclasses.replace(SMALL_RUN, pid=pid))
    assert ask("load_trace", path=tmp_path).result.ranks == [0, 1]
    assert ask("timeline_breakdown", trace=tmp_path).result.computation_us == 1.25
