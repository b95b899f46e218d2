"""Measure a Hub repository's importance matrix, and save it where conversion finds it.

The model answers questions.txt in F16, and reads it all back. An input's importance is its mean square.
"""

import ctypes
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any

import click
import numpy as np

import edge_smcsd
from edge_smcsd import machine
from edge_smcsd.caches.model import Row
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.model import LlamaModel
from edge_smcsd.llama.runtime import api, function
from edge_smcsd.llama.weights import Placement, Weights
from edge_smcsd.models import importances

QUESTIONS = Path(__file__).with_name("questions.txt")
REPLY_TOKENS = 192
CONTEXT = 8192
MATRIX_PRODUCT = b"MUL_MAT"


class Tensor(ctypes.Structure):
    """As in llama/kernels/interface.h."""

    _fields_ = (
        ("type_and_buffer", ctypes.c_int64 * 2),
        ("shape", ctypes.c_int64 * 4),
        ("strides_to_flags", ctypes.c_int32 * 26),
        ("sources", ctypes.c_void_p * 10),
        ("view", ctypes.c_int64 * 2),
        ("data", ctypes.POINTER(ctypes.c_float)),
    )


class WatchedModel(LlamaModel):
    """Sums the squares of the inputs to each layer's matrices."""

    def __init__(self, weights: Weights, placement: Placement) -> None:
        self.squares: dict[str, Any] = defaultdict(float)
        self._callback = api.ggml_backend_sched_eval_callback(self._watch)
        super().__init__(weights, placement)

    def _parameters(self) -> Any:
        params = super()._parameters()
        params.cb_eval = self._callback
        return params

    def _watch(self, address: int, asking: bool, _: int) -> bool:
        """llama.cpp first asks whether a result is wanted, and if so calls again once it is there."""
        if function("ggml_op_desc", ctypes.c_char_p, ctypes.c_void_p)(address) != MATRIX_PRODUCT:
            return False
        weights, inputs = Tensor.from_address(address).sources[:2]
        name = function("ggml_get_name", ctypes.c_char_p, ctypes.c_void_p)(weights).decode()
        if asking:
            return name.startswith("blk.")
        tensor = Tensor.from_address(inputs)
        width, rows = tensor.shape[:2]
        values = np.ctypeslib.as_array(tensor.data, (rows, width))
        self.squares[name] += np.square(values, dtype=np.float64).sum(axis=0)
        return True


def mean_squares(path: Path, texts: list[list[int]]) -> dict[str, np.ndarray]:
    placement = Placement(CONTEXT, machine.default_threads())
    with closing(WatchedModel(Weights(read_header(path), placement), placement)) as model:
        for text in texts:
            model.trim(0, 0)
            # The last layer skips the rows whose logits nobody wants.
            rows = [Row(token, position, [0], wants_logits=True) for position, token in enumerate(text)]
            for start in range(0, len(rows), model.most_outputs):
                model.run(rows[start : start + model.most_outputs])
    tokens = sum(map(len, texts))
    return {name: squares / tokens for name, squares in model.squares.items()}


@click.command(help=__doc__)
@click.argument("repository")
def main(repository: str) -> None:
    questions = QUESTIONS.read_text("utf-8").splitlines()
    with edge_smcsd.load(f"{repository}:F16", "none", ctx=CONTEXT, parallel=len(questions)) as llm:
        settings = {"mode": "plain", "max_tokens": REPLY_TOKENS}
        replies = [llm.chat(question, seed=seed, **settings) for seed, question in enumerate(questions)]
        texts = [reply.context for reply in replies]
        path = Path(llm.info.target)
    importances.save(repository, mean_squares(path, texts))
    print(f"{importances.path_of(repository)}: from {sum(map(len, texts))} tokens")


if __name__ == "__main__":
    main()
