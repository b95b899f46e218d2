"""The names that a server offers."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..api.loaded import Info
from ..errors import EdgeError, InputError
from ..models import resolve
from ..models.found import Found
from ..models.inventory import Entry, describe, inventory, repeats_a_pair
from ..models.pairs import all_pairs
from ..settings import PathOrName
from .naming import named
from .wire import Refusal


class Catalogue:
    """A request can only choose among these, so it never names a file or starts a download."""

    def __init__(
        self, model: str, draft: str | None, info: Info, aliases: Mapping[str, str], mmproj: PathOrName | None = None
    ) -> None:
        """`model`, `draft` and `mmproj` are as the flags give them, and may be paths that no list shows."""
        self.first_name = info.name
        self._model = model
        self._draft = draft
        self._mmproj = mmproj
        self._aliases = aliases
        self._first_pair = all_pairs().get(info.name.lower())
        target = resolve.pair(model, resolve.NO_DRAFT, download=False).target
        self._first = self._described(target, [path for path in (info.target, info.draft) if path])
        offered = self.offered()
        for alias, name in aliases.items():
            if alias not in offered:
                raise InputError(f"--alias {alias}={name}: no model of that name is on the disk")

    def _described(self, target: Found, paths: list[Path]) -> Entry:
        entry = describe(self.first_name, owner="", models=[Found("", path) for path in paths])
        return replace(entry, found=target, mmproj=self._mmproj)

    def first(self) -> Entry:
        """Its files may have been replaced, and its set-up changed. If they have gone, it still runs from memory."""
        first = self._first
        target = first.found
        paths = [header.path for header in first.headers]
        pair = all_pairs().get(first.name.lower())
        with contextlib.suppress(EdgeError, OSError):
            if pair != self._first_pair:
                target, draft = resolve.pair(self._model, self._draft, download=False)
                paths = [one.path for one in (target, draft) if one]
            self._first = self._described(target, paths)
            self._first_pair = pair
        return self._first

    def listed(self) -> dict[str, Entry]:
        offered = self.offered()
        entries = list(offered.values())
        return {name: one for name, one in offered.items() if name in self._aliases or not repeats_a_pair(one, entries)}

    def offered(self) -> dict[str, Entry]:
        entries = {self.first_name: self.first()}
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
        if not name or resolve.simplified(name) == resolve.simplified(self.first_name):
            return self.first()
        pair = all_pairs().get(resolve.simplified(name))
        if pair and pair.problem:
            raise Refusal(503, pair.problem, field="model")
        offered = self.offered()
        for wanted in (resolve.simplified(name), resolve.as_pair_name(name)):
            for other, entry in offered.items():
                if resolve.simplified(other) == wanted:
                    return entry
        problem = f"model {name!r:.200} not found; the model list has the names"
        raise Refusal(404, problem, field="model", code="model_not_found")

    def source_of(self, asked: str) -> dict[str, Any]:
        """The values of a set-up that is made from this name, with any settings in its suffix."""
        name = self.find(asked).name
        return {"model": self._model if name == self.first_name else name, **named(asked).settings}
