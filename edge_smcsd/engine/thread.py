"""The one thread that runs every model of the process.

Callers only wait, so Ctrl-C never interrupts a cache update. And with a single team of llama.cpp threads, no two
models spin against each other.
"""

import atexit
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from .job import Job
from .scheduler import Scheduler

Result = TypeVar("Result")


class Engine:
    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._busy: set[Scheduler] = set()
        self._thread = threading.Thread(target=self._run, name="edge-smcsd engine", daemon=True)
        self._starting = threading.Lock()

    def start(self) -> None:
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
                atexit.register(self._stop)

    def post(self, task: Callable[[], Result]) -> Future[Result]:
        """Queue a task. It takes no lock, so a finalizer may call it."""
        future: Future[Result] = Future()
        self._inbox.put((task, future))
        return future

    def call(self, task: Callable[[], Result]) -> Result:
        """Run a task between two rounds, and wait for it."""
        return self.post(task).result() if self._thread.is_alive() else task()

    def submit(self, scheduler: Scheduler, job: Job) -> None:
        def add() -> None:
            scheduler.submit(job)
            self._busy.add(scheduler)

        self.post(add)

    def _run(self) -> None:
        while self._read_inbox():
            for scheduler in list(self._busy):
                try:
                    scheduler.step()
                except Exception as error:  # nobody must be left waiting
                    scheduler.abandon(error)
                if not scheduler.busy:
                    self._busy.remove(scheduler)

    def _read_inbox(self) -> bool:
        while not (self._busy and self._inbox.empty()):
            if (message := self._inbox.get()) is None:
                return False
            task, future = message
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)
            del message, task, future
        return True

    def _stop(self) -> None:
        """llama.cpp must not be computing while the process unloads it."""
        self._inbox.put(None)
        self._thread.join()


engine = Engine()
