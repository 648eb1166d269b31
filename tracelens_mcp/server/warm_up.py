"""The engine's imports, made while the user is still typing the first question."""

import functools
import importlib
import threading

MODULES = ("numpy", "msgspec", "pyarrow.parquet")
DELAY_S = 0.3  # lets the client finish its opening requests

_lock = threading.Lock()


def warm_up() -> None:
    """Every call waits for this: two threads that import one package at once can see it half made."""
    with _lock:
        for name in MODULES:
            importlib.import_module(name)


@functools.cache
def warm_up_soon() -> None:
    timer = threading.Timer(DELAY_S, warm_up)
    timer.daemon = True
    timer.start()
