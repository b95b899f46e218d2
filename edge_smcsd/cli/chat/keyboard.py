"""Reading a message: line editing, history, pastes, blocks, and completion of commands."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from ... import files
from ...settings import MODES
from ...system import shell
from ...system.storage import make_private_file
from ..conversations.store import newest_first
from ..options import SETTINGS
from ..output import printable

BLOCK = '"""'


class Typed(NamedTuple):
    text: str
    may_be_command: bool


def _keys() -> KeyBindings:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("c-g")(lambda event: event.current_buffer.open_in_editor())
    return keys


class _Lines(FileHistory):
    def __init__(self, path: Path, keeps: Callable[[], bool]) -> None:
        super().__init__(path)
        self._keeps = keeps

    def store_string(self, string: str) -> None:
        if self._keeps():
            super().store_string(string)


def _history(keeps: Callable[[], bool]) -> History:
    with contextlib.suppress(OSError):
        path = files.data_folder() / "history"
        path.parent.mkdir(parents=True, exist_ok=True)
        make_private_file(path)
        return _Lines(path, keeps)
    return InMemoryHistory()


class _Commands(Completer):
    def __init__(self, commands: list[str]) -> None:
        self._commands = commands

    def _choices(self, command: str) -> Iterable[str]:
        if command == "/load":
            return [path.stem for path in newest_first()]
        return {"": self._commands, "/mode": MODES, "/set": SETTINGS}.get(command, ())

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        command, _, word = document.text_before_cursor.rpartition(" ")
        for choice in self._choices(command):
            if choice.startswith(word):
                yield Completion(choice, -len(word))


class Keyboard:
    def __init__(self, commands: Iterable[str], keeps: Callable[[], bool]) -> None:
        """Typed lines go to the disk while `keeps` holds. If it fails from the start, the file is never opened."""
        # Nothing here needs the cursor's position, and a terminal that does not report it would stall each prompt.
        os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")
        if shell.EDITOR:
            os.environ.setdefault("EDITOR", shell.EDITOR)
        self._session: PromptSession[str] = PromptSession(
            history=_history(keeps) if keeps() else InMemoryHistory(),
            key_bindings=_keys(),
            enable_open_in_editor=True,
            completer=_Commands(list(commands)),
            output=create_output(sys.stderr),
            complete_while_typing=Condition(lambda: self._session.default_buffer.text.startswith("/")),
            reserve_space_for_menu=4,
        )

    def confirms(self, question: str) -> bool:
        answer = PromptSession[str](output=create_output(sys.stderr)).prompt(printable(f"{question} [y/N] "))
        return answer.strip().lower() in ("y", "yes")

    def read(self) -> Typed:
        """A paste of several lines arrives as one."""
        text = self._session.prompt(">>> ")
        # Pasted code keeps its indentation.
        text = text.strip("\n").rstrip() if "\n" in text.strip() else text.strip()
        if text.startswith(("/system ", "/set system ")):
            while text.count(BLOCK) == 1:
                text += self._further_line()
            return Typed(text, may_be_command=True)
        if not text.startswith(BLOCK):
            return Typed(text, may_be_command="\n" not in text)
        text = text.removeprefix(BLOCK)
        while not text.rstrip().endswith(BLOCK):
            text += self._further_line()
        return Typed(text.rstrip().removesuffix(BLOCK).strip("\n"), may_be_command=False)

    def _further_line(self) -> str:
        return "\n" + self._session.prompt("... ")
