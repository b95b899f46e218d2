"""What `run` and `chat` talk to: a model that they load, or a running server."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from ...api.loaded import Info
    from ...api.reply import Snapshot
    from ...api.selection import Selection


class Piece(Protocol):
    @property
    def text(self) -> str: ...

    @property
    def reasoning(self) -> str: ...


class Answer(Piece, Protocol):
    """As much of a `Reply` as the commands use."""

    @property
    def progress(self) -> tuple[int, int]: ...

    @property
    def latest_round(self) -> "Snapshot | None": ...

    @property
    def tokens(self) -> list[int] | None: ...

    @property
    def finish_reason(self) -> str: ...

    @property
    def misfit(self) -> str | None: ...

    @property
    def selection(self) -> "Selection | None": ...

    @property
    def stats(self) -> Any: ...

    def read(self, timeout: float | None = None) -> Sequence[Piece] | None: ...

    def cancel(self) -> None: ...

    def __iter__(self) -> Iterator[str]: ...


class Backend(Protocol):
    name: str
    defaults: dict[str, Any]  # of its replies' settings, as far as they are known

    @property
    def info(self) -> "Info | None":
        """None if only a server knows."""

    @property
    def dropped_messages(self) -> int | None:
        """The old ones that the last `chat` left out. None until that is known: a server tells at the reply's end."""

    def takes_media(self) -> bool:
        """Whether the model sees or hears."""

    def chat(self, messages: list[dict[str, Any]], *, system: str | None, **settings: Any) -> Answer:
        """The oldest turns give way to a full context."""

    def complete(self, prompt: str, **settings: Any) -> Answer: ...

    def close(self) -> None: ...
