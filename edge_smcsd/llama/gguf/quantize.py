"""llama.cpp's quantizer."""

from ctypes import byref
from pathlib import Path

from ... import machine
from ...errors import ModelError
from ...files import replacing
from .. import last_words, runtime
from ..runtime import api


def quantize(source: Path, destination: Path, quantization: str) -> None:
    last_words.prepare()
    params = api.llama_model_quantize_default_params()
    params.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{quantization}")
    params.nthread = machine.default_threads()
    runtime.forget_errors()
    with replacing(destination) as unfinished:
        if api.llama_model_quantize(bytes(source), bytes(unfinished), byref(params)):
            raise ModelError(f"cannot quantize {destination.name}: {runtime.first_error()}")
