"""PyTorch's own host spans around each collective. It runs on the CPU, so the kernels under them are synthetic."""

import json

import pytest

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]


def fsdp2(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor(model, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return model


@pytest.fixture
def recorded(tmp_path):
    """One step of rank 0 of 2, on a process group that sends nothing."""
    torch = pytest.importorskip("torch")
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def run(wrap):
        blocks = (torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)) for _ in range(2))
        model = wrap(torch.nn.Sequential(*blocks), init_device_mesh("cpu", (2,)))
        with torch.profiler.profile(record_shapes=True) as profiler:
            model(torch.randn(4, 8)).sum().backward()
        profiler.export_chrome_trace(str(tmp_path / "trace.json"))
        return with_kernels(tmp_path / "trace.json")

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield run
    torch.distributed.destroy_process_group()


def with_kernels(path):
    document = json.loads(path.read_bytes())
    calls = [event for event in document["traceEvents"] if event.get("name", "").startswith("c10d::")]
    for number, call in enumerate(calls, 1):
        launch = {**call, "cat": "cuda_runtime", "name": "cudaLaunchKernel", "dur": 0, "args": {"correlation": number}}
        launch["ts"] += call["dur"] / 2
        args = {"correlation": number, "device": 0, "stream": 7, "Collective name": call["name"], "Group size": 2}
        kernel = {**launch, "cat": "kernel", "name": "ncclDevKernel_Generic", "pid": 0, "tid": 7, "dur": 1}
        document["traceEvents"] += [launch, {**kernel, "args": args}]
    path.write_text(json.dumps(document), encoding="utf-8")
    return path


@pytest.mark.parametrize("wrap", [fsdp2, tensor])
def test_each_parallelism_is_recognised_by_what_calls_it(ask, recorded, wrap):
    (group,) = ask("collective_report", trace=recorded(wrap), view="groups").result.rows

    assert group.parallelism == wrap.__name__
    assert not group.basis.startswith("probably")


def test_fsdp_units_have_their_modules_names(ask, recorded):
    rows = ask("collective_report", trace=recorded(fsdp2), view="fsdp").result.rows

    assert {(row.unit, row.direction, row.collective) for row in rows} == {
        (unit, *call)
        for unit in "01"
        for call in (("forward", "all_gather"), ("backward", "all_gather"), ("backward", "reduce_scatter"))
    }
