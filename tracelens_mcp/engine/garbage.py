"""The garbage collector's setting for processes that are ours alone."""

import gc


def collect_rarely() -> None:
    """At its default, the collector takes a fifth of the time of importing, and finds next to nothing."""
    gc.set_threshold(50_000, 5, 5)
