"""The names of a split GGUF's parts, known without llama.cpp."""

import re
from pathlib import Path

SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


def parts_of(path: Path) -> list[Path]:
    """A split file's parts. They are found by name, so links stay unresolved."""
    split = SPLIT_NAME.fullmatch(path.name)
    if not split:
        return [path]
    return [path.with_name(f"{split[1]}-{part:05}-of-{split[3]}.gguf") for part in range(1, max(1, int(split[3])) + 1)]
