"""The importance matrices that we ship. By one, the quantizer takes most care where the inputs are largest."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..files import replacing

FOLDER = Path(__file__).with_name("importance")
# A byte holds the logarithm of an importance against its matrix's largest, since only their ratios matter.
_STEPS_TO_HALVE = 4


def path_of(repository: str) -> Path:
    return FOLDER / f"{repository.lower().replace('/', '--')}.npz"


def save(repository: str, importances: Mapping[str, np.ndarray]) -> None:
    levels = {}
    for name, values in importances.items():
        halvings = np.log2(values.max() / np.maximum(values, 1e-30))
        levels[name] = np.rint(_STEPS_TO_HALVE * halvings).clip(0, 255).astype(np.uint8)
    with replacing(path_of(repository)) as unfinished, unfinished.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **levels)


def of(repository: str) -> dict[str, np.ndarray]:
    """By tensor, a number for each of its inputs. It is empty for a model that we have not measured."""
    if not path_of(repository).exists():
        return {}
    with np.load(path_of(repository)) as saved:
        return {name: np.exp2(levels / -_STEPS_TO_HALVE) for name, levels in saved.items()}
