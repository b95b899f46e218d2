"""The models on offer: which names exist, which are loaded, and when they give their memory back."""

import math
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from .. import load
from ..api.llm import LLM
from ..errors import InputError
from ..models import fit, resolve
from ..models.found import Found
from ..models.inventory import Entry, describe, inventory
from ..models.layout import Layout, wanted_layout
from ..settings import DEFAULT_MODEL
from .wire import Refusal

_FIRST_MODEL_ONLY = {"model", "draft", "rpc", "chat_template"}


@dataclass(eq=False)
class Loaded:
    entry: Entry
    llm: LLM
    users: int = 0
    last_used: float = 0.0
    expires: float = math.inf  # by time.monotonic
    asked: int = 0  # the largest context that it was loaded for, whether or not that fitted


class ModelRegistry:
    """A request can only choose among the listed names, so it never names a file or starts a download."""

    def __init__(self, options: dict[str, Any], aliases: Mapping[str, str], idle_seconds: float | None) -> None:
        self._options, self._idle_seconds = options, math.inf if idle_seconds is None else idle_seconds
        self._state, self._loading = threading.Lock(), threading.RLock()
        first = load(**options)
        paths = filter(None, [first.info.target, first.info.draft])
        target = resolve.pair(options.get("model", DEFAULT_MODEL), resolve.NO_DRAFT, download=False)[0]
        self._first = replace(describe(first.info.name, "", [Found("", path) for path in paths]), found=target)
        self._loaded = {self._first.name: Loaded(self._first, first, expires=time.monotonic() + self._idle_seconds)}
        self._aliases = aliases
        offered = self.offered()
        for alias, name in aliases.items():
            if alias not in offered:
                self.close()
                raise InputError(f"--alias {alias}={name}: no model of that name is on the disk")

    def offered(self) -> dict[str, Entry]:
        entries = {self._first.name: self._first}
        for entry in inventory([]):
            entries.setdefault(entry.name, entry)
        simple = {resolve.simplified(name): entry for name, entry in reversed(entries.items())}
        return entries | {
            alias: found for alias, name in self._aliases.items() if (found := simple.get(resolve.simplified(name)))
        }

    def find(self, name: str | None) -> Entry:
        if not name or resolve.simplified(name) == resolve.simplified(self._first.name):
            return self._first
        for offered, entry in self.offered().items():
            if resolve.simplified(offered) == resolve.simplified(name):
                return entry
        raise Refusal(404, f"model {name!r:.200} not found; the model list has the names", "model", "model_not_found")

    def loaded(self) -> list[Loaded]:
        with self._state:
            return list(self._loaded.values())

    def window(self, entry: Entry) -> int:
        """The context in use, or the one that loading would ask for."""
        loaded = self._loaded.get(entry.name)
        return loaded.llm.info.ctx if loaded else self._layout(entry).window

    def _layout(self, entry: Entry, ctx: int | None = None) -> Layout:
        return wanted_layout(entry.headers, ctx or entry.found.ctx, self._options)

    def _borrow(self, entry: Entry) -> Loaded | None:
        with self._state:
            if loaded := self._loaded.get(entry.name):
                loaded.users += 1
            return loaded

    def acquire(self, entry: Entry, ctx: int | None = None) -> Loaded:
        """An idle model is loaded again if its file has changed, or for a larger `ctx` if the server has none."""
        # Some clients ask for a little more each time.
        wanted = self._layout(entry, 1 << (ctx - 1).bit_length()).window if ctx and ctx > self.window(entry) else 0
        if (present := self._loaded.get(entry.name)) and (
            present.llm.stale or wanted > max(present.asked, present.llm.info.ctx)
        ):
            self._unload(present)
        if loaded := self._borrow(entry):
            return loaded
        with self._loading:
            if loaded := self._borrow(entry):
                return loaded
            for idle in sorted(self.loaded(), key=lambda other: other.last_used):
                if not fit.fits_now(self._layout(entry)):
                    self._unload(idle)
            options = self._options
            if entry is not self._first:
                options = {key: options[key] for key in options.keys() - _FIRST_MODEL_ONLY} | {"model": entry.name}
            larger: dict[str, Any] = {"ctx": wanted} if wanted and fit.fits_now(self._layout(entry, wanted)) else {}
            loaded = Loaded(entry, load(**options | larger, download=False), users=1, asked=wanted)
            with self._state:
                self._loaded[entry.name] = loaded
            return loaded

    def release(self, loaded: Loaded, keep_alive: float | None) -> None:
        with self._state:
            loaded.users -= 1
            loaded.last_used = time.monotonic()
            loaded.expires = loaded.last_used + (self._idle_seconds if keep_alive is None else keep_alive)

    def expire(self, entry: Entry) -> None:
        if loaded := self._borrow(entry):
            self.release(loaded, 0)
        self.unload_expired()

    def unload_expired(self) -> None:
        for loaded in self.loaded():
            if loaded.expires <= time.monotonic():
                self._unload(loaded)

    def _unload(self, loaded: Loaded) -> None:
        with self._loading:
            with self._state:
                if loaded.users or self._loaded.get(loaded.entry.name) is not loaded:
                    return
                del self._loaded[loaded.entry.name]
            loaded.llm.close()

    def close(self) -> None:
        for loaded in self.loaded():
            loaded.llm.close()
