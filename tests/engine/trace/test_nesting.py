from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tracelens_mcp.engine.trace.nesting import SpanLayer, innermost, parents, tree_order
from tracelens_mcp.engine.trace.tables import HostKind, HostSpans


def in_tree_order(rows):
    thread, start, length, kind = np.array(rows, np.int64).reshape(-1, 4).T
    host = HostSpans.of(thread=thread, start=start, end=start + length, kind=kind)
    return host.take(tree_order(host))


SPANS = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 20), st.integers(0, 20), st.integers(0, 4)), max_size=30)


@given(SPANS, st.sampled_from([1, 3, 100]))
def test_the_parent_is_the_last_earlier_span_that_covers_a_span(rows, block_spans):
    host = in_tree_order(rows)

    def covers(outer, inner):
        same_thread = host.thread[outer] == host.thread[inner]
        return same_thread and host.start[outer] <= host.start[inner] and host.end[outer] >= host.end[inner]

    expected = [max((outer for outer in range(row) if covers(outer, row)), default=-1) for row in range(len(host))]
    with mock.patch("tracelens_mcp.engine.trace.nesting._BLOCK_SPANS", block_spans):
        assert parents(host.thread, host.end).tolist() == expected


@given(SPANS, st.lists(st.tuples(st.integers(-1, 2), st.integers(0, 30), st.integers(0, 9)), max_size=9))
def test_the_innermost_span_is_the_last_that_covers_an_interval(rows, intervals):
    host = in_tree_order(rows)
    host = host.replace(parent=parents(host.thread, host.end))
    thread, start, length = np.array(intervals, np.int64).reshape(-1, 3).T

    def last_covering(chosen):
        covers = (host.thread == thread[:, None]) & (host.start <= start[:, None]) & chosen
        covers &= host.end >= (start + length)[:, None]
        return [max(np.flatnonzero(row), default=-1) for row in covers]

    is_op = host.kind == HostKind.OP
    assert innermost(host, thread, start, start + length).tolist() == last_covering(True)
    assert SpanLayer(host, is_op).enclosing(thread, start, start + length).tolist() == last_covering(is_op)


def test_an_annotation_is_found_past_a_frame_that_crosses_its_end():
    host = in_tree_order([(0, 0, 100, HostKind.ANNOTATION), (0, 90, 30, HostKind.FRAME), (0, 92, 3, HostKind.OP)])

    assert parents(host.thread, host.end).tolist() == [-1, -1, 1]
    assert SpanLayer(host, host.kind == HostKind.ANNOTATION).around(np.array([2, -1])).tolist() == [0, -1]


def test_going_outwards_ends_with_the_outermost_span_of_the_deepest_row():
    host = in_tree_order([(0, 0, 9, HostKind.MODULE), (0, 1, 7, HostKind.FRAME), (0, 2, 5, HostKind.MODULE)])
    modules = SpanLayer(host, host.kind == HostKind.MODULE)

    assert [level.tolist() for level in modules.outwards(np.array([2, -1, 0]))] == [[2, -1, 0], [0, -1, -1]]
