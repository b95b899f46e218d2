"""Faster local language models, by Sequential Monte Carlo speculative decoding on llama.cpp."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import ContextError, EdgeError, InputError, ModelError

__all__ = ["LLM", "ContextError", "Conversation", "EdgeError", "InputError", "ModelError", "Reply", "load"]

if TYPE_CHECKING:
    from .api.conversation import Conversation
    from .api.llm import LLM
    from .api.loading import load
    from .api.reply import Reply
else:
    _LATE = {"load": "loading", "LLM": "llm", "Reply": "reply", "Conversation": "conversation"}

    def __getattr__(name: str) -> Any:
        """llama.cpp and numba take a while to import, so they wait until they are needed."""
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".api.{_LATE[name]}", __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LATE]
