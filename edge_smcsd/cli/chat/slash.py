"""The chat's loop and its slash commands."""

import dataclasses
import difflib
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
from rich.table import Table
from rich.text import Text

from ...errors import EdgeError, InputError
from .. import options
from ..conversations import store
from ..conversations.question import Part, attachment, named_media, question, unquoted
from ..conversations.saved import SavedConversation
from . import settings
from .keyboard import Keyboard, Typed
from .session import Session

KEYS = 'Ctrl-C stops a reply. Alt-Enter starts a new line, as does a block in """. Ctrl-G opens your $EDITOR.'
_ALIASES = {"/exit": "/bye", "/quit": "/bye", "/?": "/help"}


class SlashCommand(NamedTuple):
    takes: str
    help: str
    run: Callable[[str], None]


class Commands:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._talk = session.talk
        self._say = session.say
        self._attached: list[Part] = []  # files for the next message
        self._commands = {
            "/help": SlashCommand("", "this list", self._help),
            "/system": SlashCommand(
                "[TEXT]", 'show or set the system prompt; "none" removes it', partial(settings.system, session)
            ),
            "/mode": SlashCommand(
                "[MODE]",
                "show or set the mode: smc, exact, paper or plain",
                lambda mode: settings.change(session, f"mode {mode}"),
            ),
            "/set": SlashCommand(
                "[NAME VALUE]", 'show or change a setting; "default" resets it', partial(settings.change, session)
            ),
            "/show": SlashCommand(
                "[WHAT]", "the model's info, system, parameters or template", partial(settings.show, session)
            ),
            "/model": SlashCommand("[NAME]", "show the model, or go on with another", self._model),
            "/file": SlashCommand("PATH", "add a text, a picture or a sound to the next message", self._file),
            "/retry": SlashCommand("", "answer the last message again", self._retry),
            "/edit": SlashCommand("", "change the last message in your $EDITOR, and answer it again", self._edit),
            "/undo": SlashCommand("", "take back the last message and its reply", self._undo),
            "/history": SlashCommand("", "this conversation so far", self._history),
            "/clear": SlashCommand("", "start a new conversation; the old one is kept", self._clear),
            "/save": SlashCommand("NAME", "keep a copy of this conversation under a name", self._save),
            "/load": SlashCommand("NAME", "go on from one, with the present model", self._load),
            "/markdown": SlashCommand(
                "[on|off]", "show bold text and code in colour, or the bare text", self._markdown
            ),
            "/stats": SlashCommand("", "the last reply's figures", self._stats),
            "/bye": SlashCommand("", "leave, as Ctrl-D does", _leave),
        }
        self._keyboard = Keyboard(self._commands, lambda: self._talk.record.keeps and session.keeps_lines)

    @property
    def _conversation(self) -> SavedConversation:
        return self._talk.record.conversation

    def run(self) -> None:
        mode = self._session.setting("mode")
        running = self._session.backend.name + (f", mode {mode}" if mode else "")
        self._say(f"{running}. /help lists the commands; Ctrl-D leaves.")
        self._recap()
        while True:
            try:
                self._take(self._keyboard.read())
            except EOFError:
                return
            except KeyboardInterrupt:
                self._say("Use Ctrl-D or /bye to leave.")
            except EdgeError as error:
                self._say(str(error), "red")

    def _take(self, typed: Typed) -> None:
        before = repr(self._conversation)
        was_command = typed.may_be_command and self._obeyed(typed.text)
        if not was_command:
            self._send(typed.text)
        elif self._conversation.messages and repr(self._conversation) != before:
            self._talk.record.save()

    def _send(self, text: str) -> None:
        paths, words = named_media(text)
        if paths and words and not self._session.backend.takes_media():  # so the user can only be speaking of a file
            paths = []
            words = text
        self._attached += [attachment(path) for path in paths]
        for path in paths:
            self._say(f"{path.name} goes with {'this' if words else 'your next'} message.")
        if words.strip():
            asked = question([*self._attached, words])
            self._attached = []
            self._session.answer([*self._conversation.messages, asked])

    def _obeyed(self, text: str) -> bool:
        """False for a message, which may begin with a path."""
        found = re.fullmatch(r"(/[\w?]*)(?:\s+(.*))?", text, re.S)
        if not found:
            return False
        word, argument = found.groups(default="")
        name = _ALIASES.get(word.lower(), word.lower())
        if name in self._commands:
            self._commands[name].run(argument)
            return True
        # With more words after it, a word must be closer to count as a mistyped command.
        close = difflib.get_close_matches(name, self._commands, n=1, cutoff=0.75 if argument else 0.6)
        if argument and (os.path.exists(word) or not close):
            return False
        hint = f"did you mean {close[0]}? " if close else ""
        raise InputError(f"Unknown command {name}; {hint}/help lists them.")

    def _help(self, _: str) -> None:
        grid = Table.grid(padding=(0, 2))
        for name, command in self._commands.items():
            grid.add_row(Text(f"{name} {command.takes}"), Text(command.help))
        self._say(grid)
        self._say(KEYS)

    def _recap(self) -> None:
        if messages := self._conversation.messages:
            self._say(f"Continuing after {len(messages)} messages. The last:\n{messages[-1]['content'][-400:]}\n")

    def _model(self, text: str) -> None:
        if text:
            self._session.reload(model=unquoted(text))
        self._say(f"Model: {self._session.backend.name}")

    def _file(self, text: str) -> None:
        if not text:
            raise InputError("Give a path: /file PATH")
        path = Path(unquoted(text))
        self._attached.append(attachment(path))
        self._say(f"{path.name} goes with your next message.")

    def _last_asked(self) -> int:
        asked = [i for i, message in enumerate(self._conversation.messages) if message["role"] == "user"]
        if not asked:
            raise InputError("There is no message yet.")
        return asked[-1]

    def _retry(self, _: str) -> None:
        self._session.answer(self._conversation.messages[: self._last_asked() + 1], seed=None)

    def _edit(self, _: str) -> None:
        messages = self._conversation.messages
        last = self._last_asked() if messages else 0
        try:
            text = click.edit(messages[last]["content"] if messages else "", extension=".md")
        except (click.ClickException, UnicodeError) as error:
            raise InputError(str(error)) from None
        if text is None or not text.strip():
            self._say("Nothing was changed.")
            return
        before = messages[last] if messages else {"role": "user"}
        self._session.answer([*messages[:last], {**before, "content": text.rstrip("\n")}])

    def _undo(self, _: str) -> None:
        del self._conversation.messages[self._last_asked() :]
        self._talk.record.save()
        self._say("Took back the last message.")

    def _history(self, _: str) -> None:
        self._say(self._conversation.transcript() or "There is no message yet.", "none")

    def _go_on_with(self, record: store.Record, conversation: SavedConversation) -> None:
        present = self._conversation
        record.conversation = dataclasses.replace(conversation, model=present.model, loading=present.loading)
        self._talk.record = record
        self._talk.dropped = 0
        self._attached = []

    def _clear(self, _: str) -> None:
        if self._conversation.messages:
            emptied = dataclasses.replace(self._conversation, messages=[])
            self._go_on_with(store.Record(self._talk.record.keeps), emptied)
        self._attached = []
        self._talk.record.save()
        self._say("Cleared the conversation.")

    def _save(self, name: str) -> None:
        if not name:
            raise InputError("Give a name: /save NAME")
        path = store.path_of(name)
        asking = f"Another conversation is called {name}. Overwrite it?"
        if self._would_lose(path) and not self._keyboard.confirms(asking):
            self._say("Not saved.")
            return
        self._conversation.save(path)
        self._say(f"Saved to {path}")

    def _would_lose(self, path: Path) -> bool:
        """Nothing is lost if this conversation only goes on from the one that is there."""
        if not os.path.exists(path):
            return False
        try:
            earlier = SavedConversation.read(path).messages
        except InputError:
            problem = f"{path} exists and is not a conversation that we can read"
            raise InputError(f"{problem}; choose another name.") from None
        return earlier != self._conversation.messages[: len(earlier)]

    def _load(self, name: str) -> None:
        record = store.Record(self._talk.record.keeps, store.find(name))
        settings = options.checked(record.conversation.settings)
        self._go_on_with(record, dataclasses.replace(record.conversation, settings=settings))
        self._recap()

    def _markdown(self, text: str) -> None:
        if text not in ("", "on", "off"):
            raise InputError("/markdown takes on or off.")
        self._session.markdown = text == "on" if text else not self._session.markdown
        self._say(f"Markdown is {'on' if self._session.markdown else 'off'}.")

    def _stats(self, _: str) -> None:
        if not self._session.stats:
            raise InputError("There is no reply yet.")
        lines = []
        for name, value in vars(self._session.stats).items():
            lines.append(f"{name:<18} {round(value, 3) if isinstance(value, float) else value}")
        self._say("\n".join(lines))


def _leave(_: str) -> None:
    raise EOFError
