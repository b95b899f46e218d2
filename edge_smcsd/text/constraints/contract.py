"""A caller's schema as a promise: a grammar holds what it can, and a validator then checks the whole."""

import copy
import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...errors import InputError
from .lark import Rules, leading
from .notation import JSON
from .parts import Schema, reachable
from .patterns import whole
from .relaxing import relaxed
from .schema import SELF_REFERENCE, normal, reply_schema, unusable
from .values import Values


@contextmanager
def refusing(field: str) -> Iterator[None]:
    """Whatever keeps a grammar from being built is the schema's fault."""
    try:
        yield
    except InputError:
        raise
    except RecursionError:
        raise unusable(f"{SELF_REFERENCE}, or is nested too deeply", field) from None
    except (ValueError, TypeError) as error:
        raise unusable(error, field) from None


def described_fault(place: Sequence[object], reason: str) -> str:
    path = ".".join(map(str, place))
    return f"{path:.100}: {reason:.300}" if place else f"{reason:.300}"


class Contract:
    def __init__(self, schema: Any, field: str) -> None:
        """`field` is the request's, for errors."""
        self.field = field
        self._schema = normal(schema, field)
        with refusing(field):
            self._validator = _validator_of(self._schema)

    @classmethod
    def of_reply(cls, schema: Any) -> "Contract":
        return cls(reply_schema(schema), "schema")

    @functools.cached_property
    def relaxed(self) -> Schema:
        with refusing(self.field):
            return relaxed(self._schema)

    def grammar(self, lead: str = "") -> str:
        """For a reply in JSON, after the text `lead`. Its required properties keep the order that its author chose."""
        with refusing(self.field):
            rules = Rules()
            value = Values(rules, self.relaxed, JSON, required_in_order=True).value(self.relaxed)
            return rules.grammar(f"{leading(lead)} {value}")

    def field_names(self) -> set[str]:
        """At any depth."""
        return {name for part in reachable([self._schema], self._schema) for name in part.get("properties", ())}

    def misfit(self, value: Any) -> str | None:
        """Why the value does not fit, if it does not."""
        try:
            error = next(self._validator.iter_errors(value), None)
        except ValueError as unreadable:  # such as half a surrogate pair
            return described_fault((), str(unreadable))
        return described_fault(error.instance_path, error.message) if error else None

    def misfit_of_text(self, text: str) -> str | None:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return "it is not whole JSON"
        return self.misfit(value)


def _validator_of(schema: Schema) -> Any:
    import jsonschema_rs

    document = copy.deepcopy(schema)
    for part in reachable([document], document):
        if "pattern" in part and part.get("format") != "date" and whole(part["pattern"]).anchored:
            part.pop("format", None)  # as in the grammar
    try:
        return jsonschema_rs.Draft202012Validator(document, validate_formats=True, offline=True)
    except jsonschema_rs.ValidationError as error:
        raise ValueError(described_fault(error.instance_path[-1:], error.message)) from None
