"""`chat`."""

import os
import sys
from typing import Any

import click

from ...errors import InputError
from .. import options
from ..run import answer_once, read_prompt
from .conversation import LATEST, Conversation, path_of


@click.command()
@click.option(
    "-c", "--continue", "resume", is_flag=True, help="Go on with the last conversation, its model and its settings."
)
@click.option("--show-particles", is_flag=True, help="Draw the particles live; runs 4 unless --particles is given.")
@options.model_options
def chat(resume: bool, show_particles: bool, **given: Any) -> None:
    """Talk to a model. With piped input, print one reply and leave."""
    loading, settings = options.split(given)
    if resume and not path_of(LATEST).exists():
        raise InputError("there is no conversation to continue yet")
    conversation = Conversation.read(path_of(LATEST)) if resume else Conversation()
    conversation.settings = options.checked(conversation.settings | settings)
    conversation.system = loading.pop("system", conversation.system)
    if model := loading.get("model", conversation.model):
        loading["model"] = conversation.model = os.path.abspath(model) if os.path.isfile(model) else model
    if not sys.stdin.isatty():
        conversation.messages.append({"role": "user", "content": read_prompt(())})
        text = answer_once(conversation.messages, loading, {**conversation.settings, "system": conversation.system})
        if resume:
            conversation.messages.append({"role": "assistant", "content": text})
            conversation.save(path_of(LATEST))
        return
    from ... import load
    from .session import Session

    with load(**options.for_one_user(loading, {"particles": 4 * show_particles, **conversation.settings})) as llm:
        Session(llm, conversation, show_particles).run()
