"""Every GGUF that we, Ollama, LM Studio, llama.cpp and the Hugging Face cache hold. Their folders are only read."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import TypeVar

import platformdirs

from ..system.hardware import read_system_file
from .found import OURS, Found, store
from .ollama import ollama_models

_QUANTIZATION = re.compile(r"(?:^|[-._])((?:UD-)?(?:I?Q\d_\w+?|Q\d|B?F16|F32|MXFP4))(?:-\d{5}-of-\d{5})?\.gguf$", re.I)
HEAD_PREFIXES = ("mtp-", "eagle3-", "dflash-")  # the best first
DEFAULT_TAG = "Q4_K_M"
AnyPath = TypeVar("AnyPath", bound=PurePath)
_PROJECTOR_TAGS = ("Q8_0", "F16", "BF16")  # our kernels take the first two
_OTHER_FILE = re.compile(r"mmproj|^imatrix|imatrix\.gguf$", re.I)
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")


def is_head_file(path: PurePath) -> bool:
    """By its name, which is all that the Hub tells of it."""
    return path.name.lower().startswith((*HEAD_PREFIXES, "dspark-")) or path.parent.name == "MTP"


def tag_of(path: PurePath) -> str:
    """What follows the colon in owner/repo:TAG. A head goes by its whole name, to tell it from its target."""
    found = None if is_head_file(path) else _QUANTIZATION.search(path.name)
    return found[1].upper() if found else path.name.removesuffix(".gguf")


def choose_by_tag(files: Sequence[AnyPath], tag: str | None) -> AnyPath | None:
    """As llama.cpp does: a tag may be any word of a model's name, and without one some model is taken."""
    models = [path for path in files if not is_head_file(path)]
    tags = [tag] if tag else [DEFAULT_TAG, "Q8_0"]
    for wanted in tags:
        word = re.compile(rf"(?:^|[-.]){re.escape(wanted)}[-.]", re.I)
        named = [path for path in files if tag_of(path).upper() == wanted.upper()]
        if matches := named or [path for path in models if word.search(path.name)]:
            return matches[0]
    return models[0] if models and not tag else None


def is_main_file(file_name: str) -> bool:
    """A model or a head, or its first part."""
    return file_name.endswith(".gguf") and not (_OTHER_FILE.search(file_name) or _LATER_PART.search(file_name))


def is_projector_file(file_name: str) -> bool:
    return file_name.endswith(".gguf") and "mmproj" in file_name.lower()


def _family_name(path: PurePath) -> str:
    """Its name in bare letters and digits, without all that only tells its role or its quantization."""
    name = _QUANTIZATION.sub("", path.name).lower().removesuffix(".gguf")
    return re.sub(r"mmproj|model|[\W_]", "", name)


def projectors_for(model: PurePath, projectors: Sequence[AnyPath]) -> list[AnyPath]:
    """Those that are named after the model, and then those that are named after none. The quickest come first."""
    family = _family_name(model)

    def is_for_it(projector: PurePath) -> bool:
        own = _family_name(projector)
        return family.startswith(own) or own.startswith(family)

    def rank(projector: PurePath) -> tuple[int, int]:
        tag = tag_of(projector)
        speed = _PROJECTOR_TAGS.index(tag) if tag in _PROJECTOR_TAGS else len(_PROJECTOR_TAGS)
        return -len(os.path.commonprefix([family, _family_name(projector)])), speed  # noqa: RUF071 (no paths)

    return sorted(filter(is_for_it, projectors), key=rank)


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if is_main_file(name))


def _by_publisher(root: Path, owner: str) -> Iterator[Found]:
    for path in _files(root):
        folders = path.relative_to(root).parent.parts
        name = f"{folders[0]}/{folders[1]}:{tag_of(path)}" if len(folders) >= 2 else path.stem
        yield Found(name, path, owner)


def _hub_cache(root: Path, owner: str) -> Iterator[Found]:
    if not os.access(root, os.R_OK):
        return
    for repository in sorted(root.glob("models--*")):
        name = repository.name.removeprefix("models--").replace("--", "/")
        current = read_system_file(repository / "refs/main")
        current_first = sorted(_files(repository / "snapshots"), key=lambda path: current not in path.parts)
        for path in current_first:
            yield Found(f"{name}:{tag_of(path)}", path, owner)


def _setting(*names: str) -> Path | None:
    return next((Path(os.environ[name]).expanduser() for name in names if os.environ.get(name)), None)


def _lm_studio_folders() -> list[Path]:
    home = Path(read_system_file(Path.home() / ".lmstudio-home-pointer") or Path.home() / ".lmstudio")
    try:
        chosen = [Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])]
    except (OSError, ValueError, LookupError, TypeError):
        chosen = []
    return [*chosen, home / "models", Path.home() / ".cache/lm-studio/models"]


def _everything(skipped: list[str]) -> Iterator[Found]:
    yield from _by_publisher(store(), OURS)
    yield from ollama_models(skipped)
    for folder in _lm_studio_folders():
        yield from _by_publisher(folder, "LM Studio")
    caches = _setting("XDG_CACHE_HOME") or Path.home() / ".cache"
    hub_home = _setting("HF_HOME") or caches / "huggingface"
    yield from _hub_cache(_setting("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or hub_home / "hub", "Hugging Face")
    llama_cache = _setting("LLAMA_CACHE") or platformdirs.user_cache_path("llama.cpp", appauthor=False, opinion=False)
    yield from _hub_cache(llama_cache, "llama.cpp")
    yield from (Found(path.stem, path, "llama.cpp") for path in _files(llama_cache) if path.parent == llama_cache)


def on_disk(skipped: list[str] | None = None) -> list[Found]:
    """Ours come first. Notes on damaged entries are added to `skipped`. No header is read."""
    skipped = [] if skipped is None else skipped
    found: dict[tuple[str, str, str], Found] = {}
    for model in _everything(skipped):
        if os.path.isfile(model.path):
            found.setdefault((model.owner, model.name, model.path.name), model)
        else:
            skipped.append(f"{model.path} is a broken link")
    return list(found.values())
