"""The one thread that runs every model of the process.

Callers only wait, so Ctrl-C never interrupts a cache update. And with a single team of llama.cpp threads, no two
models spin against each other.
"""

import atexit
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from ..errors import ModelError
from ..system.waiting import result_of
from .job import Job
from .scheduler import Scheduler

Result = TypeVar("Result")
POLL_SECONDS = 0.002  # while every reply waits for its check
EXITING = "Python is exiting, and has stopped the models; register an exit handler that needs them after `load`"


class _Task(NamedTuple):
    run: Callable[[], Any]
    future: Future[Any]


class Engine:
    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()  # None asks the thread to end
        self._busy: set[Scheduler] = set()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._process: int | None = None  # the one that started the thread
        self._stopped = False

    @property
    def forked(self) -> bool:
        """A fork copies neither this thread nor llama.cpp's, and leaves their locks as they were."""
        return self._process not in (None, os.getpid())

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
        self._inbox.put(_Task(task, future))
        if self._stopped:  # a finalizer at exit. Metal aborts if a model outlives it
            self._finish_tasks()
        return future

    def call(self, task: Callable[[], Result]) -> Result:
        """Run a task between two rounds, and wait for it."""
        if self._thread and self._thread.is_alive():
            return result_of(self.post(task))
        return task()

    def submit(self, scheduler: Scheduler, job: Job) -> None:
        if self._stopped:  # nothing would ever step it
            raise ModelError(EXITING)

        def add() -> None:
            scheduler.waiting.append(job)
            self._busy.add(scheduler)

        self.post(add)

    def _run(self) -> None:
        while True:
            # Only the tasks that are there now, or a caller with one after another would hold the replies up.
            tasks = self._inbox.qsize()
            if not self._busy:
                tasks = max(1, tasks)  # there is nothing else to do, so wait for one
            for _ in range(tasks):
                task = self._inbox.get()
                if task is None:
                    return
                _carry_out(task)
            self._step()

    def _step(self) -> None:
        for scheduler in list(self._busy):
            try:
                scheduler.step()
            except Exception as error:  # nobody must be left waiting
                scheduler.abandon(error)
            if not scheduler.busy:
                self._busy.remove(scheduler)
        if self._busy and all(scheduler.only_waits for scheduler in self._busy):
            time.sleep(POLL_SECONDS)

    def _finish_tasks(self) -> None:
        """Once the thread has ended."""
        while not self._inbox.empty():
            task = self._inbox.get()
            if task:
                _carry_out(task)

    def _stop(self, thread: threading.Thread) -> None:
        """llama.cpp must not be computing while the process unloads it."""
        if self.forked:
            return
        self._inbox.put(None)
        thread.join()
        self._stopped = True
        self._finish_tasks()
        for scheduler in self._busy:  # a later exit handler may wait for their replies
            scheduler.abandon(None)


def _carry_out(task: _Task) -> None:
    try:
        task.future.set_result(task.run())
    except Exception as error:
        task.future.set_exception(error)


engine = Engine()
