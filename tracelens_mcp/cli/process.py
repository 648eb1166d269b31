"""Sets up the process of the `tracelens-mcp` program, before the imports that take most of its start-up."""

import gc
import io
import logging
import os
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

from tracelens_mcp.engine.loading.workspace import start_parser_for
from tracelens_mcp.engine.runtime.executor import Executor
from tracelens_mcp.engine.runtime.host import collect_hardly_ever, hold_little_freed_memory

KILLED_BY = 128  # plus the signal's number, as shells report it


def main() -> NoReturn:
    """Set the process up, run the command line, and exit with its status."""
    _prepare_streams()
    _prepare_log()
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores SIGHUP on purpose
            signal.signal(number, _unwind)
    collect_hardly_ever()
    hold_little_freed_memory()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads spin at numpy's import, and nothing here uses them
    words = sys.argv[1:]
    with closing(Executor()) as executor:
        for word in words:
            with suppress(OSError, ValueError):  # most words are not paths
                start_parser_for(Path(word), executor)

        from tracelens_mcp.cli.entry import run

        status = run(words, executor)
    gc.freeze()  # or the interpreter searches every object for cycles once more on its way out
    sys.exit(status)


def _unwind(number: int, frame: FrameType | None) -> NoReturn:
    """Leave through every `finally`, which stops the parser processes and removes partial files."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit(KILLED_BY + number)


def _prepare_streams() -> None:
    """Write UTF-8 to files and pipes, and never fail on a character that a terminal cannot show."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")


def _prepare_log() -> None:
    """Silence the log, so that no traceback reaches a terminal unasked. Serving turns it on."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    if not os.environ.get("TRACELENS_DEBUG"):
        logging.disable()
