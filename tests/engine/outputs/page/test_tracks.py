from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tracelens_mcp.engine.outputs.page import tracks
from tracelens_mcp.engine.outputs.page.content import Region

PERIODS = st.tuples(st.integers(0, 30), st.integers(0, 6))


@given(st.lists(PERIODS, max_size=40), PERIODS, st.integers(1, 6), st.sampled_from([1, 4, 100]))
def test_a_region_keeps_the_events_longer_than_the_first_without_room(events, period, most, block_events):
    start, length = np.array(events, np.int64).reshape(-1, 2).T
    region = Region(period[0], period[0] + 5 * period[1], "", most)
    inside = [begin <= region.end_ns and begin + own >= region.start_ns for begin, own in events]
    lengths = sorted(length[inside].tolist(), reverse=True)
    shortest = lengths[most] + 1 if len(lengths) > most else 0

    with mock.patch.object(tracks, "_BLOCK_EVENTS", block_events):
        thinned = tracks.thin(start, start + length, [region])

    assert thinned.shortest_ns == [shortest]
    assert thinned.kept.tolist() == [is_in and own >= shortest for is_in, own in zip(inside, length, strict=True)]
