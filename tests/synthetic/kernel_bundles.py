"""Synthetic kernel captures, small enough to work out by hand."""

import csv
import json
from pathlib import Path

from benchmarks.writers.nsight import insert

LOOP = "/src/flydsl/gemm.py"

# text, source line, latency and stall of one execution. Lines 3 to 9 are a loop.
GEMM = [
    ("s_load_dwordx2 s[4:5], s[0:1], 0x0", 10, 4, 0),
    ("s_waitcnt lgkmcnt(0)", 10, 100, 100),
    ("buffer_load_dwordx4 v[0:3], v8, s[4:7], 0 offen", 20, 14, 10),
    ("ds_read_b128 v[4:7], v9", 21, 4, 0),
    ("s_waitcnt lgkmcnt(0)", 22, 20, 20),
    ("s_waitcnt vmcnt(0)", 22, 300, 300),
    ("v_mfma_f32_16x16x32_bf16 v[154:157], v[0:3], v[4:7], v[154:157]", 22, 16, 0),
    ("s_barrier", 23, 70, 70),
    ("s_cbranch_scc1 65530", 23, 4, 0),
    ("buffer_store_dwordx4 v[154:157], v8, s[4:7], 0 offen", 30, 4, 0),
    ("s_endpgm", 30, 36, 0),
]
TWO_TRIPS = [1, 2, *range(3, 10), *range(3, 10), 10, 11]


def write_csv(path, rows, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document), encoding="utf-8")


def thread_trace(folder, code=GEMM, paths=(TWO_TRIPS, TWO_TRIPS), *, kernel="gemm_0", file=LOOP, waits=None, span=None):
    """A dispatch folder with a wave for each path. All waves start together on one CU."""
    rows = [[f"; {kernel}", 0, 0, "", 1, 4096, 0, 0, 0, 0]]
    for line, (text, at, latency, stall) in enumerate(code, 1):
        hits = sum(path.count(line) for path in paths)
        source = f"{file}:{at}" if file else ""
        rows.append([text, 0, line, source, 1, 4096 + 4 * line, hits, hits * latency, hits * stall, 0])
    write_json(folder / "code.json", {"code": rows})
    events = []
    for slot, path in enumerate(paths):
        steps = [[0, 0, code[line - 1][3], code[line - 1][2], line] for line in path]
        end = span or sum(step[3] for step in steps)
        wave = {"begin": 0, "end": end, "instructions": steps, "waitcnt": waits}
        write_json(folder / f"se0_sm0_sl{slot}_wv0.json", {"wave": wave})
        events += [[0, 1, 0, slot, 1, 1], [end, 1, 0, slot, 0, 1]]
    write_json(folder / "occupancy.json", {"0": events, "dispatches": {"1": kernel}})
    return folder


def dispatch_folder(root, tag="big", dispatch=7):
    return Path(root, "att_viewer", tag, f"ui_output_agent_1_dispatch_{dispatch}")


def agents(path, gfx="gfx950", name="AMD Instinct MI350X", units=256):
    header = ["Node_Id", "Agent_Type", "Num_Xcc", "Cu_Count", "Name", "Product_Name"]
    return write_csv(path, [header, [0, "CPU", 1, 64, "EPYC", "EPYC"], [1, "GPU", 8, units, gfx, name]])


def bundle(root, *, lds=16384, grid=256 * 2048, **trace):
    """A published bundle: one thread trace, the GPU, and the launch from another run."""
    thread_trace(dispatch_folder(root), **trace)
    agents(root / "compute_viewer" / "big_agent_info.csv")
    header = ["Kind", "Dispatch_Id", "Kernel_Name", "LDS_Block_Size", "Workgroup_Size", "Grid_Size"]
    launch = ["KERNEL_DISPATCH", 3, trace.get("kernel", "gemm_0"), lds, 256, grid]
    write_csv(root / "compute_viewer" / "discover_kernel_trace.csv", [header, launch])
    return root


def counter_pass(path, *dispatches):
    """Each dispatch is a dict of counters, and may set id, kernel, ns, grid, vgprs, agprs, lds and scratch."""
    header = "Dispatch_Id Kernel_Name Grid_Size Workgroup_Size LDS_Block_Size Scratch_Size VGPR_Count Accum_VGPR_Count"
    rows = [[*header.split(), "Counter_Name", "Counter_Value", "Start_Timestamp", "End_Timestamp"]]
    for place, given in enumerate(dispatches, 1):
        own = {"id": place, "kernel": "copy(float*)", "grid": 2**20, "lds": 0, "scratch": 0, "vgprs": 8, "ns": 1000}
        own |= given
        launch = [
            own["id"],
            own["kernel"],
            own["grid"],
            256,
            own["lds"],
            own["scratch"],
            own["vgprs"],
            own.get("agprs", 0),
        ]
        rows += [[*launch, name, value, 2**60, 2**60 + own["ns"]] for name, value in own.items() if name[0].isupper()]
    return write_csv(path, rows)


def counter_database(folder, counters, event=3):
    """A rocpd file with one dispatch, whose event is 3. Each counter has a value for each of its instances."""
    sizes = " ".join(f"{size}_size_{axis}" for size in ("grid", "workgroup") for axis in "xyz")
    tables = {
        "info_agent": (
            "id type type_index product_name name extdata",
            [(2, "GPU", 0, "AMD Instinct MI300X", "gfx942", '{"cu_count": 304, "num_xcc": 8}')],
        ),
        "info_kernel_symbol": ("id display_name arch_vgpr_count accum_vgpr_count", [(1, "_Z4copyPf.kd", 60, 4)]),
        "kernel_dispatch": (
            f"event_id dispatch_id kernel_id agent_id pid start end group_segment_size {sizes}",
            [(3, 5, 1, 2, 7, 1000, 3000, 32768, 512, 2, 1, 256, 1, 1)],
        ),
        "info_pmc": ("id name", enumerate(counters)),
        "pmc_event": (
            "event_id pmc_id value",
            [(event, pmc, value) for pmc, values in enumerate(counters.values()) for value in values],
        ),
    }
    for table, (columns, rows) in tables.items():
        insert(folder / "7_results.db", f"rocpd_{table}_0000", columns, rows)
    return folder / "7_results.db"


_NSIGHT_LAUNCH = ["ID", "Process ID", "Kernel Name", "Block Size", "Grid Size", "CC"]


def nsight_raw(path, metrics, kernels=("void scale<4>(float *)",)):
    """`metrics` maps a name to its unit and then a value for each kernel."""
    rows = [[*_NSIGHT_LAUNCH, *metrics], [""] * 6 + [column[0] for column in metrics.values()]]
    for place, kernel in enumerate(kernels):
        rows.append([place, 9, kernel, "(32, 8, 1)", "(1024, 1, 1)", "9.0", *(c[place + 1] for c in metrics.values())])
    return write_csv(path, rows, quoting=csv.QUOTE_ALL)


def nsight_details(path, metrics, rules=()):
    launch = [0, 9, "void scale<4>(float *)", "(32, 8, 1)", "(1024, 1, 1)", "9.0"]
    columns = ["Metric Name", "Metric Unit", "Metric Value", "Rule Name", "Rule Description", "Estimated Speedup"]
    rows = [["==PROF== Connected to process 9"], ["the program's output"], _NSIGHT_LAUNCH + columns]
    rows += [[*launch, *metric] for metric in metrics] + [[*launch, "", "", "", *rule] for rule in rules]
    return write_csv(path, rows)


def nsight_source(path, *, with_lines=False, copies=1):
    """100 samples: 30 queue at the load, 60 wait for it, 6 issue, and 4 have a reason that is not listed."""
    columns = ["# Samples", "Instructions Executed", "stall_lg", "stall_long_sb", "stall_selected"]
    columns += ["stall_lg (Not Issued)", "L2 Theoretical Sectors Global", "L2 Theoretical Sectors Global Excessive"]
    sass = [
        ["0x100", "  LDG.E.64 R4, [R2.64]", 32, 8, 30, 0, 2, 25, 80, 60],
        ["0x110", "  IADD3 R0, R0, 0x1, RZ", 2, 8, 0, 0, 2, 0, 0, 0],
        ["0x120", "@P0 FMUL R6, R5, R0", 66, 8, 0, 60, 2, 0, 0, 0],
    ]
    name = "void scale<(int)4>(float *)"
    rows = [["Kernel Name", name], ["Address", "Source", *columns], *sass]
    if with_lines:
        rows = [["File Path", "/src/scale.cu"], ["Function Name", name]]
        rows += [["Line No", "Source", "Address", "Source", *columns]]
        rows += [[4, "x = in[i];", "-", "-", 32], ["", "", *sass[0]], ["", "", *sass[0]]]
        rows += [[5, "x *= i;", "-", "-", 68], ["", "", *sass[1]], ["", "", *sass[2]]]
    return write_csv(path, rows * copies)


def codes(result):
    return {notice.code for notice in result.warnings}
