"""Reads an export. Only the tables and columns named here are touched: others hold the environment."""

from collections.abc import Sequence
from pathlib import Path

from tracelens_mcp.engine.readers.assembly import Assembly
from tracelens_mcp.engine.readers.database import Database, open_database
from tracelens_mcp.engine.readers.nsight import FORMAT, gpu, host
from tracelens_mcp.engine.trace.tables import Device, Recording

_GPU_COLUMNS = "id cuDevice name:text smCount totalMemory computeMajor computeMinor threadsPerWarp clockRate"


def read(files: Sequence[Path]) -> list[Recording]:
    assembly = Assembly(FORMAT.name)
    with open_database(files[0]) as database:
        gpu.read_kernels(database, assembly)
        gpu.read_graphs(database, assembly)
        gpu.read_copies(database, assembly)
        gpu.read_syncs(database, assembly)
        host.HostReader(database, assembly).read()
        for (epoch_ns,) in database.rows("TARGET_INFO_SESSION_START_TIME", "utcEpochNs"):
            assembly.clock_origin_ns = epoch_ns or 0
        for pid, process in assembly.processes.items():
            process.devices = _devices(database, pid)
    return assembly.recordings()


def _devices(database: Database, process: int) -> list[Device]:
    """Events carry the process's own CUDA ordinal, which CUDA_VISIBLE_DEVICES changes."""
    mapping = database.rows("TARGET_INFO_CUDA_DEVICE", "pid gpuId cudaId")
    ordinals = {gpu_id: cuda_id for pid, gpu_id, cuda_id in mapping if pid == process & host.ID_MASK}
    devices = []
    for gpu_id, cu_device, name, sms, memory, major, minor, warp, hertz in database.rows(
        "TARGET_INFO_GPU", _GPU_COLUMNS
    ):
        default = gpu_id if cu_device is None else cu_device
        ordinal = ordinals.get(gpu_id) if ordinals else default
        if ordinal is not None and ordinal >= 0:
            capability = f"{major}.{minor or 0}" if major else None
            clock_mhz = hertz // 10**6 if hertz else None
            devices.append(Device(ordinal, name, sms or None, memory or None, capability, warp or None, clock_mhz))
    return devices
