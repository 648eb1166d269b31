from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tracelens_mcp.engine.trace.arrays import Groups, Ragged, as_slice, consecutive, first_match, occurrence
from tracelens_mcp.engine.trace.tables import interned

keys = st.one_of(st.integers(-2, 3), st.sampled_from([2**62, -(2**62)]))


@given(st.lists(st.tuples(keys, keys, st.integers(0, 2**55))))
def test_groups_agree_with_a_dictionary(rows):
    first, second, weight = np.array(rows, np.int64).reshape(-1, 3).T
    expected = Counter()
    for a, b, value in rows:
        expected[a, b] += value

    groups = Groups.by(first, second)

    assert [rows[row][:2] for row in groups.first] == sorted(expected)
    assert groups.sum(weight).tolist() == [expected[key] for key in sorted(expected)]
    assert [list(each) for each in groups.members()] == [
        [at for at, row in enumerate(rows) if row[:2] == key] for key in sorted(expected)
    ]


def test_the_heaviest_value_goes_by_its_sum_and_not_its_largest_row():
    groups = Groups.by(np.array([0, 0, 0, 1]))
    assert groups.heaviest(np.array([7, 8, 8, 9]), np.array([5, 3, 3, 1])).tolist() == [1, 3]
    assert groups.count_distinct(np.array([7, 8, 8, 9])).tolist() == [2, 1]


def test_matching_and_counting_repeats():
    assert first_match(np.array([5, 3, 5]), np.array([5, 4, 3, 9])).tolist() == [0, -1, 1, -1]
    assert occurrence(np.array([5, 3, 5, 5])).tolist() == [0, 0, 1, 2]


def test_reordered_groups_keep_their_rows():
    groups = Groups.by(np.array([5, 7, 5, 6])).reordered(np.array([2, 0, 1]))
    assert [list(each) for each in groups.members()] == [[1], [0, 2], [3]]
    assert groups.first.tolist() == [1, 0, 3]


def test_ragged_lists_keep_their_order_and_can_be_joined_in_any():
    lists = Ragged.of(np.array([10, 20, 30, 40]), np.array([2, 0, 2, 0]), 3)
    assert [lists[index].tolist() for index in range(3)] == [[20, 40], [], [10, 30]]
    assert lists.joined(np.array([2, 1, 0])).tolist() == [10, 30, 20, 40]


def test_an_empty_list_has_no_maximum_and_takes_none_from_its_neighbour():
    lists = Ragged.of(np.array([0, 1, 2]), np.array([1, 1, 3]), 5)

    assert lists.maxima(np.array([-4.0, -2.0, 9.0]), 0).tolist() == [0, -2, 0, 9, 0]


def test_ranges_are_listed_one_after_another():
    assert consecutive(np.array([7, 3, 0]), np.array([9, 3, 1])).tolist() == [7, 8, 0]


@given(st.sets(st.integers(0, 5)))
def test_a_slice_selects_what_its_positions_do(chosen):
    positions = np.array(sorted(chosen), np.int64)

    assert np.arange(6)[as_slice(positions)].tolist() == sorted(chosen)


@given(st.lists(st.integers(-3, 3)))  # -1 and -2 have the same hash
def test_values_are_interned_in_the_order_first_seen(values):
    codes, pool = interned(values)

    assert pool == list(dict.fromkeys(values))
    assert [pool[code] for code in codes] == values
