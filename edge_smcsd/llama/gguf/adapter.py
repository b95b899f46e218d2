"""A LoRA adapter, as users name it. It needs no llama.cpp."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError

NONE = "none"  # sets aside those that a name brings
LARGEST_SCALE = 100
_SCALED = re.compile(r"(.+):\s*([-+]?(?:\d+\.?\d*|\.\d+))", re.S)
Spelled = str | os.PathLike[str]


class Adapter(NamedTuple):
    path: Path
    scale: float = 1.0

    def __str__(self) -> str:
        return str(self.path) if self.scale == 1 else f"{self.path}:{self.scale:.9f}".rstrip("0").rstrip(".")


def _adapter(spelled: str, folder: Path) -> Adapter:
    whole = (folder / os.path.expanduser(spelled)).absolute()
    scaled = _SCALED.fullmatch(spelled)
    if not scaled or os.path.isfile(whole):
        return Adapter(whole)
    scale = float(scaled[2])
    if abs(scale) > LARGEST_SCALE:
        raise InputError(f"lora: a scale must be from -{LARGEST_SCALE} to {LARGEST_SCALE}, not {scale:g}", "lora")
    return Adapter((folder / os.path.expanduser(scaled[1])).absolute(), scale)


def adapters_in(given: Spelled | Sequence[Spelled] | None, folder: Path = Path()) -> tuple[Adapter, ...]:
    """The value of `lora`: FILE or FILE:SCALE, or a list of them. Relative paths start at `folder`."""
    listed = [given] if isinstance(given, str | os.PathLike) else given or []
    return tuple(_adapter(os.fspath(one), folder) for one in listed if one != NONE)


def from_anywhere(given: Spelled | Sequence[Spelled], folder: Path = Path()) -> list[str]:
    """The same value, for a file that will be read in another folder."""
    return list(map(str, adapters_in(given, folder)))
