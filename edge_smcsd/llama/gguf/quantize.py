"""llama.cpp's quantizer."""

from collections.abc import Mapping
from ctypes import byref
from pathlib import Path
from typing import Any

import numpy as np

from ... import machine
from ...errors import ModelError
from ...files import replacing
from ...system import last_words, storage
from .. import runtime
from ..runtime import api


def _listed(importances: Mapping[str, np.ndarray]) -> Any:
    """A list for llama.cpp, which an empty entry ends. It keeps its arrays alive."""
    entries = (api.llama_model_imatrix_data * (len(importances) + 1))()
    for entry, (name, values) in zip(entries, importances.items()):
        entry.name = name.encode()
        entry.data = np.ctypeslib.as_ctypes(values.astype(np.float32))
        entry.size = len(values)
    return entries


def quantize(source: Path, destination: Path, quantization: str, importances: Mapping[str, np.ndarray]) -> None:
    last_words.prepare()
    params = api.llama_model_quantize_default_params()
    params.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{quantization}")
    params.nthread = machine.default_threads()
    if importances:
        params.imatrix = _listed(importances)
    runtime.forget_errors()
    with replacing(destination) as unfinished, storage.names_in_utf_8():
        if api.llama_model_quantize(bytes(source), bytes(unfinished), byref(params)):
            raise ModelError(f"cannot quantize {destination.name}: {runtime.first_error()}")
