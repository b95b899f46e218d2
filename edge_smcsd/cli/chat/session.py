"""The chat's loop and its slash commands."""

import dataclasses
import difflib
import re
from collections.abc import Callable
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from ...api.llm import LLM
from ...api.reply import Stats
from ...errors import ContextError, EdgeError, InputError
from ...settings import DEFAULTS, Settings, pick, resolve
from .. import options
from ..output import printable
from .conversation import LATEST, Conversation, path_of, saved_names
from .keyboard import Keyboard
from .render import Screen, speed_line

HELP = """\
/system [TEXT]      show or set the system prompt; "none" removes it
/mode [MODE]        show or set the mode: smc, exact, paper or plain
/set [NAME VALUE]   show or change a setting, as in /set temperature 0.2; "default" resets it
/retry              answer the last message again
/clear              start a new conversation
/save NAME          keep this conversation
/load NAME          go back to one
/stats              the last reply's figures
/bye                leave, as Ctrl-D does
Ctrl-C stops a reply. Put \"\"\" around a message of several lines."""
WATCHED_PARTICLES = 4


class Session:
    def __init__(self, llm: LLM, conversation: Conversation, show_particles: bool) -> None:
        self._llm, self._conversation, self._show_particles = llm, conversation, show_particles
        self._out, self._notes = Console(highlight=False), Console(stderr=True, highlight=False)
        self._first_kept = 0  # the oldest message that still fits the context
        self._stats: Stats | None = None
        self._commands: dict[str, Callable[[str], None]] = {
            "/help": lambda _: self._say(HELP),
            "/system": self._system,
            "/mode": self._mode,
            "/set": self._set,
            "/retry": self._retry,
            "/clear": self._clear,
            "/save": self._save,
            "/load": self._load,
            "/stats": self._show_stats,
            "/bye": _leave,
        }

    def _say(self, text: str, style: str = "dim") -> None:
        self._notes.print(Text(printable(text), style), soft_wrap=True)

    def run(self) -> None:
        keyboard = Keyboard(self._commands)
        self._say(f"{self._llm.info.name}, mode {self._setting('mode')}. /help lists the commands; Ctrl-D leaves.")
        self._recap()
        while True:
            try:
                text, may_be_command = keyboard.read()
                if may_be_command and (command := re.fullmatch(r"(/[\w?]*)(?:\s+(.*))?", text, re.S)):
                    self._command(command[1].lower(), command[2] or "")
                elif text.strip():
                    self._answer([*self._conversation.messages, {"role": "user", "content": text}])
            except EOFError:
                return
            except KeyboardInterrupt:
                self._say("Use Ctrl-D or /bye to leave.")
            except EdgeError as error:
                self._say(str(error), "red")

    def _command(self, name: str, argument: str) -> None:
        name = {"/exit": "/bye", "/quit": "/bye", "/?": "/help"}.get(name, name)
        if name not in self._commands:
            close = difflib.get_close_matches(name, self._commands, 1)
            raise InputError(
                f"Unknown command {name}; {f'did you mean {close[0]}? ' if close else ''}/help lists them."
            )
        self._commands[name](argument)

    def _fitting(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Drop whole old turns until a reply has room. It drops plenty, since each time means reading all again."""
        window, first = self._llm.info.ctx, self._first_kept
        starts = [first, *(i for i in range(first + 1, len(messages)) if messages[i]["role"] == "user")]
        for start in starts:
            try:
                length = self._llm.prompt_length(messages[start:], system=self._conversation.system)
            except ContextError:
                if start == starts[-1]:
                    raise
                continue
            if start == starts[-1] or length <= (window - min(512, window // 4) if start == first else window * 0.6):
                break
        if start > first:
            self._say(
                f"The context is full: the model no longer sees the {start} oldest messages. The system prompt stays."
            )
        self._first_kept = start
        return messages[start:]

    def _answer(self, messages: list[dict[str, Any]], **overrides: Any) -> None:
        conversation = self._conversation
        watching: dict[str, Any] = {"watch": True, "particles": WATCHED_PARTICLES} if self._show_particles else {}
        if self._setting("mode") == "paper":
            watching.pop("particles", None)
        reply = self._llm.chat(
            self._fitting(messages), system=conversation.system, **watching | conversation.settings | overrides
        )
        screen = Screen(self._out)
        while True:
            try:
                screen.show(reply)
                break
            except KeyboardInterrupt:
                reply.cancel()
        self._stats = reply.stats
        ending = {"cancelled": "; stopped", "length": "; cut at the length limit"}.get(reply.finish_reason, "")
        self._say(speed_line(reply.stats) + ending + "\n")
        conversation.messages = [*messages, {"role": "assistant", "content": reply.text}]
        conversation.save(path_of(LATEST))

    def _recap(self) -> None:
        if messages := self._conversation.messages:
            self._say(f"Continuing after {len(messages)} messages. The last:\n{messages[-1]['content'][-400:]}\n")

    def _setting(self, name: str) -> Any:
        return (self._llm.defaults | self._conversation.settings).get(name, DEFAULTS.get(name))

    def _system(self, text: str) -> None:
        if text:
            self._conversation.system = "" if text == "none" else text
        system = self._llm.info.system if self._conversation.system is None else self._conversation.system
        self._say(
            f"System prompt: {system}" if system else "There is no system prompt, beyond any in the model's template."
        )

    def _mode(self, mode: str) -> None:
        self._set(f"mode {mode}")

    def _set(self, text: str) -> None:
        kinds = options.SETTINGS
        name, _, value = text.removeprefix("parameter ").partition(" ")
        name, value = name.replace("-", "_"), value.strip()
        if name == "system":
            return self._system(value)
        if name and name not in kinds:
            raise InputError(f"There is no setting {name}; there are {', '.join(kinds)}.")
        if value:
            try:
                parsed = None if value == "default" else click.types.convert_type(kinds[name])(value)
            except click.BadParameter as error:
                raise InputError(f"{name}: {error.message}") from None
            resolve(pick(Settings, changed := self._conversation.settings | {name: parsed}))
            self._conversation.settings = options.checked(changed)
        values = {key: self._setting(key) for key in ([name] if name else kinds)}
        self._say("\n".join(f"{key} {'default' if now in (None, ()) else now}" for key, now in values.items()))

    def _retry(self, _: str) -> None:
        asked = [i for i, message in enumerate(self._conversation.messages) if message["role"] == "user"]
        if not asked:
            raise InputError("There is nothing to retry yet.")
        self._answer(self._conversation.messages[: asked[-1] + 1], seed=None)

    def _clear(self, _: str) -> None:
        self._conversation.messages, self._first_kept = [], 0
        self._say("Cleared the conversation.")

    def _save(self, name: str) -> None:
        if not name:
            raise InputError("Give a name: /save NAME")
        if (path := path_of(name)).exists():
            try:
                Conversation.read(path)
            except InputError:
                raise InputError(
                    f"{path} exists and is not a conversation that we can read; choose another name."
                ) from None
        self._conversation.save(path)
        self._say(f"Saved to {path}")

    def _load(self, name: str) -> None:
        if not name or not path_of(name).exists():
            raise InputError(
                f"Give the name of a saved conversation: {', '.join(saved_names()) or 'there are none yet'}."
            )
        loaded = Conversation.read(path_of(name))
        loaded.model, loaded.settings = self._conversation.model, options.checked(loaded.settings)
        self._conversation = loaded
        self._first_kept = 0
        self._recap()

    def _show_stats(self, _: str) -> None:
        if not self._stats:
            raise InputError("There is no reply yet.")
        figures = dataclasses.asdict(self._stats) | {"kernels": self._llm.info.kernels}
        self._say("\n".join(f"{name:<18} {round(v, 3) if isinstance(v, float) else v}" for name, v in figures.items()))


def _leave(_: str) -> None:
    raise EOFError
