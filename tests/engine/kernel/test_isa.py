import pytest

from tracelens_mcp.engine.kernel.isa import access_bytes, amd_class, matrix_flops, registers_used
from tracelens_mcp.engine.kernel.records import Instruction
from tracelens_mcp.engine.kernel.waits import replay_counters


def instruction(text, line=0):
    return Instruction(line, text, amd_class(text), "", None, 1, 4, 0)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("s_waitcnt vmcnt(0) lgkmcnt(0)", "vmcnt"),
        ("s_wait_dscnt 0x0", "lgkmcnt"),
        ("s_waitcnt expcnt(0)", "expcnt"),
        ("s_waitcnt 0", "waitcnt"),
        ("s_buffer_load_dword s0, s[4:7], 0x0", "smem"),
        ("v_fma_f32 v0, v1, v2, v3", "valu"),
        ("v_smfmac_f32_16x16x32_f16 a[0:3], v[0:1], v[2:5], v6", "mfma"),
        ("global_atomic_add v0, v1, s[0:1]", "other"),
        ("s_endpgm", "salu"),
        ("", "other"),
    ],
)
def test_classes_go_by_the_mnemonic(text, kind):
    assert amd_class(text) == kind


def test_registers_bytes_and_flops_come_from_the_text():
    mfma = instruction("v_mfma_f32_32x32x1_2b_f32 a[0:31], v7, v[10:11], a[0:31]")
    assert (registers_used([mfma]), matrix_flops(mfma)) == ((12, 32), 2 * 32 * 32 * 2)
    loads = ("buffer_load_dwordx3", "global_load_b128", "flat_load_dword", "global_load_short_d16", "buffer_load_ubyte")
    assert [access_bytes(instruction(text)) for text in loads] == [12, 16, 4, 2, 1]


def test_a_wait_retires_the_oldest_so_a_producer_can_follow_it_in_a_loop():
    texts = ("global_load_dword v0", "global_load_dword v1", "s_waitcnt vmcnt(1)", "global_load_dword v2")
    first, second, wait, later = (instruction(text, line) for line, text in enumerate(texts, 1))
    assert replay_counters([first, second, wait, later]) == {3: {1}}
    assert replay_counters([first, second, wait, later, wait, later, wait]) == {3: {1, 2, 4}}
