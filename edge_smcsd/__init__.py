"""Faster local language models, by Sequential Monte Carlo speculative decoding on llama.cpp."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import ContextError, EdgeError, InputError, ModelError

if TYPE_CHECKING:
    from .llm import LLM
    from .loading import load
    from .reply import Reply

__all__ = ["LLM", "ContextError", "EdgeError", "InputError", "ModelError", "Reply", "load"]
_LATE = {"load": "loading", "LLM": "llm", "Reply": "reply"}


def __getattr__(name: str) -> Any:
    """llama.cpp and numba take a while to import, so they wait until they are needed."""
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_LATE[name]}", __name__), name)
