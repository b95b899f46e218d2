"""Pieces of llama.cpp's grammar notation: literals, integer ranges, and regular expressions inside JSON strings."""

import json
import re
import warnings
from typing import Any

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    _regex_parser: Any = getattr(re, "_parser", None) or __import__("sre_parse")

MOST_REPEATS = 1000  # llama.cpp refuses rules that expand much further
_CLASSES = {"DIGIT": [(48, 57)], "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)], "SPACE": [(9, 13), (32, 32)]}
_UNESCAPED = [(32, 33), (35, 91), (93, 0x10FFFF)]  # what a JSON string holds as it is
Ranges = list[tuple[int, int]]


def literal(text: str) -> str:
    return '"' + "".join(c if c.isascii() and c.isalnum() else f"\\U{ord(c):08x}" for c in text) + '"'


def either(options: list[str]) -> str:
    if not options:
        raise ValueError("it allows no value")
    return f"({' | '.join(dict.fromkeys(options))})"


def repeated(rule: str, least: int, most: int | None) -> str:
    if least > MOST_REPEATS or (most is not None and most < least):
        raise ValueError(f"a minimum length is above its maximum, or above {MOST_REPEATS}")
    # Stopping short of a larger maximum still fits the schema.
    return '""' if most == 0 else f"{rule}{{{least},{'' if most is None else min(most, MOST_REPEATS)}}}"


def text_without(marker: str) -> str:
    """Any text that does not hold a marker whose first character occurs in it once."""
    first, starts = f"\\U{ord(marker[0]):08x}", [marker[:length] for length in range(1, len(marker))]
    begun = either([literal(start) for start in starts])
    broken = either([f"{literal(start)} [^{first}\\U{ord(marker[len(start)]):08x}]" for start in starts])
    return f"([^{first}] | {begun}* {broken})* {begun}*"


def _same_length(low: str, high: str) -> str:
    if low == "0" * len(low) and high == "9" * len(high):
        return repeated("[0-9]", len(low), len(low))
    if len(low) == 1:
        return f"[{low}-{high}]"
    if low[0] == high[0]:
        return f'"{low[0]}" {_same_length(low[1:], high[1:])}'
    rest = len(low) - 1
    options = [f'"{low[0]}" {_same_length(low[1:], "9" * rest)}', f'"{high[0]}" {_same_length("0" * rest, high[1:])}']
    if int(high[0]) - int(low[0]) > 1:
        options.append(f"[{int(low[0]) + 1}-{int(high[0]) - 1}] [0-9]{{{rest}}}")
    return either(options)


def _naturals(low: int, high: int) -> list[str]:
    """Options that spell each whole number in [low, high], where low is at least 0."""
    lengths = range(len(str(low)), len(str(high)) + 1) if low <= high else ()
    return [_same_length(str(max(low, 10 ** (n - 1) * (n > 1))), str(min(high, 10**n - 1))) for n in lengths]


def _fraction(low: str, high: str) -> str:
    """Digits after the point, of which trailing zeros may be left out."""
    lengths = range(1, len(low) + 1)
    bounds = ((n, -(-int(low) // 10 ** (len(low) - n)), int(high[:n])) for n in lengths)
    options = ['"." ' + _same_length(f"{a:0{n}}", f"{b:0{n}}") for n, a, b in bounds if a <= b]
    return either(options) + ("" if int(low) else "?")


def decimals(low: int, high: int, places: int) -> list[str]:
    """Options that spell each number in [low, high], both at least 0 and in units of the last decimal place."""
    if not places or low > high:
        return _naturals(low, high)
    unit = 10**places
    first, last = low // unit, high // unit
    spans = [(first, first, low % unit, high % unit if first == last else unit - 1)]
    if first < last:
        spans += [(first + 1, last - 1, 0, unit - 1), (last, last, 0, high % unit)]
    return [
        f"{either(_naturals(a, b))} {_fraction(f'{c:0{places}}', f'{d:0{places}}')}" for a, b, c, d in spans if a <= b
    ]


def _complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (0x110000, 0)]:
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


def _ranges(kind: Any, value: Any) -> Ranges:
    match str(kind):
        case "LITERAL":
            return [(value, value)]
        case "NOT_LITERAL":
            return _complement([(value, value)])
        case "ANY":
            return _complement([(10, 10), (13, 13)])
        case "RANGE":
            return [value]
        case "CATEGORY":
            ranges = _CLASSES[str(value).rsplit("_", 1)[1]]
            return _complement([*ranges, (128, 0x10FFFF)]) if "_NOT_" in str(value) else ranges
        case "IN":
            ranges = [span for item in value if str(item[0]) != "NEGATE" for span in _ranges(*item)]
            return _complement(ranges) if str(value[0][0]) == "NEGATE" else ranges
    raise ValueError("a pattern uses a look-around, a back-reference or another feature that a grammar lacks")


def _character(ranges: Ranges, escapes: bool) -> str:
    spans = [(max(a, c), min(b, d)) for a, b in ranges for c, d in _UNESCAPED if max(a, c) <= min(b, d)]
    options = ["[" + "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in spans) + "]"] if spans else []
    escaped = [c for c in '"\\\n\r\t' if any(low <= ord(c) <= high for low, high in ranges)]
    return either(options + [literal(json.dumps(c)[1:-1] if escapes else c) for c in escaped])


def _sequence(items: Any, escapes: bool) -> str:
    parts = []
    for kind, value in items:
        match str(kind):
            case "AT" if "BOUNDARY" not in str(value):
                continue
            case "SUBPATTERN":
                parts.append(_sequence(value[3], escapes))
            case "BRANCH":
                parts.append(either([_sequence(branch, escapes) for branch in value[1]]))
            case "MAX_REPEAT" | "MIN_REPEAT":
                parts.append(
                    repeated(
                        _sequence(value[2], escapes),
                        value[0],
                        None if value[1] == _regex_parser.MAXREPEAT else value[1],
                    )
                )
            case _:
                parts.append(_character(_ranges(kind, value), escapes))
    return f"""({" ".join(parts) or '""'})"""


def pattern(expression: str, escapes: bool = True) -> str:
    """The inside of a string whose whole value matches, with JSON's escapes or with none."""
    try:
        return _sequence(_regex_parser.parse(expression), escapes)
    except (re.error, OverflowError) as error:
        raise ValueError(f"a pattern is not a valid regular expression: {error}") from None
