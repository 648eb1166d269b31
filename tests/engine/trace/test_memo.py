from types import SimpleNamespace

from tracelens_mcp.engine.trace.memo import memoised


def test_a_memo_that_is_dropped_meanwhile_stays_empty_and_the_result_still_comes():
    @memoised
    def evicted_while_working(owner):
        owner.memo = {}
        return 7

    owner = SimpleNamespace(memo={})

    assert (evicted_while_working(owner), owner.memo) == (7, {})
