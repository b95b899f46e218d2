"""What all kinds of model have in common: their facts, and their life until they are closed."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..engine.thread import EXITING, engine
from ..errors import ModelError
from ..llama.gguf.adapter import Adapter
from ..llama.gguf.mapped import Mapped
from ..llama.vocabulary import Vocabulary

CLOSED = "this model has been closed"


@dataclass(frozen=True)
class Info:
    """What was loaded, and how."""

    name: str
    target: Path
    draft: Path | None
    ctx: int
    threads: int
    gpu_layers: int
    kv_type: str
    kernels: str
    parallel: int
    memory: int  # bytes of the files and the KV caches
    speculates: bool  # unless it is an embedding model or a reranker
    chat_template: str | None
    system: str | None
    notices: tuple[str, ...]
    head: str | None = None  # the kind of trained head, if the draft is one
    adapters: tuple[Adapter, ...] = ()
    think: bool | None = None  # unless a reply says otherwise
    projector: Path | None = None
    inputs: tuple[str, ...] = ("text",)  # and "image" or "audio"


class Loaded:
    def __init__(self, info: Info, vocabulary: Vocabulary, paths: Iterable[Path], free: Callable[[], None]) -> None:
        """`free` runs once, on the engine's thread. It must not refer to this object, or that is never collected."""
        self.info = info
        self.vocabulary = vocabulary
        self._files = Mapped(paths)
        self._free = free
        self._finalizer = weakref.finalize(self, engine.post, free)
        self._lock = threading.RLock()
        self._holders = 0
        self._closed = False

    @property
    def stale(self) -> bool:
        return self._files.changed() is not None or self._files.replaced()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps the models from being freed while they are in use outside the engine. Holders wait for nobody."""
        engine.check()
        with self._lock:
            if self._closed:
                raise ModelError(CLOSED)
            if not self._finalizer.alive:
                raise ModelError(EXITING)
            self._holders += 1
        try:
            self._files.check()
            yield
        finally:
            with self._lock:
                self._holders -= 1
                self._free_if_unused()

    def close(self) -> None:
        """If it is held, the last holder frees it."""
        if engine.forked:
            return
        with self._lock:
            self._closed = True
            self._free_if_unused()

    def _free_if_unused(self) -> None:
        if self._closed and self._holders == 0 and self._finalizer.detach():
            engine.call(self._free)
