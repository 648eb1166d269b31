import threading

import pytest

from tracelens_mcp.engine.runtime import threads
from tracelens_mcp.engine.runtime.progress import Cancelled, Watcher, check_cancelled, watched_by


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 2)


def test_both_sides_run_at_once():
    meeting = threading.Barrier(2, timeout=30)

    first, second = threads.side_by_side(lambda: (meeting.wait(), "first"), lambda: (meeting.wait(), "second"))

    assert (first[1], second[1]) == ("first", "second")


def test_a_cancel_reaches_the_other_side():
    watcher = Watcher()
    watcher.cancelled.set()

    with watched_by(watcher), pytest.raises(Cancelled):
        threads.side_by_side(list, check_cancelled)


def test_steps_ahead_run_in_turn_while_the_block_does():
    done, finished = [], threading.Event()

    with threads.working_ahead(lambda: done.append(1), lambda: done.append(2), finished.set):
        assert finished.wait(30)

    assert done == [1, 2]


def test_an_error_ahead_stays_on_its_thread():
    done, failing = [], threading.Event()

    def fail():
        failing.set()
        raise ValueError

    with threads.working_ahead(fail, lambda: done.append(1)):
        assert failing.wait(30)

    assert done == []


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_the_halves_of_a_map_come_back_in_order(count):
    assert threads.map_in_halves(str, range(count)) == list("01234"[:count])
