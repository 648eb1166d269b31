import random
import re

import pytest

from tests.engine.costs.calls import BF16, BYTE, LONG, call, cost, t, work
from tracelens_mcp.engine.costs import registry
from tracelens_mcp.engine.costs.categories import category_of
from tracelens_mcp.engine.costs.model import Cost
from tracelens_mcp.engine.costs.registry import generic_cost
from tracelens_mcp.engine.runtime.errors import TraceLensError


@pytest.fixture
def private_registry(monkeypatch):
    registry.model_for(call("load the built-in models"))
    monkeypatch.setattr(registry, "_by_name", dict(registry._by_name))
    monkeypatch.setattr(registry, "_by_pattern", list(registry._by_pattern))
    registry._load_all.cache_clear()
    yield
    registry._named_model.cache_clear()
    registry._any_pattern.cache_clear()


def test_a_user_can_model_their_own_op(private_registry):
    assert cost("mine::scan_v2", t(10)) is None
    registry.register_cost_model(
        re.compile(r"mine::scan_v\d"),
        lambda _, operands: Cost(7, operands.tensor(0).bytes, None, "scan"),
        category="ssm_fwd",
    )
    assert work("mine::scan_v2", t(10)) == (7, 20)
    assert category_of(call("mine::scan_v2"), "kernel") == "ssm_fwd"


@pytest.mark.parametrize("pattern", [r"(?i)MINE::a_a", r"mine::(\w)_\1", r"mine::(?P<x>\w)_(?P=x)"])
def test_a_users_pattern_keeps_its_flags_and_groups_among_the_others(private_registry, pattern):
    registry.register_cost_model(re.compile(pattern), lambda *_: Cost(7, 8, None, "mine"))
    registry.register_cost_model(re.compile(r"(other)::op"), lambda *_: None)

    assert work("mine::a_a") == (7, 8)
    assert cost("mine::a_b") is None


def test_the_environment_names_a_module_of_models(private_registry, tmp_path, monkeypatch):
    source = (
        "from tracelens_mcp.engine.costs.registry import Cost, register_cost_model\n"
        "register_cost_model('mine::op', lambda call, operands: Cost(1, 2, None, 'mine'))\n"
    )
    (tmp_path / "site_cost_models.py").write_text(source, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(registry.MODULES_VARIABLE, "site_cost_models")
    assert work("mine::op") == (1, 2)


def test_an_installed_package_names_a_module_of_models(private_registry, tmp_path, monkeypatch):
    files = {
        "packaged_costs.py": "from tracelens_mcp import Cost, register_cost_model\n"
        "register_cost_model('packaged::op', lambda call, operands: Cost(3, 4, None, 'packaged'))\n",
        "packaged_costs-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: packaged-costs\nVersion: 1\n",
        "packaged_costs-1.dist-info/entry_points.txt": "[tracelens_mcp.cost_models]\nmine = packaged_costs\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    assert work("packaged::op") == (3, 4)


def test_a_module_that_does_not_import_is_named(private_registry, monkeypatch):
    monkeypatch.setenv(registry.MODULES_VARIABLE, "no_such_cost_models")
    with pytest.raises(TraceLensError, match="no_such_cost_models"):
        cost("aten::mm")


def test_the_generic_model_knows_only_bytes_and_keeps_off_matrix_kernels():
    found = registry.generic_cost(call("mine::shuffle", t(10), 3, t(5, dtype=LONG)))
    assert (found.flops, found.bytes, found.model) == (None, 60, "generic")
    assert registry.generic_cost(call("mine::layer", t(10), kernels=("Cijk_Ailk_Bljk",))) is None


def test_no_arguments_make_a_model_raise_or_go_negative(private_registry):
    rng = random.Random(0)
    pool = [
        None,
        0,
        -1,
        2,
        True,
        1e308,
        float("nan"),
        float("inf"),
        [],
        [0, 0],
        [2, 2],
        [-3],
        [t(2), t(0)],
        t(),
        t(0, 0),
    ]
    pool += [t(*[4] * rank, dtype=dtype) for rank in range(1, 6) for dtype in (BF16, LONG, BYTE, "unheard of")]
    patterned = (
        "triton_poi_fused_0 triton_tem_fused_mm_0 aiter::ck_moe_stage2 aiter::fmoe aiter::gemm_a8w8 _C::rms_norm"
    )
    patterned += " _C::rotary_embedding sglang::store_cache aten::avg_pool2d aten::scatter_ aten::_foreach_add_"
    for name in [*registry._by_name, *patterned.split()]:
        for _ in range(25):
            found = cost(name, *rng.choices(pool, k=rng.randrange(10)), kernels=("kernel<float>",))
            assert found is None or (found.bytes >= 0 and (found.flops or 0) >= 0)


def test_the_generic_model_counts_the_result_that_an_op_allocates():
    nested = call("aten::empty_strided", [10], [1], 6), call("aten::empty", [4096], 0)
    assert generic_cost(call("mylib::unknown", t(10), nested=nested)).bytes == 20 + 40
