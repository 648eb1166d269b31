import pytest

from tracelens_mcp.engine.analyses.gpu_model import vendor_of
from tracelens_mcp.engine.scope import Scope
from tracelens_mcp.synthetic import TraceBuilder


@pytest.mark.parametrize(("dialect", "vendor"), [("rocm", "amd"), ("cuda", "nvidia")])
def test_the_runtime_shows_the_vendor_of_an_unnamed_gpu(opened, dialect, vendor):
    builder = TraceBuilder(gpu=None, dialect=dialect)
    builder.kernel("k", 10)
    assert vendor_of(opened(builder).view(Scope()), None) == vendor
