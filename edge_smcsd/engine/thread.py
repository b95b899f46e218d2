"""The one thread that runs every model of the process.

Callers only wait, so Ctrl-C never interrupts a cache update. And with a single team of llama.cpp threads, no two
models spin against each other.
"""

import atexit
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ..errors import ModelError
from .job import Job
from .scheduler import Scheduler

Result = TypeVar("Result")


class Engine:
    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._busy: set[Scheduler] = set()
        self._thread: threading.Thread | None = None
        self._starting, self._process = threading.Lock(), 0
        self._stopped = False

    @property
    def forked(self) -> bool:
        """A fork copies neither this thread nor llama.cpp's, and leaves their locks as they were."""
        return self._process not in (0, os.getpid())

    def check(self) -> None:
        if self.forked:
            raise ModelError("this process was forked after a model was loaded; start it with 'spawn', or fork first")

    def start(self) -> None:
        self.check()
        with self._starting:
            if not self._thread:
                self._thread = threading.Thread(target=self._run, name="edge-smcsd engine", daemon=True)
                self._process = os.getpid()
                self._thread.start()
                atexit.register(self._stop, self._thread)

    def post(self, task: Callable[[], Result]) -> Future[Result]:
        """Queue a task. It takes no lock, so a finalizer may call it."""
        future: Future[Result] = Future()
        self._inbox.put((task, future))
        if self._stopped:  # a finalizer at exit. Metal aborts if a model outlives it
            self._run_task()
        return future

    def call(self, task: Callable[[], Result]) -> Result:
        """Run a task between two rounds, and wait for it."""
        return self.post(task).result() if self._thread and self._thread.is_alive() else task()

    def submit(self, scheduler: Scheduler, job: Job) -> None:
        def add() -> None:
            scheduler.waiting.append(job)
            self._busy.add(scheduler)

        self.post(add)

    def _run(self) -> None:
        # Only the tasks that are there now, or a caller with one after another would hold the replies up.
        while all(self._run_task() for _ in range(self._inbox.qsize() or not self._busy)):
            for scheduler in list(self._busy):
                try:
                    scheduler.step()
                except Exception as error:  # nobody must be left waiting
                    scheduler.abandon(error)
                if not scheduler.busy:
                    self._busy.remove(scheduler)

    def _run_task(self) -> bool:
        if (message := self._inbox.get()) is None:
            return False
        task, future = message
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)
        return True

    def _stop(self, thread: threading.Thread) -> None:
        """llama.cpp must not be computing while the process unloads it."""
        self._inbox.put(None)
        thread.join()
        self._stopped = not self.forked
        while self._stopped and not self._inbox.empty():
            self._run_task()


engine = Engine()
