"""A user's regular expression. Python's own engine could take for ever over one, and would hold every thread up."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import InputError
from ...settings import LONGEST_PATTERN

SECONDS = 1.0  # for one text
MOST_REPEATS = 100_000  # the engine writes each one out
_GROUP_COUNT = re.compile(r"\)\s*\{(\d+)")
_OTHER_COUNT = re.compile(r"(?<!\))\{(\d+)")


def _repeats(source: str) -> int:
    """At most, were all its counted groups nested."""
    of_groups = [max(1, int(count)) for count in _GROUP_COUNT.findall(source)]
    return math.prod(of_groups) * max([1, *map(int, _OTHER_COUNT.findall(source))])


class Pattern:
    def __init__(self, given: str | re.Pattern[str], field: str) -> None:
        import regex

        self._field = field
        source = given if isinstance(given, str) else given.pattern
        flags = [] if isinstance(given, str) else [flag for flag in re.RegexFlag if given.flags & flag]
        if len(source) > LONGEST_PATTERN or _repeats(source) > MOST_REPEATS:
            raise InputError(f"{field} is too large a regular expression", field)
        try:
            self._compiled = regex.compile(source, sum(getattr(regex, str(flag.name)) for flag in flags))
        except (regex.error, RecursionError, ValueError) as error:
            raise InputError(f"{field} is not a regular expression: {error!s:.200}", field) from None
        self.source = source
        # Any other can always be found in what is yet to come.
        self.is_anchored = bool(re.match(r"(\(\?[a-z]+\))?(\^|\\A)", source)) and not self._compiled.flags & regex.M

    @contextmanager
    def _in_time(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise InputError(f"{self._field} took over {SECONDS:g} s on one text; simplify it", self._field) from None

    def is_in(self, text: str, or_later: bool = False) -> bool:
        """`or_later`: in any text that begins so."""
        with self._in_time():
            return bool(self._compiled.search(text, partial=or_later, concurrent=True, timeout=SECONDS))

    def last_in(self, text: str) -> str | None:
        """What the last match has in its first group that took part, or else all of it."""
        with self._in_time():
            matches = list(self._compiled.finditer(text, concurrent=True, timeout=SECONDS))
        found = [next((part for part in match.groups() if part is not None), match[0]) for match in matches]
        return next(filter(None, reversed(found)), None)
