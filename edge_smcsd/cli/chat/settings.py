"""`/set` and `/show`, with Ollama's spellings too."""

from typing import Any

import click

from ...errors import InputError
from ...settings import OLLAMA_OPTIONS, Loading, Settings, from_ollama, parse, pick
from ...smc.method import resolve
from .. import options
from ..conversations.remote import Remote
from .session import Session

# Ollama's words, as an attribute of the session and its value.
_SWITCHES: dict[str, tuple[str, Any]] = {
    "verbose": ("verbose", True),
    "quiet": ("verbose", False),
    "format json": ("schema", "json"),
    "noformat": ("schema", None),
    "wordwrap": ("wraps", True),
    "nowordwrap": ("wraps", False),
    "history": ("keeps_lines", True),
    "nohistory": ("keeps_lines", False),
}
_SHORT = {"think": "think true", "nothink": "think false"}


def system(session: Session, text: str) -> None:
    conversation = session.talk.record.conversation
    if text:
        conversation.system = "" if text == "none" else text.removeprefix('"""').removesuffix('"""').strip()
    own = None if isinstance(session.model, Remote) else session.model.info.system
    shown = own if conversation.system is None else conversation.system
    session.say(
        f"System prompt: {shown}" if shown else "There is no system prompt, beyond any in the model's template."
    )


def _typed(name: str, kind: Any, value: str) -> Any:
    try:
        return click.types.convert_type(kind)(value)
    except click.BadParameter as error:
        raise InputError(f"{name}: {error.message}") from None


def change(session: Session, text: str) -> None:
    if text in _SWITCHES:
        setattr(session, *_SWITCHES[text])
        still_kept = text == "nohistory" and session.talk.record.keeps
        return session.say(f"Set {text}." + " The conversation is still kept; --no-save keeps nothing." * still_kept)
    kinds, conversation = options.SETTINGS, session.talk.record.conversation
    spelled, _, value = _SHORT.get(text, text).removeprefix("parameter").strip().partition(" ")
    spelled, value = spelled.replace("-", "_"), value.strip()
    name = OLLAMA_OPTIONS.get(spelled, spelled)
    if name == "system":
        return system(session, value)
    if name in ("ctx", "num_ctx"):
        if value:
            session.reload(**parse(Loading, {"ctx": _typed(name, int, value)}))
        return show(session, "info")
    if name and name not in kinds:
        raise InputError(f"There is no setting {name}; there are ctx, {', '.join(kinds)}.")
    if value:
        parsed = None if value == "default" else _typed(name, kinds[name], value)
        if text.startswith("parameter") or name != spelled:
            parsed = from_ollama({spelled: parsed}).get(name, parsed)
        resolve(pick(Settings, changed := conversation.settings | {name: parsed}))
        conversation.settings = options.checked(changed)
    values = {key: session.setting(key) for key in ([name] if name else kinds)}
    session.say("\n".join(f"{key} {'default' if now in (None, ()) else now}" for key, now in values.items()))


def show(session: Session, what: str) -> None:
    if what not in ("", "info", "system", "parameters", "template"):
        raise InputError("/show takes info, system, parameters or template.")
    info = None if isinstance(session.model, Remote) else session.model.info
    if what in ("", "info"):
        facts = {key: getattr(info, key) for key in ("target", "draft", "ctx", "kv_type", "threads", "kernels") if info}
        session.say("\n".join([session.name, *(f"{key} {value or 'none'}" for key, value in facts.items())]))
    if what in ("", "system"):
        system(session, "")
    if what in ("", "parameters"):
        change(session, "")
    if what == "template":
        session.say((info.chat_template or "The model has none.") if info else "Only the server knows it.")
