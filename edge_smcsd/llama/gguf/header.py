"""What a GGUF file says about itself, read with ggml's parser and without loading the weights."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import ModelError
from ...files import identity, size_text
from .. import runtime
from ..runtime import function
from .adapter import Adapter
from .parts import parts_of

# The kinds of draft head. The last three are architectures.
MTP = "mtp"
ASSISTANT = "gemma4-assistant"
EAGLE = "eagle3"
DFLASH = "dflash"
EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"  # in a tensor's name
EMBEDDER = "an embedding model"
RERANKER = "a reranker"
# GGUF's types of value, with NumPy's names for the numbers.
_STRING = 8
_ARRAY = 9
_NUMBERS = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8"}
_RANKING = 4  # a type of pooling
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
    adapters: tuple[Adapter, ...] = ()  # that are applied to its weights

    @property
    def paths(self) -> list[Path]:
        return [self.path, *(adapter.path for adapter in self.adapters)]

    @property
    def identity(self) -> str:
        """Changes with the weights, so all that is remembered of a model goes by it."""
        adapters = (f"{identity(adapter.path)} {adapter.scale}" for adapter in self.adapters)
        return " + ".join([identity(self.path), *adapters])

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
        names = {}
        for constant, value in vars(runtime.api).items():
            if found := re.fullmatch("LLAMA_FTYPE_(?:MOSTLY|ALL)_(.*)", constant):
                names[value] = found[1]
        return names.get(self.metadata.get("general.file_type"), "unknown")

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
    def ranks(self) -> bool:
        return self.other_purpose == RERANKER

    @property
    def pools(self) -> bool:
        """Whether it reads whole texts, and writes none."""
        return self.embeds or self.ranks

    @property
    def other_purpose(self) -> str | None:
        """What the file is, if it is no text generator."""
        if self.metadata.get("general.type") == "adapter":
            return "an adapter; name its base model with -m, and this with --lora"
        if self.architecture == "clip" or self.metadata.get("general.type") == "mmproj":
            return "a projector; name its model with -m, and this with --mmproj"
        if self.sidecar:
            return "a draft head; name its target with -m, and this with --draft"
        if self.setting("pooling_type") == _RANKING:
            return RERANKER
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
        hint = " (it looks like a web page)" if magic.startswith(b"<") else ""
        raise ModelError(f"{path} is not a GGUF file{hint}")
    runtime.forget_errors()
    read = function("gguf_init_from_file", c_void_p, c_char_p, _ReadParams)
    handle = read(bytes(path), _ReadParams(no_alloc=True))
    if not handle:
        problem = f"{path} is truncated, damaged or of a kind that llama.cpp cannot read"
        raise ModelError(f"{problem}: {runtime.first_error()}")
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
        key = _get("key", c_char_p, handle, i).decode(errors="replace")
        kind = _get("kv_type", c_int, handle, i)
        if kind == _STRING:
            yield key, _get("val_str", c_char_p, handle, i).decode(errors="replace")
        elif kind != _ARRAY:
            yield key, _numbers(_get("val_data", c_void_p, handle, i), kind, 1)[0]
        else:
            item_kind = _get("arr_type", c_int, handle, i)
            count = _get("arr_n", c_size_t, handle, i)
            if item_kind in _NUMBERS and 0 < count <= _LONGEST_KEPT_ARRAY:
                yield key, _numbers(_get("arr_data", c_void_p, handle, i), item_kind, count)


def _tokens_index(handle: int) -> int:
    return int(function("gguf_find_key", c_int64, c_void_p, c_char_p)(handle, b"tokenizer.ggml.tokens"))


def _count_tokens(handle: int) -> int:
    index = _tokens_index(handle)
    is_array = index >= 0 and _get("kv_type", c_int, handle, index) == _ARRAY
    if not is_array or _get("arr_type", c_int, handle, index) != _STRING:
        return 0
    return int(_get("arr_n", c_size_t, handle, index))


class TensorPlace(NamedTuple):
    path: Path
    offset: int  # in bytes, as is the size
    size: int
    kind: int  # ggml's type


def _places(handle: int, path: Path) -> dict[str, TensorPlace]:
    """Raises if a tensor reaches past the file's end."""
    places = {}
    data_start = _get("data_offset", c_size_t, handle)
    for i in range(_get("n_tensors", c_int64, handle)):
        name = _get("tensor_name", c_char_p, handle, i).decode(errors="replace")
        places[name] = TensorPlace(
            path=path,
            offset=data_start + _get("tensor_offset", c_size_t, handle, i),
            size=_get("tensor_size", c_size_t, handle, i),
            kind=_get("tensor_type", c_int, handle, i),
        )
    end = max((place.offset + place.size for place in places.values()), default=0)
    file_size = path.stat().st_size
    if file_size < end:
        raise ModelError(f"{path} is truncated: {size_text(file_size)} of {size_text(end)}; download it again")
    return places


def _count_parameters(place: TensorPlace) -> int:
    blocks = place.size // function("ggml_type_size", c_size_t, c_int)(place.kind)
    return int(blocks * function("ggml_blck_size", c_int64, c_int)(place.kind))


def read_header(path: Path) -> Header:
    parts = parts_of(path)
    missing = [part for part in parts if not part.exists()]
    if len(parts) > 1 and missing:
        raise ModelError(f"{path} is a split model, and its part {missing[0].name} is missing")
    with _opened(parts[0]) as handle:
        metadata = dict(_metadata(handle))
        vocabulary_size = _count_tokens(handle)
        places = _places(handle, parts[0])
    for part in parts[1:]:
        with _opened(part) as handle:
            places |= _places(handle, part)
    return Header(
        path=parts[0],
        metadata=metadata,
        size=sum(part.stat().st_size for part in parts),
        parameters=sum(map(_count_parameters, places.values())),
        vocabulary_size=vocabulary_size,
        tensors=frozenset(places),
    )


def token_texts(header: Header) -> list[bytes]:
    with _opened(header.path) as handle:
        index = _tokens_index(handle)
        text = function("gguf_get_arr_str", c_char_p, c_void_p, c_int64, c_size_t)
        return [text(handle, index, token) for token in range(_count_tokens(handle))]


def tensor_places(header: Header) -> dict[str, TensorPlace]:
    places: dict[str, TensorPlace] = {}
    for part in parts_of(header.path):
        with _opened(part) as handle:
            places |= _places(handle, part)
    return places


def tensor_place(header: Header, name: str) -> TensorPlace:
    place = tensor_places(header).get(name)
    if place is None:
        raise ModelError(f"{header.path} has no tensor {name}")
    return place
