"""What `run` and `chat` share: their text, the conversation that they go on with, and printing one reply."""

import itertools
import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click

from ... import files
from ...errors import EdgeError, InputError
from ...progress import progress_bar
from ...settings import DEFAULT_MODEL
from ...text.trimming import trimmed
from .. import options
from ..output import note, print_json, printable
from . import backend
from .backend import Answer, Model
from .remote import Remote, RemoteReply
from .store import Record

PATIENCE_SECONDS = 1.0  # before the reading of a prompt is shown


def talk_options(command: options.Command) -> options.Command:
    text = "Go on with the last conversation, its model and its settings."
    command = click.option("-c", "--continue", "continues", is_flag=True, help=text)(command)
    text = "Keep nothing: no conversation, no typed lines and no prompts on the disk."
    command = click.option("--no-save", is_flag=True, envvar="EDGE_SMCSD_NO_SAVE", show_envvar=True, help=text)(command)
    return backend.server_option(options.model_options(command))


def attachment(path: Path) -> str:
    return f"File {path.name}:\n{files.read_text(path).rstrip()}"


def piped_text() -> str:
    return "" if sys.stdin is None or sys.stdin.isatty() else files.read_stream(sys.stdin.buffer, "the piped input")


def joined(parts: Iterable[str]) -> str:
    if not (prompt := "\n\n".join(filter(None, parts))):
        raise InputError("there is no prompt: give one as an argument, or pipe it in")
    return prompt


@dataclass
class Talk:
    record: Record
    loading: dict[str, Any]
    server: str | None
    dropped: int = 0  # old messages that the last prompt left out

    @classmethod
    def begin(cls, source: Path | None, no_save: bool, server: str | None, **given: Any) -> "Talk":
        loading, settings = options.split(given)
        backend.check_remote(server, loading)
        conversation = (record := Record(not no_save, source)).conversation
        conversation.settings = options.checked(conversation.settings | settings)
        conversation.model = conversation.model or (None if server else DEFAULT_MODEL)
        return cls(record, conversation.use(loading) | ({"disk_cache": 0} if no_save else {}), server)

    def open(self, **expected: Any) -> Model:
        return backend.open_model(
            self.server, options.for_one_user(self.loading, expected | self.record.conversation.settings)
        )

    def ask(self, model: Model, messages: list[dict[str, Any]], **overrides: Any) -> Answer:
        """The question is kept at once, and `keep` adds the reply."""
        conversation = self.record.conversation
        settings = {**conversation.settings, **overrides, "system": conversation.system}
        if isinstance(model, Remote):
            reply: Answer = model.chat(messages, **settings)
        else:
            kept = trimmed(messages, partial(model.prompt_length, system=conversation.system), model.info.ctx)
            reply = model.chat(kept, **settings)
            self._forget(len(messages) - len(kept))
        conversation.messages = messages
        self.record.save()
        return reply

    def keep(self, reply: Answer) -> None:
        self.record.conversation.messages.append({"role": "assistant", "content": reply.text})
        self.record.save()
        if isinstance(reply, RemoteReply):
            self._forget(reply.dropped_messages)

    def _forget(self, messages: int) -> None:
        if messages > self.dropped:
            lost = f"the model no longer sees the {messages} oldest messages"
            note(f"The context is full: {lost}. The system prompt stays.")
        self.dropped = messages

    def answer_once(self, text: str, schema: Any = None, raw: bool = False, as_json: bool = False) -> None:
        conversation = self.record.conversation
        with closing(self.open()) as model:
            if raw:
                reply = model.complete(
                    text, schema=schema, **{k: v for k, v in conversation.settings.items() if k != "think"}
                )
            else:
                reply = self.ask(model, [*conversation.messages, {"role": "user", "content": text}], schema=schema)
            try:
                _print(reply, as_json)
            finally:
                reply.cancel()
                if not raw:
                    self.keep(reply)
            if reply.finish_reason == "length":
                limit = conversation.settings.get("max_tokens")
                cause = (
                    "at --max-tokens"
                    if limit == reply.stats.completion_tokens
                    else "because the context is full; raise --ctx"
                )
                if schema is not None:
                    raise EdgeError(f"the JSON is unfinished: the reply was cut {cause}")
                note(f"The reply was cut {cause}.")


def described(reply: Answer) -> dict[str, Any]:
    results = {"text": reply.text, "reasoning": reply.reasoning, "tokens": reply.tokens}
    return {**results, "finish_reason": reply.finish_reason, "stats": vars(reply.stats)}


def _print(reply: Answer, as_json: bool) -> None:
    chunks = reply.read(PATIENCE_SECONDS)
    if chunks == [] and reply.progress[0] < reply.progress[1] - 1:
        with progress_bar("Reading the prompt") as progress:
            while (chunks := reply.read(0.2)) == []:
                progress(*reply.progress)
    if as_json:
        return print_json(described(reply))
    for piece in itertools.chain((chunk.text for chunk in chunks or ()), reply):
        print(printable(piece), end="", flush=True)
    print(flush=True)
