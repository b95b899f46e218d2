"""A user's message, from what was typed or piped and the files that go with it."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ... import files
from ...errors import InputError
from ...media import medium
from ...media.medium import Medium
from ...system import shell

Part = str | Medium
CHECKED_PIXELS = 64  # a picture is decoded once before any model loads, only to see that it can be
MOST_WORDS = 8  # of a path that is typed with bare spaces
# As terminals write a file that is dropped on them: in quotes, or with backslashes.
_WORD = re.compile(r"""(?<!\S)(?:'[^'\n]+'|"[^"\n]+"|(?:\\.|\S)+)""")
_ENDS_AS_A_MEDIUM = re.compile(
    r"""\.(?:png|jpe?g|webp|gif|bmp|heic|tiff?|avif|wav|mp3|flac)['"]?(?=[.,;:!?)]*$)""", re.I
)


def attachment(path: Path) -> Part:
    if not medium.is_medium(path):
        return f"File {path.name}:\n{files.read_text(path).rstrip()}"
    attached = medium.from_file(path)
    if attached.kind == medium.IMAGE:
        from ...media import pictures

        pictures.decoded(attached.data, attached.name, CHECKED_PIXELS)
    return attached


def question(parts: Iterable[Part]) -> dict[str, Any]:
    """In Ollama's shape, which a server takes and a file keeps. Its `images` may be sounds too."""
    given = list(parts)
    text = "\n\n".join(part for part in given if isinstance(part, str) and part)
    images = [part.as_base64 for part in given if isinstance(part, Medium)]
    if not text and not images:
        raise InputError("there is no prompt: give one as an argument, or pipe it in")
    return {"role": "user", "content": text, **({"images": images} if images else {})}


def unquoted(text: str) -> str:
    """A path, as it is typed or dropped."""
    if os.path.exists(text):
        bare = text
    elif text[0] == text[-1] and text[0] in "'\"":
        bare = text[1:-1]
    else:
        bare = shell.unescaped(text)
    if bare.startswith("file://"):
        from urllib.request import url2pathname

        return url2pathname(urlsplit(bare).path)
    return os.path.expanduser(bare)


def named_media(text: str) -> tuple[list[Path], str]:
    """The pictures and sounds whose paths stand in a typed text, and the text with only their names.

    Those that open it leave nothing behind.
    """
    words = list(_WORD.finditer(text))
    paths = []
    rest = ""
    taken = 0  # characters
    for number, word in enumerate(words):
        ending = _ENDS_AS_A_MEDIUM.search(word[0])
        if not ending:
            continue
        stop = word.start() + ending.end()
        starts = [one.start() for one in words[max(0, number - MOST_WORDS) : number + 1] if one.start() >= taken]
        start = next((start for start in starts if os.path.isfile(unquoted(text[start:stop]))), None)
        if start is not None:
            paths.append(Path(unquoted(text[start:stop])))
            rest += text[taken:start]
            rest += paths[-1].name if rest.strip() else ""
            taken = stop
    return paths, (rest + text[taken:]).strip() if paths else text
