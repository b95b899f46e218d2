"""`/set` and `/show`, with Ollama's spellings too."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import click

from ...errors import InputError
from ...settings import OLLAMA_OPTIONS, Loading, Settings, from_ollama, parse, pick
from ...smc.method import resolve
from .. import options
from .session import Session


class _Switch(NamedTuple):
    attribute: str  # of the session
    value: Any


# By Ollama's words.
_SWITCHES = {
    "verbose": _Switch("verbose", value=True),
    "quiet": _Switch("verbose", value=False),
    "format json": _Switch("schema", value="json"),
    "noformat": _Switch("schema", value=None),
    "wordwrap": _Switch("wraps", value=True),
    "nowordwrap": _Switch("wraps", value=False),
    "history": _Switch("keeps_lines", value=True),
    "nohistory": _Switch("keeps_lines", value=False),
}
_SHORT = {"think": "think true", "nothink": "think false"}
_SHOWN_INFO = ("target", "draft", "ctx", "kv_type", "threads", "kernels")


def system(session: Session, text: str) -> None:
    conversation = session.talk.record.conversation
    if text == "none":
        conversation.system = ""
    elif text:
        conversation.system = text.removeprefix('"""').removesuffix('"""').strip()
    info = session.backend.info
    shown = info.system if info and conversation.system is None else conversation.system
    if shown:
        session.say(f"System prompt: {shown}")
    else:
        session.say("There is no system prompt, beyond any in the model's template.")


def _typed(name: str, kind: Any, value: str) -> Any:
    try:
        return click.types.convert_type(kind)(value)
    except click.BadParameter as error:
        raise InputError(f"{name}: {error.message}") from None


def _switch(session: Session, word: str) -> None:
    switch = _SWITCHES[word]
    setattr(session, switch.attribute, switch.value)
    if word == "nohistory" and session.talk.record.keeps:
        session.say(f"Set {word}. The conversation is still kept; --no-save keeps nothing.")
    else:
        session.say(f"Set {word}.")


def _set(session: Session, name: str, value: Any) -> None:
    """Nothing changes if it clashes with another setting."""
    conversation = session.talk.record.conversation
    changed = conversation.settings | {name: value}
    resolve(pick(Settings, changed))
    conversation.settings = options.checked(changed)


def _show_settings(session: Session, names: Iterable[str]) -> None:
    lines = []
    for name in names:
        value = session.setting(name)
        lines.append(f"{name} {'default' if value in (None, ()) else value}")
    session.say("\n".join(lines))


def change(session: Session, text: str) -> None:
    """Without a value it shows the setting, and without a name all of them."""
    if text in _SWITCHES:
        _switch(session, text)
        return
    spelled, _, value = _SHORT.get(text, text).removeprefix("parameter").strip().partition(" ")
    spelled = spelled.replace("-", "_")
    value = value.strip()
    name = OLLAMA_OPTIONS.get(spelled, spelled)
    if not name:
        _show_settings(session, options.SETTINGS)
    elif name == "system":
        system(session, value)
    elif name in ("ctx", "num_ctx"):
        if value:
            session.reload(**parse(Loading, {"ctx": _typed(name, int, value)}))
        _show_info(session)
    elif name in options.SETTINGS:
        if value:
            parsed = None if value == "default" else _typed(name, options.SETTINGS[name], value)
            if name == "grammar" and parsed:
                parsed = options.read_grammar(parsed)
            in_ollamas_words = text.startswith("parameter") or name != spelled
            _set(session, name, from_ollama({spelled: parsed}).get(name, parsed) if in_ollamas_words else parsed)
        _show_settings(session, [name])
    else:
        raise InputError(f"There is no setting {name}; there are ctx, {', '.join(options.SETTINGS)}.")


def _show_info(session: Session) -> None:
    lines = [session.backend.name]
    if info := session.backend.info:
        lines += [f"{name} {getattr(info, name) or 'none'}" for name in _SHOWN_INFO]
    session.say("\n".join(lines))


def _show_template(session: Session) -> None:
    if info := session.backend.info:
        session.say(info.chat_template or "The model has none.")
    else:
        session.say("Only the server knows it.")


def show(session: Session, what: str) -> None:
    if what not in ("", "info", "system", "parameters", "template"):
        raise InputError("/show takes info, system, parameters or template.")
    if what in ("", "info"):
        _show_info(session)
    if what in ("", "system"):
        system(session, "")
    if what in ("", "parameters"):
        _show_settings(session, options.SETTINGS)
    if what == "template":
        _show_template(session)
