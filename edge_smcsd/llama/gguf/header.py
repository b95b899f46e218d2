"""What a GGUF file says about itself, read with ggml's parser and without loading the weights."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import ModelError
from ...files import size_text
from .. import runtime
from ..runtime import function
from .parts import parts_of

MTP, ASSISTANT, EAGLE, DFLASH = "mtp", "gemma4-assistant", "eagle3", "dflash"  # the last three are architectures
EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"  # in a tensor's name
EMBEDDER = "an embedding model"
_STRING, _ARRAY = 8, 9
_RANKING = 4  # a type of pooling
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "u1 i1 u2 i2 u4 i4 f4 ? u8 i8 f8".split()))  # noqa: SIM905
_LONGEST_KEPT_ARRAY = 1024  # per-layer settings are kept, vocabularies are not


class _ReadParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    size: int  # bytes, over all parts
    parameters: int
    vocabulary_size: int
    tensors: frozenset[str] = frozenset()

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "unknown"))

    def setting(self, key: str, default: Any = 0) -> Any:
        """A number or a list of them; in a damaged file it may be text."""
        value = self.metadata.get(f"{self.architecture}.{key}", default)
        return default if isinstance(value, str) else value

    def window(self, wanted: int) -> int:
        return int(min(wanted, self.setting("context_length") or wanted))

    @property
    def quantization(self) -> str:
        names = {value: key for key, value in vars(runtime.api).items() if re.match("LLAMA_FTYPE_(MOSTLY|ALL)_", key)}
        return names.get(self.metadata.get("general.file_type"), "___unknown").split("_", 3)[3]

    @property
    def layers(self) -> int:
        return int(self.setting("block_count") - self.setting("nextn_predict_layers"))

    @property
    def has_mtp(self) -> bool:
        return any(name.endswith(".nextn.eh_proj.weight") for name in self.tensors)

    @property
    def has_experts(self) -> bool:
        return any(re.search(EXPERTS, name) for name in self.tensors)

    @property
    def sidecar(self) -> str | None:
        """The kind of draft head, if the file holds one and no model."""
        if self.architecture in (ASSISTANT, EAGLE, DFLASH):
            return self.architecture
        return MTP if self.has_mtp and not any(name.startswith("blk.0.") for name in self.tensors) else None

    @property
    def lacks_pre_tokenizer(self) -> bool:
        """As files from before May 2024 do. llama.cpp then splits text by a default rule, and only logs it."""
        return self.metadata.get("tokenizer.ggml.model") == "gpt2" and "tokenizer.ggml.pre" not in self.metadata

    @property
    def implied_pre_tokenizer(self) -> str | None:
        llama_3 = (self.architecture, self.vocabulary_size) == ("llama", 128_256)
        return "llama-bpe" if llama_3 and self.lacks_pre_tokenizer else None

    @property
    def embeds(self) -> bool:
        return self.other_purpose == EMBEDDER

    @property
    def other_purpose(self) -> str | None:
        """What the file is, if it is no text generator."""
        if self.metadata.get("general.type") == "adapter":
            return "an adapter; merge it into its base model first"
        if self.architecture == "clip" or self.metadata.get("general.type") == "mmproj":
            return "an image or audio projector"
        if self.sidecar:
            return "a draft head; name its target with -m, and this with --draft"
        if self.setting("pooling_type") == _RANKING:
            return "a reranker"
        if self.setting("pooling_type") or self.setting("attention.causal", True) is False:
            return EMBEDDER
        return None if self.parameters and self.vocabulary_size else "a GGUF without weights or a vocabulary"


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    try:
        if path.is_dir():
            raise ModelError(f"{path} is a folder; name a GGUF file")
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if magic != b"GGUF":
        raise ModelError(f"{path} is not a GGUF file" + (" (it looks like a web page)" if magic[:1] == b"<" else ""))
    runtime.forget_errors()
    handle = function("gguf_init_from_file", c_void_p, c_char_p, _ReadParams)(bytes(path), _ReadParams(True, None))
    if not handle:
        raise ModelError(
            f"{path} is truncated, damaged or of a kind that llama.cpp cannot read: {runtime.first_error()}"
        )
    try:
        yield handle
    finally:
        function("gguf_free", None, c_void_p)(handle)


def _get(name: str, result: Any, handle: int, *indices: int) -> Any:
    return function(f"gguf_get_{name}", result, c_void_p, *[c_int64] * len(indices))(handle, *indices)


def _numbers(address: int, kind: int, count: int) -> list[Any]:
    dtype = np.dtype(_NUMBERS[kind])
    return list(np.frombuffer(ctypes.string_at(address, count * dtype.itemsize), dtype).tolist())


def _metadata(handle: int) -> Iterator[tuple[str, Any]]:
    # Each getter aborts on another type than its own.
    for i in range(_get("n_kv", c_int64, handle)):
        key, kind = _get("key", c_char_p, handle, i).decode(errors="replace"), _get("kv_type", c_int, handle, i)
        if kind == _STRING:
            yield key, _get("val_str", c_char_p, handle, i).decode(errors="replace")
        elif kind != _ARRAY:
            yield key, _numbers(_get("val_data", c_void_p, handle, i), kind, 1)[0]
        elif (kind := _get("arr_type", c_int, handle, i)) in _NUMBERS:
            count = _get("arr_n", c_size_t, handle, i)
            if 0 < count <= _LONGEST_KEPT_ARRAY:
                yield key, _numbers(_get("arr_data", c_void_p, handle, i), kind, count)


def _token_list(handle: int) -> tuple[int, int]:
    key = function("gguf_find_key", c_int64, c_void_p, c_char_p)(handle, b"tokenizer.ggml.tokens")
    if key < 0 or _get("kv_type", c_int, handle, key) != _ARRAY or _get("arr_type", c_int, handle, key) != _STRING:
        return key, 0
    return key, _get("arr_n", c_size_t, handle, key)


def _count_parameters(handle: int, path: Path) -> int:
    parameters = end = 0
    for i in range(_get("n_tensors", c_int64, handle)):
        size, kind = _get("tensor_size", c_size_t, handle, i), _get("tensor_type", c_int, handle, i)
        end = max(end, _get("data_offset", c_size_t, handle) + _get("tensor_offset", c_size_t, handle, i) + size)
        blocks = size // function("ggml_type_size", c_size_t, c_int)(kind)
        parameters += blocks * function("ggml_blck_size", c_int64, c_int)(kind)
    if (size := path.stat().st_size) < end:
        raise ModelError(f"{path} is truncated: {size_text(size)} of {size_text(end)}; download it again")
    return parameters


def _tensor_names(handle: int) -> set[str]:
    names = (_get("tensor_name", c_char_p, handle, i) for i in range(_get("n_tensors", c_int64, handle)))
    return {name.decode(errors="replace") for name in names}


def read_header(path: Path) -> Header:
    parts = parts_of(path)
    if len(parts) > 1 and (missing := next((part for part in parts if not part.exists()), None)):
        raise ModelError(f"{path} is a split model, and its part {missing.name} is missing")
    with _opened(parts[0]) as handle:
        metadata, vocabulary_size = dict(_metadata(handle)), _token_list(handle)[1]
        parameters, tensors = _count_parameters(handle, parts[0]), _tensor_names(handle)
    for part in parts[1:]:
        with _opened(part) as handle:
            parameters, tensors = parameters + _count_parameters(handle, part), tensors | _tensor_names(handle)
    size = sum(part.stat().st_size for part in parts)
    return Header(parts[0], metadata, size, parameters, vocabulary_size, frozenset(tensors))


def token_texts(header: Header) -> list[bytes]:
    with _opened(header.path) as handle:
        key, count = _token_list(handle)
        text = function("gguf_get_arr_str", c_char_p, c_void_p, c_int64, c_size_t)
        return [text(handle, key, token) for token in range(count)]
