"""Where in the program each GPU event was launched, in terms that hold from one run to the next."""

import re

import numpy as np

from tracelens_mcp.engine.analyses.compare.run import BACKWARD, Place, Span, clipped
from tracelens_mcp.engine.analyses.workload.op_calls import costed_ops
from tracelens_mcp.engine.trace.arrays import Groups
from tracelens_mcp.engine.trace.columns import NONE, Ints, Mask, lookup
from tracelens_mcp.engine.trace.naming import BACKWARD_NODE_PREFIX, is_source_frame, module_class, named
from tracelens_mcp.engine.trace.nesting import Layer
from tracelens_mcp.engine.trace.tables import HostKind, Interner
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import View

MAX_LEVELS = 24  # of each of annotations, code and ops; the innermost are kept
_FRAME = re.compile(r"(?:.*[/\\])?(?P<file>.*)\((?P<line>-?\d+)\): (?P<function>.*)", re.DOTALL)
_MODULE_METHODS = ("forward", "__call__")


def places_of(view: View) -> tuple[list[Place], Ints]:
    """The distinct places, and each event's. A layer's repeats share one; backward work is under its module."""
    trace, gpu, kind = view.trace, view.gpu, view.trace.host.kind
    ops = own_ops(view)
    no_step = np.ones(len(kind), np.bool_)
    no_step[trace.steps.span] = False
    code = kind == HostKind.FRAME
    code[code] = named(trace.names, trace.host.name[code], lambda frame: _is_landmark(trace, frame))
    parts = [
        _chains(trace, no_step & (kind == HostKind.ANNOTATION), _outside(trace, gpu.annotation, ops)),
        _chains(trace, code | (kind == HostKind.MODULE), _outside(trace, np.maximum(gpu.module, gpu.source), ops)),
        ([(), (BACKWARD,)], gpu.backward.astype(np.int64)),
        _chains(trace, no_step & (kind == HostKind.OP), ops),
    ]
    groups, places = Groups.by(*(of_event for _, of_event in parts)), Interner[Place]()
    columns = [[chains[index] for index in of_event[groups.first].tolist()] for chains, of_event in parts]
    codes = np.array([places[sum(pieces, ())] for pieces in zip(*columns, strict=True)], np.int64)
    return list(places), codes[groups.of_row]


def own_ops(view: View) -> Ints:
    """Each event's op, unless that only replays a graph."""
    return np.where(costed_ops(view.trace).op[view.rows] >= 0, view.gpu.op, NONE)


def frame_parts(frame: str) -> tuple[str, int] | None:
    """A frame without its folder and line, which change from one checkout to the next; and the line."""
    found = _FRAME.fullmatch(frame)
    return (f"{found['file']}: {found['function']}", int(found["line"][:12])) if found else None


def _outside(trace: Trace, rows: Ints, ops: Ints) -> Ints:
    """Code that runs inside a custom op gives way to the op, so that all kernels of one call are at one place."""
    host = trace.host
    same_thread = lookup(host.thread, rows) == lookup(host.thread, ops)
    return np.where((ops >= 0) & (rows > ops) & same_thread, ops, rows)


def _is_landmark(trace: Trace, frame: str) -> bool:
    says_no_more = frame.rpartition(": ")[2] in _MODULE_METHODS and trace.has(HostKind.MODULE)
    return is_source_frame(frame) and not says_no_more


def _chains(trace: Trace, chosen: Mask, rows: Ints) -> tuple[list[Place], Ints]:
    """The distinct chains of chosen spans around these host rows, and each row's."""
    layer, host = Layer(trace.host, chosen), trace.host
    sites = Groups.by(rows)
    levels = [layer.around(rows[sites.first])]
    links = []
    while len(levels) <= MAX_LEVELS and (levels[-1] >= 0).any():
        outer = layer.parent_of(levels[-1])
        links.append(Groups.by(outer))
        levels.append(outer[links[-1].first])
    chains: list[Place] = [()]
    chain: Ints = np.zeros(len(levels.pop()), np.int64)
    for level, link in zip(reversed(levels), reversed(links), strict=True):
        outer, name, kind = chain[link.of_row], lookup(host.name, level), lookup(host.kind, level)
        alike, found = Groups.by(outer, name, kind), Interner[Place]()
        keys = zip(*(column[alike.first].tolist() for column in (outer, name, kind)), strict=True)
        codes = [found[_extended(chains[at], _span(trace.names[id_], of)) if id_ >= 0 else ()] for at, id_, of in keys]
        chains, chain = list(found), np.array(codes, np.int64)[alike.of_row]
    return chains, chain[sites.of_row]


def _extended(chain: Place, span: Span) -> Place:
    """Autocast and dispatch wrap an op in one of the same name."""
    return chain if chain[-1:] == (span,) else (*chain, span)


def _span(name: str, kind: int) -> Span:
    if kind == HostKind.MODULE:
        return "module", clipped(module_class(name))
    if kind == HostKind.FRAME:
        return "frame", clipped((frame_parts(name) or (name,))[0])
    if kind == HostKind.ANNOTATION:
        return "annotation", clipped(re.sub(r"(?<![A-Za-z\d])\d+", "N", name))
    return "op", clipped(name.removeprefix(BACKWARD_NODE_PREFIX))
