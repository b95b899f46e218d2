"""Walking through a JSON Schema."""

from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
DEFINITIONS = "#/$defs/"

# Keywords that hold further parts: one, a list of them, or a map of them.
SINGLES = (
    *("items", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
)
LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
MAPS = ("properties", "patternProperties", "dependentSchemas")
IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas")  # of the same value


def resolved(reference: str, document: Any) -> Any:
    if reference != "#" and not reference.startswith("#/"):
        raise ValueError("only references within the schema are followed")
    found = document
    try:
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"{reference:.80} refers to nothing") from None
    return found


def inner_parts(part: Schema, keywords: Iterable[str] = (*SINGLES, *LISTS, *MAPS)) -> Iterator[Any]:
    for keyword in keywords:
        if keyword not in part:
            continue
        if keyword in SINGLES:
            yield part[keyword]
        elif keyword in LISTS:
            yield from part[keyword]
        else:
            yield from part[keyword].values()


def reachable(starts: Iterable[Any], document: Schema) -> Iterator[Schema]:
    """Each part that is an object, once, through references too. A part may be changed when it is given out."""
    waiting = list(starts)
    seen: dict[int, Schema] = {}  # the part is held, so that its id cannot pass to another
    while waiting:
        part = waiting.pop()
        if isinstance(part, bool) or id(part) in seen:
            continue
        seen[id(part)] = part
        yield part
        waiting += inner_parts(part)
        if "$ref" in part:
            waiting.append(resolved(part["$ref"], document))


def standalone(part: Schema, document: Schema) -> Schema:
    """Of a normal schema: the part, with the definitions that it needs."""
    references = {inner["$ref"] for inner in reachable([part], document) if "$ref" in inner}
    definitions = {reference.removeprefix(DEFINITIONS): resolved(reference, document) for reference in references}
    return part | {"$defs": dict(sorted(definitions.items()))}
