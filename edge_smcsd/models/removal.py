"""Remove what we downloaded."""

import shutil
from pathlib import Path

from ..errors import ModelError
from ..llama.gguf.parts import parts_of
from . import creation, resolve
from .finder import is_head_file, is_main_file, is_projector_file, on_disk
from .found import OURS, Found, store
from .hub import Reference
from .pairs import all_pairs


def remove(name: str) -> list[str]:
    """Delete our own files of a pair or a model, except those that another pair uses. Says what it did.

    Of a named set-up, only the name goes.
    """
    if removed := creation.delete(name):
        return [removed]
    disk = on_disk()
    pair = resolve.named_pair(name, all_pairs(), disk)
    members = resolve.members(pair) if pair else [name]
    folder = pair.folder if pair else Path()
    other_pairs = resolve.pairs_on_disk(disk)
    if pair:
        other_pairs.pop(pair.name, None)

    done = []
    refusals = []
    for member in members:
        model = resolve.locate(member, disk, folder)
        if model is None or not model.path.exists():
            done += _drop_unfinished(member)
        elif refusal := _why_kept(model, other_pairs):
            refusals.append(refusal)
        else:
            done += _drop(model, other_pairs)
    if done:
        return done + [f"{refusal}." for refusal in refusals]
    if pair or refusals:
        raise ModelError("; ".join(refusals) or f"{name} is not on the disk")
    raise resolve.unknown(name, disk)


def _why_kept(model: Found, pairs: dict[str, list[Found]]) -> str | None:
    if model.owner != OURS:
        return f"{model.path} belongs to {model.owner or 'you'}, and edge-smcsd removes only its own files"
    users = [name for name, members in pairs.items() if any(one.path == model.path for one in members)]
    return f"{model.name} is kept for {', '.join(users)}" if users else None


def _drop(model: Found, pairs: dict[str, list[Found]]) -> list[str]:
    for part in parts_of(model.path):
        part.unlink(missing_ok=True)
    heads = [] if is_head_file(model.path) else _orphaned_heads(model, pairs)
    for head in heads:
        head.path.unlink()
    projectors = _orphaned_projectors(model)
    for projector in projectors:
        projector.unlink()
    names = [model.name, *(head.name for head in heads), *(projector.name for projector in projectors)]
    return [f"Removed {name}." for name in names]


def _orphaned_projectors(removed: Found) -> list[Path]:
    """They too go with the last of a repository's models, unless a set-up names them."""
    repository, _, _ = removed.name.partition(":")
    left = list((store() / repository).rglob("*.gguf"))
    if any(is_main_file(path.name) and not is_head_file(path) for path in left):
        return []
    used = {pair.set_up.get("mmproj") for pair in all_pairs().values()}
    return [path for path in left if is_projector_file(path.name) and str(path) not in used]


def _orphaned_heads(removed: Found, pairs: dict[str, list[Found]]) -> list[Found]:
    """A repository's heads go with the last of its models."""
    repository, _, _ = removed.name.partition(":")
    left = [model for model in on_disk() if model.owner == OURS and model.name.startswith(f"{repository}:")]
    if not all(is_head_file(model.path) for model in left):
        return []
    used = {model.path for members in pairs.values() for model in members}
    return [head for head in left if head.path not in used]


def _drop_unfinished(name: str) -> list[str]:
    reference = Reference.parse(name)
    if reference is None:
        return []
    folder = store() / reference.repository
    leftovers = [*folder.rglob("*.partial"), *folder.glob(".checkpoint")]
    for path in leftovers:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    return [f"Removed the unfinished download of {name}."] if leftovers else []
