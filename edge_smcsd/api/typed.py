"""A Python type as a reply's schema."""

import inspect
import json
from collections.abc import Callable
from typing import Any, NamedTuple, get_origin

from ..errors import InputError
from ..text.constraints.contract import described_fault
from ..text.constraints.string_formats import LOCAL_DATE_TIME


class Typed(NamedTuple):
    schema: Any  # in JSON
    parse: Callable[[str], Any]


def typed(schema: Any) -> Typed:
    """Any type that pydantic knows. Other values of `schema` stay as they are."""
    if not isinstance(schema, type) and get_origin(schema) is None:
        return Typed(schema, json.loads)
    import pydantic.json_schema

    class Describer(pydantic.json_schema.GenerateJsonSchema):
        def datetime_schema(self, schema: Any) -> dict[str, Any]:
            """The standard's date-time has a zone, which `NaiveDatetime` refuses."""
            naive = {"pattern": f"^{LOCAL_DATE_TIME}$"} if schema.get("tz_constraint") == "naive" else {}
            return super().datetime_schema(schema) | naive

    try:
        if hasattr(schema, "model_validate_json"):
            takes_options = bool(inspect.signature(schema.model_json_schema).parameters)  # it may be overridden
            options = {"schema_generator": Describer} if takes_options else {}
            return Typed(schema.model_json_schema(**options), schema.model_validate_json)
        adapter = pydantic.TypeAdapter(schema)
        return Typed(adapter.json_schema(schema_generator=Describer), adapter.validate_json)
    except pydantic.PydanticUserError as error:
        raise InputError(f"schema: pydantic cannot describe {schema!r:.80} in JSON", "schema") from error


def reason_of(error: ValueError) -> str:
    """Why a text could not be parsed: for pydantic, the first field at fault."""
    if not hasattr(error, "errors"):
        return str(error)
    first = error.errors()[0]
    return described_fault(first["loc"], first["msg"])
