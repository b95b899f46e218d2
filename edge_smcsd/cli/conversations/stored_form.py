"""What a conversation's file must hold. It is apart so that pydantic is imported only when one is read."""

from typing import Any

from pydantic import BaseModel, ValidationError

from ...errors import InputError


class _Loading(BaseModel):
    draft: str = ""  # `load` checks the others


class _Stored(BaseModel):
    model: str | None = None
    system: str | None = None
    settings: dict[str, Any] | None = None
    messages: list[Any] | None = None
    loading: _Loading | None = None


def check(content: dict[str, Any]) -> None:
    try:
        _Stored.model_validate(content)
    except ValidationError as invalid:
        field = invalid.errors()[0]["loc"][-1]
        raise InputError(f"{field} has a value of the wrong kind") from None
