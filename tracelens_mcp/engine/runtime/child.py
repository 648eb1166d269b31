"""The program that the executor's child processes run, and the messages that pass between them and their parent.

A child reads pickled calls from its standard input and answers them in order on its standard output. It exits the
moment that its input closes, so it never outlives its parent.
"""

import functools
import importlib
import os
import pickle
import queue
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import IO, Any, Literal, TypeVar

from tracelens_mcp.engine.runtime.errors import TraceLensError
from tracelens_mcp.engine.runtime.host import collect_rarely
from tracelens_mcp.engine.runtime.progress import POLL_S, Watcher, watched_by

T = TypeVar("T")

_SETTINGS_PREFIX = "TRACELENS_"
_LENGTH = struct.Struct("q")


def send_call(pipe: IO[bytes], function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """Send a call to a child, with this process's current settings, which may have changed since the child started."""
    settings = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS_PREFIX)}
    _send(pipe, (function, arguments, settings))


def receive_reply(pipe: IO[bytes]) -> tuple[Literal["progress", "done"], Any]:
    """Wait for a child's next reply: the share of its call that is done, or the outcome. EOFError if it has ended."""
    kind, payload = pickle.loads(_receive(pipe))
    return kind, payload


def outcome_of(work: Callable[[], T]) -> T | TraceLensError:
    """Run `work`, and return a failure instead of raising it, so that it can be sent to whoever asked."""
    try:
        return work()
    except TraceLensError as error:
        return error
    except MemoryError:
        return TraceLensError("too_large", "The trace does not fit in this machine's memory. Record fewer steps.")
    except Exception as error:
        traceback.print_exc()
        return TraceLensError(
            "internal",
            f"The parser failed with {type(error).__name__}, a fault in tracelens-mcp. "
            "Please report it with the log on standard error.",
        )


def main() -> None:
    """Import the modules named on the command line, then answer calls until the parent is gone."""
    collect_rarely()
    sys.setswitchinterval(0.0002)  # threads that only move bytes should not wait long for the decoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    replies = _Replies(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # a stray print must not land among the replies
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(sys.stdin.buffer, requests), daemon=True).start()
    for module in sys.argv[1:]:
        importlib.import_module(module)
    with watched_by(Watcher(replies.send_progress)):
        while True:
            replies.send("done", outcome_of(functools.partial(_run, requests.get())))


class _Replies:
    """The child's end of the reply pipe, which any of its threads may write to."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()
        self._progress_sent_at = -POLL_S

    def send(self, kind: Literal["progress", "done"], payload: Any) -> None:
        with self._lock:
            try:
                _send(self._pipe, (kind, payload))
            except OSError:
                os._exit(0)  # the parent is gone, and a normal exit would print the failure to flush

    def send_progress(self, share: float, message: str) -> None:
        """Send the share done, no more often than the parent looks at it. The parent has its own message."""
        now = time.monotonic()
        if now - self._progress_sent_at >= POLL_S or share >= 1:
            self._progress_sent_at = now
            self.send("progress", share)


def _listen(pipe: IO[bytes], requests: "queue.SimpleQueue[bytes]") -> None:
    try:
        while True:
            requests.put(_receive(pipe))
    finally:
        os._exit(0)  # the parent is gone, or done with this process


def _run(request: bytes) -> Any:
    function, arguments, settings = pickle.loads(request)
    for name in [name for name in os.environ if name.startswith(_SETTINGS_PREFIX)]:
        del os.environ[name]
    os.environ.update(settings)
    return function(*arguments)


def _send(pipe: IO[bytes], message: object) -> None:
    """Write a pickle after its length. Unpickling from the pipe itself would wait for the GIL at every frame."""
    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    pipe.write(_LENGTH.pack(len(content)))
    pipe.write(content)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    (length,) = _LENGTH.unpack(_read_exactly(pipe, _LENGTH.size))
    return _read_exactly(pipe, length)


def _read_exactly(pipe: IO[bytes], length: int) -> bytes:
    content = pipe.read(length)
    if len(content) < length:
        raise EOFError
    return content


if __name__ == "__main__":
    main()
