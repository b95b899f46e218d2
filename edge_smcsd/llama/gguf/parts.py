"""The names of a split GGUF's parts, known without llama.cpp."""

import re
from pathlib import Path

SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


def parts_of(path: Path) -> list[Path]:
    """A split file's parts. They are found by name, so links stay unresolved."""
    split = SPLIT_NAME.fullmatch(path.name)
    if not split:
        return [path]
    stem, _, total = split.groups()
    count = max(1, int(total))
    return [path.with_name(f"{stem}-{part:05}-of-{total}.gguf") for part in range(1, count + 1)]
