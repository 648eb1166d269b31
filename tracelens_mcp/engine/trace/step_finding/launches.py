"""Lists what a program did, in the order in which its host asked for it. Steps are cut from this sequence."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracelens_mcp.engine.catalogue.ops import BACKWARD_NODE
from tracelens_mcp.engine.catalogue.spans import is_in_profiler_file, is_source_frame
from tracelens_mcp.engine.catalogue.steps import LOOKUP_OP, Role, is_wait, is_wait_frame, role_of_kernel, role_of_op
from tracelens_mcp.engine.trace.arrays import distinct, named
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, Table, column, lookup
from tracelens_mcp.engine.trace.nesting import SpanLayer, outermost
from tracelens_mcp.engine.trace.tables import CopyDirection, GpuKind, HostKind, Recording


@dataclass(frozen=True, eq=False)
class Launches(Table):
    """One row for each kernel, copy and wait, in the host's order. In a trace without GPU work, one for each op."""

    name: Ints = column(np.int32)
    start: Ints = column(np.int64)  # of its call on the host; where launches were not recorded, of the event
    end: Ints = column(np.int64)
    site: Ints = column(np.int32)  # that call's row of HostSpans
    work_ns: Ints = column(np.int64, absent=0)
    role: Ints = column(np.int16, absent=0)  # the Role flags that do not come from its name
    backward: Mask = column(np.bool_, absent=False)


class LaunchSequence:
    """A program's launches, and the role that each plays in a pass through a model."""

    def __init__(self, recording: Recording, launches: Launches) -> None:
        self.launches = launches
        self._recording = recording
        self._positions: dict[Role, Ints] = {}

    def __len__(self) -> int:
        return len(self.launches)

    def positions(self, roles: Role) -> Ints:
        """Find the launches that have any of these roles."""
        if roles not in self._positions:
            self._positions[roles] = np.flatnonzero(self._roles & int(roles))
        return self._positions[roles]

    def count(self, roles: Role, first: Ints, stop: Ints) -> Ints:
        """Count the launches with any of these roles in each stretch of the sequence."""
        return np.searchsorted(self.positions(roles), stop) - np.searchsorted(self.positions(roles), first)

    @cached_property
    def first_kernel(self) -> int:
        """The position of the first launch that is neither an upload nor a wait."""
        return int(np.argmin(self.launches.role & int(Role.UPLOAD | Role.WAIT) > 0))

    @cached_property
    def _roles(self) -> Ints:
        """Work out the roles. That classifies every name, so it waits until a role is asked for."""
        launches, names = self.launches, self._recording.names
        role_of = role_of_kernel if len(self._recording.gpu) else role_of_op
        by_name, used = np.zeros(len(names), np.int16), distinct(launches.name)
        by_name[used] = [role_of(names[name]) for name in used.tolist()]
        roles: Ints = launches.role | by_name[launches.name]
        roles[launches.backward] &= ~int(Role.LOOKUP | Role.GATHER)
        model = np.flatnonzero(roles & int(Role.MODEL))
        roles[model[~launches.backward[model]]] |= int(Role.FORWARD)
        # Autograd's own nodes show no role on a CPU, so any backward work counts.
        passes = np.flatnonzero((roles & int(Role.FORWARD) > 0) | launches.backward)
        backward = launches.backward[passes]
        roles[passes[1:][backward[1:] & ~backward[:-1]]] |= int(Role.BACKWARD_PASS)
        return roles

    def edges(self, cuts: Ints) -> Ints:
        """Turn cuts in the sequence into times on the host.

        A step ends with the outermost span that holds its last launch and none of another step. So whatever the host
        does before a launch, such as loading a batch, counts for the step that needs it. The first step is given the
        usual time before its launch, as nothing says where it began.
        """
        launches, last = self.launches, cuts[1:] - 1
        ends_recording = cuts[-1] == len(self)
        next_start = np.append(launches.start, 0)[cuts[1:]]
        if ends_recording:  # the next step would have begun after the usual pause
            next_start[-1] = launches.end[-1] + np.median(np.maximum(next_start - launches.end[last], 0)[:-1])
        previous_start = np.append(NONE, launches.start[last[:-1]])
        end = self._outermost_end(last, previous_start, next_start)
        end[:-1] = np.minimum(end, next_start)[:-1]
        if not ends_recording:
            end[-1] = min(end[-1], next_start[-1] - 1)  # a step owns a launch at its very end
        first_start, usual_lead = launches.start[cuts[0]], int(np.median((next_start - end)[:-1]))
        earliest = min(launches.end[cuts[0] - 1], first_start) if cuts[0] else 0
        return np.append(max(first_start - usual_lead, earliest), end)

    def _outermost_end(self, positions: Ints, after: Ints, until: Ints) -> Ints:
        """Find the end of the outermost span around each of these launches that lies between two times."""
        host, end, site = self._recording.host, self.launches.end[positions], self.launches.site[positions]
        while (site >= 0).any():
            site = lookup(host.parent, site)
            site = np.where((lookup(host.start, site) > after) & (lookup(host.end, site) <= until), site, NONE)
            end = np.maximum(end, lookup(host.end, site))
        return end


def launch_sequence(recording: Recording) -> LaunchSequence:
    """List the work of the device with the most events, and the host's waits. Without GPU work, list the ops."""
    launches = _gpu_launches(recording) if len(recording.gpu) else _outermost_ops(recording)
    if (np.diff(launches.start) < 0).any():
        launches = launches.take(np.argsort(launches.start, kind="stable"))
    return LaunchSequence(recording, launches)


def records_launches(recording: Recording) -> bool:
    """Tell whether most GPU events have a place on the host. If not, their own times must stand in for it."""
    gpu = recording.gpu
    return bool(2 * np.count_nonzero(np.maximum(gpu.launch, gpu.op) >= 0) > np.count_nonzero(~gpu.early))


def _gpu_launches(recording: Recording) -> Launches:
    host, gpu, names = recording.host, recording.gpu, recording.names
    site = np.maximum(gpu.launch, gpu.op)
    linked = records_launches(recording)
    counted = ~gpu.early & (gpu.kind != GpuKind.MEMSET) & ((site >= 0) | (not linked))
    devices, counts = np.unique(gpu.device[counted & (gpu.kind == GpuKind.KERNEL)], return_counts=True)
    rows = np.flatnonzero(counted & np.isin(gpu.device, devices[np.argsort(-counts)[:1]]))
    site, direction = site[rows], gpu.direction[rows]

    role = np.where(gpu.in_graph[rows], int(Role.GRAPH), 0)
    role[direction == CopyDirection.HOST_TO_DEVICE] |= int(Role.UPLOAD)
    role[direction == CopyDirection.DEVICE_TO_HOST] |= int(Role.WAIT)
    is_lookup = host.kind == HostKind.OP
    is_lookup[is_lookup] = named(names, host.name[is_lookup], LOOKUP_OP.search)
    if is_lookup.any():
        role[SpanLayer(host, is_lookup).around(site) >= 0] |= int(Role.LOOKUP)
    work = Launches.of(
        name=gpu.name[rows],
        start=host.start[site] if linked else gpu.start[rows],
        end=host.end[site] if linked else gpu.end[rows],
        site=site if linked else NONE,
        work_ns=gpu.end[rows] - gpu.start[rows],
        role=role,
        backward=gpu.backward[rows],
    )
    if not linked:
        return work
    waits = _spans(recording, _waits(recording, distinct(host.thread[site])))
    return Launches.concat([work, waits.replace(role=int(Role.WAIT), work_ns=0)])


def _waits(recording: Recording, launching_threads: Ints) -> Ints:
    """Find the calls in which the program waits for the GPU. JAX waits on another thread than those that launch."""
    host, names = recording.host, recording.names
    calls = np.flatnonzero(host.kind == HostKind.API)
    calls = calls[named(names, host.name[calls], is_wait)]
    frames = np.flatnonzero(host.kind == HostKind.FRAME)
    waiting_frames = outermost(host, frames[named(names, host.name[frames], is_wait_frame)])
    return np.concatenate([calls[np.isin(host.thread[calls], launching_threads)], waiting_frames])


def _outermost_ops(recording: Recording) -> Launches:
    host = recording.host
    ops = SpanLayer(host, host.kind == HostKind.OP)
    rows = ops.rows[ops.parents() == NONE]
    return _spans(recording, rows).replace(backward=named(recording.names, host.name[rows], BACKWARD_NODE.search))


def _spans(recording: Recording, rows: Ints) -> Launches:
    start, end = recording.host.start[rows], recording.host.end[rows]
    return Launches.of(name=recording.host.name[rows], start=start, end=end, site=rows, work_ns=end - start)


def program_extent(recording: Recording) -> tuple[int, int]:
    """Find when the recorded program's work starts and ends on the host, for a trace without steps.

    A profiler that is part of the program records what the user put inside it, from its own start to its stop. One
    that watches a process from outside records its start-up too, so there only the launches count.
    """
    host, launches = recording.host, recording.gpu.launch[recording.gpu.launch >= 0]
    work = np.zeros(len(host), np.bool_)
    work[launches] = True
    if recording.metadata.capabilities.framework:
        is_ours = np.isin(host.thread, host.thread[launches]) if len(launches) else host.kind == HostKind.OP
        is_op_or_range = (host.kind == HostKind.OP) | (host.kind == HostKind.ANNOTATION)
        work |= is_ours & is_op_or_range & ~host.captured
    if not work.any():
        return 0, 0
    start, end = int(host.start[work].min()), int(host.end[work].max())
    if not recording.metadata.capabilities.framework:
        return start, end
    # The user's own frames count too, but for those that were open as the profiler started or stopped.
    reaches_out = (host.kind == HostKind.FRAME) & ~host.captured & ((host.start <= start) | (host.end >= end))
    frames = np.flatnonzero(reaches_out & np.isin(host.thread, host.thread[work]))
    profiler = host.take(frames[named(recording.names, host.name[frames], is_in_profiler_file)])
    started, stopped = profiler.end[profiler.end <= start], profiler.start[profiler.end >= end]
    own = host.take(frames[named(recording.names, host.name[frames], is_source_frame)])
    own = own.take(own.start >= started.max(initial=host.start[frames].min(initial=start) + 1))
    if len(stopped):
        end = int(own.end[own.end <= stopped.min()].max(initial=end))
    return int(own.start.min(initial=start)), end
