"""What `run` and `chat` share: their text, the conversation that they go on with, and printing one reply."""

import itertools
import sys
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from ... import files
from ...errors import EdgeError
from ...models.pairs import set_up_of
from ...progress import progress_bar
from ...settings import DEFAULT_MODEL, FORMS, Rules, has_rules
from ...system.console import is_terminal
from .. import options, signals
from ..command_check import CommandCheck, check_options
from ..output import note, print_json, printable
from . import opening
from .backend import Answer, Backend
from .store import Record

PATIENCE_SECONDS = 1.0  # before the reading of a prompt is shown
FRAME_SECONDS = 0.2
_OF_ONE_QUESTION = {*FORMS, *Rules.__annotations__}  # as a schema is


_CONTINUE = click.option(
    "-c", "--continue", "continues", is_flag=True, help="Go on with the last conversation, its model and its settings."
)


def talk_options(command: options.Command) -> options.Command:
    return options.decorated(command, [options.model_options, check_options, _CONTINUE, opening.server_option])


def piped_text() -> str:
    if sys.stdin is None or is_terminal(sys.stdin):
        return ""
    return files.read_stream(sys.stdin.buffer, "the piped input")


@dataclass
class Talk:
    record: Record
    loading: dict[str, Any]
    server: str | None
    check: CommandCheck | None = None  # never saved: opening a file must run no program
    unsaved: dict[str, Any] = field(default_factory=dict)  # settings
    dropped: int = 0  # old messages that the last prompt left out

    @classmethod
    def begin(
        cls, source: Path | None, server: str | None, check: CommandCheck | None, once: bool, **given: Any
    ) -> "Talk":
        """The options that are given replace those of the conversation in `source`. `once`: it asks one question."""
        signals.catch_termination()
        loading, settings = options.split(given)
        unsaved = {name: settings.pop(name) for name in _OF_ONE_QUESTION & settings.keys()} if once else {}
        opening.check_remote(server, loading)
        record = Record(keeps=not given["no_save"], source=source)
        conversation = record.conversation
        conversation.settings = options.checked(conversation.settings | settings)
        if not conversation.model and not server:
            conversation.model = DEFAULT_MODEL
        return cls(record=record, loading=conversation.use(loading), server=server, check=check, unsaved=unsaved)

    @property
    def searches(self) -> bool:
        return bool(self.check) or has_rules(self._settings())

    def _settings(self) -> dict[str, Any]:
        """With those that the model's name brings, as far as they are known here."""
        set_up = {} if self.server else set_up_of(self.loading.get("model", DEFAULT_MODEL))
        return set_up | self.record.conversation.settings | self.unsaved

    def _arguments(self) -> dict[str, Any]:
        """Of a reply."""
        arguments = self.record.conversation.settings | self.unsaved
        if self.searches and not self.server:
            arguments |= {"check": self.check, "watch": True}
        return arguments

    def open(self, **expected: Any) -> Backend:
        """`expected` are settings that its replies will have, unless the conversation has its own."""
        settings = expected | self.record.conversation.settings
        loading = self.loading if self.server else options.for_one_user(self.loading, settings)
        return opening.open_backend(self.server, loading)

    def ask(self, backend: Backend, messages: list[dict[str, Any]], **overrides: Any) -> Answer:
        """The question is kept at once, and `keep` adds the reply."""
        conversation = self.record.conversation
        reply = backend.chat(messages, system=conversation.system, **self._arguments() | overrides)
        try:
            self._note_dropped(backend)
            conversation.messages = messages
            self.record.save()
        except BaseException:  # such as Ctrl-C, after which a server would write on
            reply.cancel()
            raise
        return reply

    def keep(self, backend: Backend, reply: Answer) -> None:
        self.record.conversation.messages.append({"role": "assistant", "content": reply.text})
        self.record.save()
        self._note_dropped(backend)

    def _note_dropped(self, backend: Backend) -> None:
        dropped = backend.dropped_messages
        if dropped is None:
            return
        if dropped > self.dropped:
            lost = f"the model no longer sees the {dropped} oldest messages"
            note(f"The context is full: {lost}. The system prompt stays.")
        self.dropped = dropped

    def answer_once(self, asked: dict[str, Any], schema: Any = None, raw: bool = False, as_json: bool = False) -> None:
        conversation = self.record.conversation
        with closing(self.open()) as backend:
            if raw:
                settings = {name: value for name, value in self._arguments().items() if name != "think"}
                reply = backend.complete(asked["content"], schema=schema, **settings)
            else:
                reply = self.ask(backend, [*conversation.messages, asked], schema=schema)
            try:
                _print(reply, as_json, shows_particles=self.searches and not self.server)
            finally:
                reply.cancel()
                if not raw:
                    self.keep(backend, reply)
            self._report(reply, form="JSON" if schema is not None else self._form())

    def _form(self) -> str | None:
        return "answer" if any(map(self._settings().get, FORMS)) else None

    def _report(self, reply: Answer, form: str | None) -> None:
        """Raises unless the reply is what was asked for. `form` is what a grammar held it to be."""
        if reply.finish_reason == "length":
            self._report_cut(reply, form)
        elif reply.misfit:
            raise EdgeError(reply.misfit)
        selection = reply.selection
        if selection and selection.failure:
            raise EdgeError(selection.failure)
        if selection and selection.vote:
            note(f"The answer {selection.vote}.")

    def _report_cut(self, reply: Answer, form: str | None) -> None:
        at_limit = reply.stats.completion_tokens == self._settings().get("max_tokens")
        cause = "at --max-tokens" if at_limit else "because the context is full; raise --ctx"
        if self.server and not at_limit:
            cause = "at the server's limit, or because the context is full; raise --max-tokens or --ctx"
        if form:
            raise EdgeError(f"the {form} is unfinished: the reply was cut {cause}")
        note(f"The reply was cut {cause}.")


def _described(reply: Answer) -> dict[str, Any]:
    return {
        "text": reply.text,
        "reasoning": reply.reasoning,
        "tokens": reply.tokens,
        "finish_reason": reply.finish_reason,
        "stats": vars(reply.stats) if reply.stats else None,
        **(reply.selection.as_json() if reply.selection else {}),
    }


def _first_text(reply: Answer, shows_particles: bool) -> str:
    """A long prompt's progress is shown meanwhile, and then on a terminal any candidates."""
    chunks = reply.read(FRAME_SECONDS if shows_particles else PATIENCE_SECONDS)
    if chunks == [] and _is_reading(reply):
        with progress_bar("Reading the prompt") as progress:
            while (chunks := reply.read(FRAME_SECONDS)) == [] and _is_reading(reply):
                progress(*reply.progress)
    if chunks == [] and shows_particles and is_terminal(sys.stderr):
        return _after_watching(reply)
    return "".join(chunk.text for chunk in chunks or ())


def _is_reading(reply: Answer) -> bool:
    done, total = reply.progress
    return done < total - 1  # its last token is read in the first round


def _after_watching(reply: Answer) -> str:
    from rich.console import Console
    from rich.live import Live

    from ..particles import particles

    console = Console(stderr=True)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        while (chunks := reply.read(FRAME_SECONDS)) is not None:
            if text := "".join(chunk.text for chunk in chunks):
                return text
            if reply.latest_round:
                live.update(particles(reply.latest_round, console.width), refresh=True)
    return ""


def _print(reply: Answer, as_json: bool, shows_particles: bool) -> None:
    first = _first_text(reply, shows_particles)
    if as_json:
        print_json(_described(reply))
        return
    for piece in itertools.chain([first], reply):
        print(printable(piece), end="", flush=True)
    print(flush=True)
