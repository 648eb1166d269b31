import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tracelens_mcp.engine.trace.intervals import Intervals

spans = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 15)), max_size=8)


def both_forms(pairs):
    start, length = np.array(pairs, np.int64).reshape(-1, 2).T
    return Intervals.union(start, start + length), {t for low, size in pairs for t in range(low, low + size)}


def instants(intervals):
    assert (intervals.start[1:] > intervals.end[:-1]).all()
    return {t for low, high in zip(intervals.start, intervals.end, strict=True) for t in range(low, high)}


@given(spans, spans)
def test_operations_agree_with_sets_of_instants(first, second):
    (a, a_set), (b, b_set) = both_forms(first), both_forms(second)

    assert a.total == len(a_set)
    assert instants(a | b) == a_set | b_set
    assert instants(a & b) == a_set & b_set
    assert instants(a - b) == a_set - b_set
    assert a.overlap(b.start, b.end).sum() == len(a_set & b_set)
