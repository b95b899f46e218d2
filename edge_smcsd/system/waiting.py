"""Waits that Ctrl-C can end. On Windows it does not wake a thread that waits for a lock."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

Result = TypeVar("Result")
SLICE_SECONDS = 0.1


def in_slices(wait_for: Callable[[float], object], timeout: float | None = None) -> None:
    """Until it gives a true value, or the time is over. It is told for how long it may wait each time."""
    left = math.inf if timeout is None else timeout
    deadline = time.perf_counter() + left
    while not wait_for(min(left, SLICE_SECONDS)):
        left = deadline - time.perf_counter()
        if left <= 0:
            return


def result_of(future: Future[Result]) -> Result:
    in_slices(lambda seconds: wait([future], seconds).done)
    return future.result()
