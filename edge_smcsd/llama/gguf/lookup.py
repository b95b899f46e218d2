"""Rows of a matrix, straight from its file."""

from collections.abc import Sequence

import gguf
import numpy as np

from .header import Header, tensor_place


class Lookup:
    def __init__(self, header: Header, name: str, width: int) -> None:
        place = tensor_place(header, name)
        self._kind = gguf.GGMLQuantizationType(place.kind)
        block, block_bytes = gguf.GGML_QUANT_SIZES[self._kind]
        stored = np.memmap(place.path, np.uint8, mode="r", offset=place.offset, shape=place.size)
        self._rows = np.asarray(stored).reshape(-1, width // block * block_bytes)

    def __call__(self, rows: Sequence[int]) -> np.ndarray:
        """(rows, width) float32."""
        return np.ascontiguousarray(gguf.dequantize(self._rows[list(rows)], self._kind), np.float32)
