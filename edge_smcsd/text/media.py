"""Pictures and sounds on their way through a chat template, where each is a mark in its message's text."""

import itertools
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..errors import InputError, TooManyMedia
from ..media.medium import Medium, media_of
from .messages import Message

MOST_MEDIA = 64  # in one conversation
_EDGE = "\ufdd2"  # a noncharacter


def with_attached(messages: Sequence[Mapping[str, Any]], images: object, audio: object) -> Sequence[Mapping[str, Any]]:
    """The arguments of `chat` join the user's last message."""
    return with_images(messages, [*media_of(images, "images"), *media_of(audio, "audio")])


def with_images(messages: Sequence[Mapping[str, Any]], media: Sequence[Medium | str]) -> Sequence[Mapping[str, Any]]:
    if not media or not isinstance(messages, list | tuple):  # the latter is refused where messages are checked
        return messages
    asked = [i for i, one in enumerate(messages) if isinstance(one, Mapping) and one.get("role") == "user"]
    if not asked:
        raise InputError("images and audio go with a user's message, and there is none", "messages")
    last = messages[asked[-1]]
    own = last.get("images") or []
    joined = {**last, "images": [*(own if isinstance(own, list | tuple) else [own]), *media]}
    return [*messages[: asked[-1]], joined, *messages[asked[-1] + 1 :]]


def mark_media(messages: Sequence[Message]) -> dict[str, Medium]:
    """Write a mark into the messages' text for each of their media, and give those by their marks.

    Marks are random, so no text can spell one.
    """
    media = {}
    for message in messages:
        if "parts" not in message:
            continue
        text = ""
        for is_text, run in itertools.groupby(message.pop("parts"), key=lambda part: isinstance(part, str)):
            if is_text:
                text += "\n".join(run)
                continue
            for medium in run:
                mark = f"{_EDGE}{secrets.token_hex(8)}{_EDGE}"
                media[mark] = medium
                text += mark
        message["content"] = text
    if len(media) > MOST_MEDIA:
        raise TooManyMedia(f"messages hold {len(media)} pictures and sounds, and the limit is {MOST_MEDIA}", "messages")
    return media


def split(rendered: str, media: Mapping[str, Medium]) -> Iterator[str | Medium]:
    """Texts and media take turns, with a text first and last. A space before a medium would be a token of its own."""
    start = 0
    for found in re.finditer(f" ?({_EDGE}[0-9a-f]+{_EDGE})", rendered):
        if found[1] in media:
            yield rendered[start : found.start()]
            yield media[found[1]]
            start = found.end()
    yield rendered[start:]


def check_shown(rendered: str, media: Mapping[str, Medium]) -> None:
    for mark, medium in media.items():
        if mark not in rendered:
            raise InputError(f"the model's chat template leaves out the message with {medium.name}", "messages")
