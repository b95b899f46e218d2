"""The errors that users can cause or mend. Each message is one line that names the cause."""


class EdgeError(Exception):
    """Base class of every error that edge-smcsd raises on purpose."""


class InputError(EdgeError, ValueError):
    """A setting, a message or a schema is wrong. `field` names it."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextError(InputError):
    """The prompt does not fit the context window."""

    tokens = 0  # of the prompt
    window = 0


class TooManyMedia(InputError):
    """A conversation holds more pictures and sounds than one prompt may."""


class ModelError(EdgeError):
    """A model cannot be found, fetched, paired, loaded or run."""
