"""The checks that need no code."""

import re
from collections.abc import Callable, Iterator

from ...settings import Settings
from ...smc.choice import Judgement
from .check import Check, Judge, failure
from .searches import Pattern


def _words(text: str) -> int:
    """A dash or a bullet by itself is none."""
    return sum(1 for part in text.split() if re.search(r"\w", part))


def _lines(text: str) -> int:
    return sum(1 for line in text.splitlines() if line.strip())


def _demand(holds: Callable[[str], bool], fault: str) -> Judge:
    return lambda text: Judgement() if holds(text) else failure(fault)


def _containing(part: str) -> Check:
    return Check(_demand(lambda text: part.casefold() in text.casefold(), f"it lacks {part!r:.80}"))


def _excluding(part: str) -> Check:
    judge = _demand(lambda text: part.casefold() not in text.casefold(), f"it holds {part!r:.80}")
    return Check(complete=judge, prefix=judge)


def _length(unit: str, count: Callable[[str], int], least: int | None, most: int | None) -> Iterator[Check]:
    if least:
        yield Check(_demand(lambda text: count(text) >= least, f"it has under {least} {unit}"))
    if most:
        judge = _demand(lambda text: count(text) <= most, f"it has over {most} {unit}")
        yield Check(complete=judge, prefix=judge)


def _matching(pattern: Pattern) -> Check:
    fault = f"it does not match {pattern.source!r:.80}"
    prefix = _demand(lambda text: pattern.is_in(text, or_later=True), fault)
    return Check(complete=_demand(pattern.is_in, fault), prefix=prefix if pattern.is_anchored else None)


def _ending(end: str) -> Check:
    return Check(_demand(lambda text: text.rstrip().endswith(end.rstrip()), f"it does not end with {end!r:.80}"))


def rules_of(settings: Settings) -> list[Check]:
    rules = [
        *map(_containing, filter(None, settings["contains"])),
        *map(_excluding, filter(None, settings["excludes"])),
        *_length("words", _words, settings["min_words"], settings["max_words"]),
        *_length("lines", _lines, settings["min_lines"], settings["max_lines"]),
    ]
    if settings["pattern"]:
        rules.append(_matching(Pattern(settings["pattern"], "pattern")))
    if settings["ending"]:
        rules.append(_ending(settings["ending"]))
    return rules
