"""Read a checkpoint's tensors one at a time. Its own library cannot give NumPy the BF16 that most of them hold."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

STORED_TYPES = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}
_SIZE_BYTES = 8  # the file opens with the size of its header


class Tensor(NamedTuple):
    path: Path
    offset: int
    shape: list[int]
    kind: str

    def stored(self) -> np.ndarray:
        count = int(np.prod(self.shape))
        return np.fromfile(self.path, STORED_TYPES[self.kind], count, offset=self.offset).reshape(self.shape)

    def as_float32(self) -> np.ndarray:
        if self.kind == "BF16":  # the upper half of a float32
            return np.left_shift(self.stored(), 16, dtype=np.uint32).view(np.float32)
        return self.stored().astype(np.float32)


def tensors_in(folder: Path) -> dict[str, Tensor]:
    path = folder / "model.safetensors"
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(_SIZE_BYTES), "little")
        entries = json.loads(file.read(header_size))
    entries.pop("__metadata__", None)
    start = _SIZE_BYTES + header_size
    return {
        name: Tensor(path, offset=start + entry["data_offsets"][0], shape=entry["shape"], kind=entry["dtype"])
        for name, entry in entries.items()
    }


def settings_in(folder: Path, name: str) -> dict[str, Any]:
    return dict(json.loads((folder / name).read_bytes()))
