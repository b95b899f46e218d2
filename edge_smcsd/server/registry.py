"""The models on offer: which names exist, which are loaded, and when they give their memory back."""

import contextlib
import math
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .. import load
from ..api.llm import LLM
from ..errors import InputError, ModelError
from ..models import fit, resolve
from ..models.found import Found
from ..models.inventory import Entry, describe, inventory, repeats_a_pair
from ..models.layout import Layout, wanted_layout
from ..settings import DEFAULT_MODEL
from .naming import named
from .wire import Refusal

_FIRST_MODEL_ONLY = {"model", "draft", "rpc", "chat_template"}


@dataclass(eq=False)
class Resident:
    """A model in memory."""

    entry: Entry
    llm: LLM
    users: int = 0
    last_used: float = 0.0
    expires: float = math.inf  # by time.monotonic
    asked: int = 0  # the largest context that it was loaded for, whether or not that fitted


def _described(name: str, target: Found, paths: list[Path]) -> Entry:
    """For the model of -m, which may be a path that no list shows."""
    return replace(describe(name, owner="", models=[Found("", path) for path in paths]), found=target)


class ModelRegistry:
    """A request can only choose among the listed names, so it never names a file or starts a download."""

    def __init__(self, options: dict[str, Any], aliases: Mapping[str, str], idle_seconds: float | None) -> None:
        self._options = options
        self._aliases = aliases
        self._idle_seconds = math.inf if idle_seconds is None else idle_seconds
        self._state = threading.Lock()  # guards `_loaded` and its entries, and is never held for long
        self._loading = threading.RLock()  # one model loads or unloads at a time
        llm = load(**options)
        target = resolve.pair(options.get("model", DEFAULT_MODEL), resolve.NO_DRAFT, download=False).target
        self._first = _described(llm.info.name, target, [path for path in (llm.info.target, llm.info.draft) if path])
        self._loaded = {self._first.name: Resident(self._first, llm, expires=time.monotonic() + self._idle_seconds)}
        offered = self.offered()
        for alias, name in aliases.items():
            if alias not in offered:
                self.close()
                raise InputError(f"--alias {alias}={name}: no model of that name is on the disk")

    def _first_now(self) -> Entry:
        """Its files may have been replaced. If they have gone, it still runs from memory."""
        first = self._first
        with contextlib.suppress(ModelError, OSError):
            self._first = _described(first.name, first.found, [header.path for header in first.headers])
        return self._first

    def listed(self) -> dict[str, Entry]:
        offered = self.offered()
        entries = list(offered.values())
        return {name: one for name, one in offered.items() if name in self._aliases or not repeats_a_pair(one, entries)}

    def offered(self) -> dict[str, Entry]:
        entries = {self._first.name: self._first_now()}
        for entry in inventory([]):
            entries.setdefault(entry.name, entry)
        # Of two names that differ only in spelling, the first stands.
        by_simple_name = {resolve.simplified(name): entry for name, entry in reversed(entries.items())}
        for alias, name in self._aliases.items():
            if aliased := by_simple_name.get(resolve.simplified(name)):
                entries[alias] = aliased
        return entries

    def find(self, asked: str | None) -> Entry:
        name = named(asked).model
        if not name or resolve.simplified(name) == resolve.simplified(self._first.name):
            return self._first_now()
        offered = self.offered()
        for wanted in (resolve.simplified(name), resolve.as_pair_name(name)):
            for other, entry in offered.items():
                if resolve.simplified(other) == wanted:
                    return entry
        problem = f"model {name!r:.200} not found; the model list has the names"
        raise Refusal(404, problem, field="model", code="model_not_found")

    def loaded(self) -> list[Resident]:
        with self._state:
            return list(self._loaded.values())

    def window(self, entry: Entry) -> int:
        """The context in use, or the one that loading would ask for."""
        loaded = self._loaded.get(entry.name)
        return loaded.llm.info.ctx if loaded else self._layout(entry).window

    def _layout(self, entry: Entry, ctx: int | None = None) -> Layout:
        return wanted_layout(entry.headers, ctx or entry.found.ctx, self._options)

    def _borrow(self, entry: Entry) -> Resident | None:
        with self._state:
            if loaded := self._loaded.get(entry.name):
                loaded.users += 1
            return loaded

    def acquire(self, entry: Entry, ctx: int | None = None) -> Resident:
        """An idle model is loaded again if its file has changed, or for a larger `ctx` if the server has none."""
        window = self._larger_window(entry, ctx)
        if present := self._loaded.get(entry.name):
            outgrown = window > max(present.asked, present.llm.info.ctx)
            if present.llm.stale or outgrown:
                self._unload(present)
        if loaded := self._borrow(entry):
            return loaded
        with self._loading:
            # Another request may have loaded it meanwhile.
            return self._borrow(entry) or self._load(entry, window)

    def _larger_window(self, entry: Entry, ctx: int | None) -> int:
        """0 if the present one will do. Some clients ask for a little more each time, so it grows by powers of two."""
        if not ctx or ctx <= self.window(entry):
            return 0
        power_of_two = 1 << (ctx - 1).bit_length()
        return self._layout(entry, power_of_two).window

    def _load(self, entry: Entry, window: int) -> Resident:
        for other in sorted(self.loaded(), key=lambda other: other.last_used):
            if not fit.fits_now(self._layout(entry)):
                self._unload(other)
        options: dict[str, Any] = {**self._options, "download": False}
        if entry.name != self._first.name:
            options = {name: value for name, value in options.items() if name not in _FIRST_MODEL_ONLY}
            options["model"] = entry.name
        if window and fit.fits_now(self._layout(entry, window)):
            options["ctx"] = window
        loaded = Resident(entry, load(**options), users=1, asked=window)
        with self._state:
            self._loaded[entry.name] = loaded
        return loaded

    def release(self, loaded: Resident, keep_alive: float | None) -> None:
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

    def _unload(self, loaded: Resident) -> None:
        """Unless it is in use."""
        with self._loading:
            with self._state:
                if loaded.users or self._loaded.get(loaded.entry.name) is not loaded:
                    return
                del self._loaded[loaded.entry.name]
            loaded.llm.close()

    def close(self) -> None:
        for loaded in self.loaded():
            loaded.llm.close()
