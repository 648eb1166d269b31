"""The processor cores that work may use."""

import os
from contextvars import ContextVar

has_spare_core = ContextVar("has_spare_core", default=False)
"""Whether a reader may take a second process: its file is the only one being read, and there is a core for it."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
