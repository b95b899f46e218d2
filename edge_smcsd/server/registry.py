"""The models in memory: which are loaded, with what options, and when they give their memory back."""

import math
import os
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..api.llm import LLM
from ..api.loading import Prepared
from ..models import fit, resolve
from ..models.inventory import Entry
from ..models.layout import Layout, wanted_layout
from ..settings import DEFAULT_MODEL
from .catalogue import Catalogue

_FIRST_MODEL_ONLY = {"model", "draft", "rpc", "chat_template", "lora", "mmproj"}


@dataclass(eq=False)
class Resident:
    """A name whose model is in memory."""

    entry: Entry
    llm: LLM
    memory_key: str  # names with the same one share their weights and caches
    users: int = 0
    last_used: float = 0.0
    expires: float = math.inf  # by time.monotonic
    leaving: bool = False  # as soon as it is idle
    asked: int = 0  # the largest context that it was loaded for, whether or not that fitted

    def serves(self, entry: Entry) -> bool:
        """Not if the name has since been given other files, or another set-up."""

        def meaning(of: Entry) -> object:
            return of.name, of.found.options, [header.path for header in of.headers]

        return meaning(self.entry) == meaning(entry)


def _prepared(options: Mapping[str, Any]) -> Prepared:
    rest: Any = {name: value for name, value in options.items() if name not in ("model", "draft")}
    return Prepared(options.get("model", DEFAULT_MODEL), options.get("draft"), rest)


class ModelRegistry:
    def __init__(self, options: dict[str, Any], aliases: Mapping[str, str], idle_seconds: float | None) -> None:
        self._options = options
        self._idle_seconds = math.inf if idle_seconds is None else idle_seconds
        self._state = threading.Lock()  # guards `_loaded` and its entries, and is never held for long
        self._loading = threading.RLock()  # one model loads or unloads at a time
        prepared = _prepared(options)
        llm = prepared.load()
        try:
            model = os.fspath(options.get("model", DEFAULT_MODEL))
            self.names = Catalogue(model, options.get("draft"), llm.info, aliases, options.get("mmproj"))
        except BaseException:
            llm.close()
            raise
        expires = time.monotonic() + self._idle_seconds
        self._loaded = [Resident(self.names.first(), llm, prepared.memory_key, expires=expires)]

    def loaded(self) -> list[Resident]:
        with self._state:
            return list(self._loaded)

    def models(self) -> list[LLM]:
        """One for each that takes memory."""
        return list({resident.memory_key: resident.llm for resident in self.loaded()}.values())

    def _resident(self, entry: Entry) -> Resident | None:
        return next((resident for resident in list(self._loaded) if resident.serves(entry)), None)

    def _applying(self, entry: Entry, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Of the server's flags. They were given for the model of -m, and any other's set-up comes before them."""
        if entry.name == self.names.first_name:
            return dict(flags)
        overruled = _FIRST_MODEL_ONLY | entry.found.set_up.keys()
        return {name: value for name, value in flags.items() if name not in overruled}

    def defaults(self, entry: Entry, flags: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of its replies, where a request gives none.

        The model applies its own settings itself. Only these two must be known to a dialect.
        """
        own = {name: value for name, value in entry.found.options.items() if name in ("think", "seed")}
        return own | self._applying(entry, flags)

    def window(self, entry: Entry) -> int:
        """The context in use, or the one that loading would ask for."""
        loaded = self._resident(entry)
        return loaded.llm.info.ctx if loaded else self._layout(entry).window

    def _layout(self, entry: Entry, ctx: int | None = None) -> Layout:
        fixed = entry.found.fixed_options | self._applying(entry, self._options)
        return wanted_layout(entry.headers, ctx or entry.found.ctx, fixed, entry.projector)

    def _borrow(self, entry: Entry) -> Resident | None:
        with self._state:
            if loaded := self._resident(entry):
                loaded.users += 1
                loaded.leaving = False
            return loaded

    def acquire(self, entry: Entry, ctx: int | None = None) -> Resident:
        """An idle model is loaded again if its file has changed, or for a larger `ctx` if the server has none."""
        window = self._larger_window(entry, ctx)
        present = self._resident(entry)
        if present and present.llm.stale:
            for resident in self.loaded():
                if resident.memory_key == present.memory_key:
                    self._unload(resident)
        elif present and window > max(present.asked, present.llm.info.ctx):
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
        options = self._applying(entry, self._options) | {"download": False}
        if entry.name != self.names.first_name:
            options["model"] = entry.name
        prepared = _prepared(options | {"ctx": window} if window else options)
        outdated = [resident for resident in self.loaded() if resident.entry.name == entry.name]
        if not self._twin(prepared):
            self._retire(outdated)
            self._make_room(entry)
            if window and not fit.fits_now(self._layout(entry, window)):
                prepared = _prepared(options)
        twin = self._twin(prepared)
        llm = prepared.sharing(twin.llm) if twin else prepared.load()
        loaded = Resident(entry, llm, prepared.memory_key, users=1, asked=window)
        with self._state:
            self._loaded.append(loaded)
        self._retire(outdated)
        return loaded

    def _twin(self, prepared: Prepared) -> Resident | None:
        return next((resident for resident in self.loaded() if resident.memory_key == prepared.memory_key), None)

    def _make_room(self, entry: Entry) -> None:
        for other in sorted(self.loaded(), key=lambda other: other.last_used):
            if not fit.fits_now(self._layout(entry)):
                self._unload(other)

    def release(self, loaded: Resident, keep_alive: float | None) -> None:
        with self._state:
            loaded.users -= 1
            loaded.last_used = time.monotonic()
            loaded.expires = loaded.last_used + (self._idle_seconds if keep_alive is None else keep_alive)

    def retire(self, name: str) -> None:
        """Unload it now or, if it is in use, when its requests have ended."""
        self._retire([one for one in self.loaded() if resolve.simplified(one.entry.name) == resolve.simplified(name)])

    def _retire(self, residents: list[Resident]) -> None:
        for resident in residents:
            resident.leaving = True
            self._unload(resident)

    def unload_expired(self) -> None:
        for loaded in self.loaded():
            if loaded.leaving or loaded.expires <= time.monotonic():
                self._unload(loaded)

    def _unload(self, loaded: Resident) -> None:
        """Unless it is in use."""
        with self._loading:
            with self._state:
                if loaded.users or loaded not in self._loaded:
                    return
                self._loaded.remove(loaded)
                is_shared = any(other.memory_key == loaded.memory_key for other in self._loaded)
            if not is_shared:
                loaded.llm.close()

    def close(self) -> None:
        for llm in self.models():
            llm.close()
