"""Runs functions in child processes: parsing a file, decoding a chunk of one, analysing a rank, running a query.

A child process keeps the server responsive, can be killed to cancel its call, and gives its memory back when it ends.
`multiprocessing` would import the user's script again in each child, and cannot stop one call.
"""

import contextlib
import functools
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from tracelens_mcp.engine.runtime import child
from tracelens_mcp.engine.runtime.errors import TraceLensError
from tracelens_mcp.engine.runtime.host import usable_cores
from tracelens_mcp.engine.runtime.progress import POLL_S, check_cancelled, report_progress
from tracelens_mcp.engine.runtime.scratch import sweep_scratch

T = TypeVar("T")

MAX_PROCESSES = 8  # by default; each may hold a whole trace, so memory would run out before a large machine's cores
IDLE_S = 5.0  # how long a process is kept for another call; a judgement between its memory and the cost of a restart
_SILENT_S = 0.6  # a call that has reported no progress by then is taken to report none; a process starts in less
_PIPELINE_BYTES = 2**20  # the size of a pipe that must hold a waiting call; Linux allows no more by default
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # glibc otherwise returns each chunk's memory to the system, and faults it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
    "MALLOC_ARENA_MAX": "1",  # or the threads that read keep their buffers in heaps that nothing later uses
}


class Task(Future[T | TraceLensError]):
    """One call in a child process. A failure, the death of the process included, is its result and is not raised."""

    def __init__(self, function: Callable[..., T], arguments: Sequence[Any]) -> None:
        super().__init__()
        self.function = function
        self.arguments = arguments
        self.share_done = 0.0

    def finish(self, outcome: T | TraceLensError) -> None:
        """Record the outcome, and wake whoever waits for it."""
        self.share_done = 1.0
        self.set_result(outcome)


class Executor:
    """A set of child processes, started as calls need them. It is safe to share between threads.

    Functions, arguments and results are pickled, so a function must be defined at the top level of a module.
    """

    def __init__(self, processes: int | None = None, calls_per_process: int = 1) -> None:
        """Allow so many processes, by default one a core.

        With `calls_per_process` above 1, a busy process is sent its next call early, which keeps it from idling
        between short calls. Those calls then fail together if the process is killed.
        """
        self.processes = processes or min(usable_cores(), MAX_PROCESSES)
        self.calls_per_process = calls_per_process
        self._lock = threading.Lock()
        self._children: dict[_Child, deque[Task[Any]]] = {}
        """Each live process, with the tasks that it was sent and has not answered."""
        self._queued: deque[Task[Any]] = deque()
        self._idle_timer: threading.Timer | None = None

    def submit(self, function: Callable[..., T], *arguments: Any) -> Task[T]:
        """Start `function(*arguments)` as soon as a process has room for it. The caller must `close` the executor."""
        task = Task(function, arguments)
        with self._lock:
            self._queued.append(task)
            self._dispatch()
        return task

    def map(
        self,
        function: Callable[..., T],
        calls: Sequence[Sequence[Any]],
        label: str,
        heavy: bool = False,
        while_waiting: Callable[[], None] | None = None,
    ) -> list[T | TraceLensError]:
        """Run `function(*call)` for each call, and give the outcomes in order, with a failure in its call's place.

        Progress is reported under `label`, and cancelling kills the processes that run these calls. After `heavy` calls
        the processes end at once, so that their memory is free for the analysis. `while_waiting` runs at most once, on
        this thread, if the calls leave time and a core for it.
        """
        started = time.monotonic()
        tasks = [self.submit(function, *call) for call in calls]
        try:
            if while_waiting and not heavy:
                while_waiting()
            while wait(tasks, timeout=POLL_S).not_done:
                share = sum(task.share_done for task in tasks) / len(tasks)
                report_progress(share, label)
                if while_waiting and heavy and _core_is_free_soon(share, time.monotonic() - started):
                    while_waiting()
                    while_waiting = None
            check_cancelled()
            return [task.result() for task in tasks]
        finally:
            self._abandon({task for task in tasks if not task.done()})
            if heavy:
                self._end_idle()
            else:
                self._end_idle_later()

    def start_early(self, *modules: str) -> None:
        """Have a process import these modules now, for a call that is about to come."""
        with self._lock, contextlib.suppress(OSError):  # the call itself reports a process that cannot start
            if not self._children:
                self._start_child(*modules)
        self._end_idle_later()

    def close(self) -> None:
        """Kill every process, and fail the calls that are unfinished. A later call starts new processes."""
        with self._lock:
            unfinished = set(self._queued).union(*self._children.values())
        self._abandon(unfinished)
        self._end_idle()

    def _dispatch(self) -> None:
        """Send queued tasks to the processes that have room. The lock is held."""
        while self._queued:
            try:
                process = self._child_with_room()
            except OSError as error:
                message = f"No process could be started ({error.strerror}). Free some memory, and call again."
                self._queued.popleft().finish(TraceLensError("internal", message))
                continue
            if process is None:
                return
            task = self._queued.popleft()
            self._children[process].append(task)
            process.send(task)

    def _child_with_room(self) -> "_Child | None":
        """Choose an idle process, else a new one, else the least busy if it may be sent another call."""
        loads = {process: len(tasks) for process, tasks in self._children.items() if process.alive}
        if all(loads.values()) and len(loads) < self.processes:
            return self._start_child()
        least_busy = min(loads, key=loads.__getitem__)
        return least_busy if loads[least_busy] < self.calls_per_process else None

    def _start_child(self, *modules: str) -> "_Child":
        process = _Child(modules, pipelined=self.calls_per_process > 1)
        self._children[process] = tasks = deque[Task[Any]]()
        threading.Thread(target=self._collect, args=(process, tasks), daemon=True).start()
        return process

    def _collect(self, process: "_Child", tasks: deque[Task[Any]]) -> None:
        """Give a process's replies to its tasks. When it ends, fail those that it had not answered."""
        try:
            with process.replies, contextlib.suppress(EOFError, OSError):
                while True:
                    self._deliver(tasks, *child.receive_reply(process.replies))
        finally:
            status = process.kill()
            message = (
                f"The parser process ended with status {status}: it was killed or ran out of memory. "
                "Call again, or record fewer steps."
            )
            with self._lock:
                self._children.pop(process, None)
                while tasks:
                    tasks.popleft().finish(TraceLensError("internal", message))
                self._dispatch()

    def _deliver(self, tasks: deque[Task[Any]], kind: str, payload: Any) -> None:
        with self._lock:
            if kind == "done":
                tasks.popleft().finish(payload)
                self._dispatch()
            elif tasks:
                tasks[0].share_done = payload

    def _abandon(self, unwanted: Collection[Task[Any]]) -> None:
        """Take these tasks out of the queue, and kill the processes that have any of them."""
        with self._lock:
            for task in self._queued:
                if task in unwanted:
                    task.finish(TraceLensError("internal", "The call was stopped before it began. Call again."))
            self._queued = deque(task for task in self._queued if task not in unwanted)
        self._kill_where(lambda tasks: any(task in unwanted for task in tasks))

    def _end_idle(self) -> None:
        self._kill_where(lambda tasks: not tasks)

    def _end_idle_later(self) -> None:
        with self._lock:
            if self._idle_timer:
                self._idle_timer.cancel()
            self._idle_timer = threading.Timer(IDLE_S, self._end_idle)
            self._idle_timer.daemon = True
            self._idle_timer.start()

    def _kill_where(self, condition: Callable[[deque[Task[Any]]], bool]) -> None:
        """Kill the processes whose tasks meet the condition. They are removed first, so that none gets a new task."""
        with self._lock:
            chosen = [process for process, tasks in self._children.items() if condition(tasks)]
            for process in chosen:
                del self._children[process]
        for process in chosen:
            process.kill()


class InlineExecutor:
    """Stands in for an executor in a process that is itself a child or a cluster's worker, and runs calls in turn."""

    def map(
        self,
        function: Callable[..., T],
        calls: Sequence[Sequence[Any]],
        label: str,
        heavy: bool = False,
        while_waiting: Callable[[], None] | None = None,
    ) -> list[T | TraceLensError]:
        """Give the same outcomes as `Executor.map`."""
        return [child.outcome_of(functools.partial(function, *call)) for call in calls]

    def close(self) -> None:
        """Do nothing, as there is no process to stop."""


class _Child:
    """One child process. A thread writes its calls, so that a full pipe never holds up the caller."""

    def __init__(self, modules: Sequence[str], pipelined: bool) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", child.__name__, *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            pipesize=_PIPELINE_BYTES if pipelined else -1,
            process_group=0,  # so that `kill` also reaches a program that the child runs, such as nsys
        )
        assert self._process.stdout
        self.replies = self._process.stdout
        self._unsent: queue.SimpleQueue[Task[Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._write_calls, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, task: Task[Any]) -> None:
        self._unsent.put(task)

    def kill(self) -> int:
        """End the process, remove its temporary files, and give its exit status."""
        if sys.platform != "win32" and self.alive:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._unsent.put(None)
        status = self._process.wait()
        sweep_scratch()
        return status

    def _write_calls(self) -> None:
        """However this ends, the pipe closes. The child then exits, and its tasks fail instead of hanging."""
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while task := self._unsent.get():
                child.send_call(pipe, task.function, task.arguments)
                del task  # its arguments and result must not stay in memory while the process idles


def _core_is_free_soon(share: float, elapsed_s: float) -> bool:
    """Estimate whether heavy calls will soon leave a core unused.

    Reading, which reports progress, may take two cores. Linking, which follows, takes one, as does work that reports
    no progress.
    """
    if not share:
        return elapsed_s > _SILENT_S
    return elapsed_s * (1 - share) / share < 2 * POLL_S  # the share is up to one poll old, and the next is one away
