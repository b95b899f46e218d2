"""A projector in memory. libmtmd only makes the rows of a picture or a sound; our own batches read them."""

import ctypes
import functools
import re
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..caches.model import Interrupted
from ..errors import InputError, ModelError
from ..media import tiling
from ..media.medium import AUDIO, IMAGE, Medium
from ..system import last_words
from ..system.shell import RUN_SCRIPT
from . import build, runtime
from .batch import POSITION_PLANES, floats
from .gguf.projector import FIXED_TOKENS, ProjectorFile
from .runtime import api
from .weights import Placement, Weights, kernels_for

if TYPE_CHECKING:
    from PIL.Image import Image

SHORTEST_SOUND = 0.1  # seconds
LONGEST_SOUND = 600
LEAST_TOKENS = 4  # of a picture, where an encoder's own least might be more than is allowed
LEAST_SIDE = 32  # pixels
MOST_RATIO = 50  # of a picture's sides
PIXELS_TO_A_TOKEN = 64**2  # no encoder makes a token of more
USEFUL_PIXELS = 2048**2  # for one that cuts a picture up, whatever it is told
_LAYER_END = re.compile(rb"layer_out-\d+")  # how libmtmd names a layer's last node
_SOUND_FILE = 2  # a type of medium, in libmtmd's helpers
Watcher = Callable[[float], bool]  # is told the share that is done, and says whether to go on


@functools.cache
def _mtmd() -> Any:
    """It loads the library."""
    try:
        from llama_cpp import mtmd_cpp
    except (ImportError, OSError, RuntimeError, AttributeError):
        remedy = f"use {RUN_SCRIPT}, or rebuild it with: {build.rebuild_command()}"
        raise ModelError(f"this llama.cpp lacks libmtmd, which reads pictures and sounds; {remedy}") from None
    mtmd_cpp.mtmd_helper_log_set(runtime.on_log, None)
    return mtmd_cpp


class Shape(NamedTuple):
    """All that the model needs to know of a piece, but its rows."""

    rows: int
    positions: int
    causal: bool
    planes: np.ndarray  # (POSITION_PLANES, rows): the rows' positions, if it came first in a text
    moves: np.ndarray  # likewise: 1 where a position goes up with the piece's own, or else 0


class Chunk:
    """A piece's pixels or spectrum, ready for the encoder."""

    def __init__(self, borrowed: Any, kind: str, shape: Shape) -> None:
        self.kind = kind
        self.shape = shape
        self.handle = _mtmd().mtmd_input_chunk_copy(borrowed)
        weakref.finalize(self, _mtmd().mtmd_input_chunk_free, self.handle)


Part = list[int] | Chunk  # tokens, or a piece


class Projector:
    """Any thread may prepare a medium. One at a time may encode."""

    def __init__(self, file: ProjectorFile, target: Weights, placement: Placement, image_tokens: int) -> None:
        self.file = file
        self._name = file.header.path.name
        self._vocabulary = target.vocabulary
        self._width: int = api.llama_model_n_embd_inp(target.handle)
        self._image_tokens = image_tokens
        self._plugin = None if placement.offloaded else kernels_for(placement).plugin
        self._after_layer: Callable[[], bool] = lambda: True
        self._on_node = api.ggml_backend_sched_eval_callback(self._watch_node)
        params = self._parameters(placement)
        runtime.forget_errors()
        with runtime.loading, self._on_our_kernels():
            self._context = _mtmd().mtmd_init_from_file(bytes(file.header.path), target.handle, params)
        if not self._context:
            raise ModelError(runtime.first_error())

    def _parameters(self, placement: Placement) -> Any:
        params = _mtmd().mtmd_context_params_default()
        params.use_gpu = placement.offloaded
        params.n_threads = placement.threads
        params.warmup = params.print_timings = False
        tiles = self.file.tiles
        params.image_max_tokens = tiles.rows if tiles else self._image_tokens
        if not tiles and self._image_tokens < FIXED_TOKENS:
            params.image_min_tokens = LEAST_TOKENS
        if placement.offloaded:
            params.device = placement.devices[0].handle
        else:  # a GPU is quick, and would have to wait for us after each layer
            params.cb_eval = self._on_node
        return params

    def _on_our_kernels(self) -> AbstractContextManager[None]:
        return self._plugin.accepting() if self._plugin else nullcontext()

    def _watch_node(self, node: int, is_asking: bool, _: object) -> bool:
        """ggml asks whether to pause after a node. Once that is computed, it asks whether to go on."""
        if not is_asking:
            return self._after_layer()
        name = runtime.function("ggml_get_name", ctypes.c_char_p, ctypes.c_void_p)(node)
        return bool(_LAYER_END.fullmatch(name))

    @property
    def useful_pixels(self) -> int:
        return max(USEFUL_PIXELS, PIXELS_TO_A_TOKEN * self._image_tokens)

    def picture_parts(self, picture: "Image", name: str) -> list[Part]:
        """It must be in RGB."""
        from ..media.pictures import padded

        tiles = self.file.tiles
        if not tiles:
            most_ratio = min(MOST_RATIO, max(1, self._image_tokens // LEAST_TOKENS))
            return self._parts_of_pixels(padded(picture, LEAST_SIDE, most_ratio), name)
        parts: list[Part] = []
        for part in tiling.tiled(picture, tiles.side, self._image_tokens // tiles.rows):
            if isinstance(part, str):
                parts.append(self._vocabulary.encode(part, controls=True))
            else:  # libmtmd makes two pieces of a tile: its only slice, and its overview
                parts.append([one for one in self._parts_of_pixels(part, name) if isinstance(one, Chunk)][-1])
        return parts

    def _parts_of_pixels(self, picture: "Image", name: str) -> list[Part]:
        return self._parts(_mtmd().mtmd_bitmap_init(*picture.size, _as_array(picture.tobytes())), IMAGE, name)

    def sound_parts(self, sound: Medium) -> list[Part]:
        mtmd = _mtmd()
        data = _as_array(sound.data)
        found = mtmd.mtmd_helper_media_meta()
        damaged = InputError(f"{sound.name} is damaged, or in a coding that cannot be read")
        mtmd.mtmd_helper_get_media_meta(data, len(data), mtmd.mtmd_helper_init_opt_default(), ctypes.byref(found))
        if found.type != _SOUND_FILE:
            raise damaged
        if not SHORTEST_SOUND <= found.duration <= LONGEST_SOUND:
            limits = f"a sound must last from {SHORTEST_SOUND} to {LONGEST_SOUND}"
            raise InputError(f"{sound.name} lasts {max(0, found.duration):.2f} seconds, and {limits}")
        bitmap = mtmd.mtmd_helper_bitmap_init_from_buf(self._context, data, len(data), False)
        if bitmap and mtmd.mtmd_bitmap_get_nx(bitmap) > 1:  # libmtmd would abort on one sample
            return self._parts(bitmap, AUDIO, sound.name)
        mtmd.mtmd_bitmap_free(bitmap)
        raise damaged

    def _parts(self, bitmap: Any, kind: str, name: str) -> list[Part]:
        """It frees the bitmap."""
        mtmd = _mtmd()
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(text=marker, text_len=len(marker), add_special=False, parse_special=True)
        chunks = mtmd.mtmd_input_chunks_init()
        runtime.forget_errors()
        try:
            if mtmd.mtmd_tokenize(self._context, chunks, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1):
                raise InputError(f"{self._name} cannot take {name}: {runtime.first_error()}")
            count = mtmd.mtmd_input_chunks_size(chunks)
            return [self._part(mtmd.mtmd_input_chunks_get(chunks, i), kind) for i in range(count)]
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)

    def _part(self, chunk: Any, kind: str) -> Part:
        mtmd = _mtmd()
        count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))[:count]
            if min(tokens, default=0) < 0 and not self.file.tiles:
                raise ModelError(f"{self._name} is for another model: this one lacks the tokens that frame a picture")
            return list(tokens)
        planes = self._planes(chunk, kind, count, position=0)
        shape = Shape(
            rows=count,
            positions=mtmd.mtmd_input_chunk_get_n_pos(chunk),
            causal=not mtmd.mtmd_decode_use_non_causal(self._context, chunk),
            planes=planes,
            moves=self._planes(chunk, kind, count, position=1) - planes,
        )
        return Chunk(chunk, kind, shape)

    def _planes(self, chunk: Any, kind: str, count: int, position: int) -> np.ndarray:
        mtmd = _mtmd()
        if kind == AUDIO or not mtmd.mtmd_decode_use_mrope(self._context):
            return np.tile(np.arange(position, position + count), (POSITION_PLANES, 1))
        image = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
        places = (mtmd.mtmd_image_tokens_get_decoder_pos(image, position, row) for row in range(count))
        return np.array([(place.t, place.y, place.x, place.z) for place in places]).T

    def encode(self, chunk: Chunk, watcher: Watcher = lambda _: True) -> np.ndarray:
        """(rows, width) float32."""
        layers = self.file.layers(chunk.kind)
        layers_done = 0
        goes_on = True

        def after_layer() -> bool:
            nonlocal layers_done, goes_on
            layers_done += 1
            goes_on = goes_on and watcher(min(1.0, layers_done / layers))
            return goes_on

        self._after_layer = after_layer
        runtime.forget_errors()
        with self._on_our_kernels():  # its scratch is allocated as it is needed
            failed = last_words.call(_mtmd().mtmd_encode_chunk, self._context, chunk.handle)
        if not goes_on:
            raise Interrupted
        if failed:
            raise ModelError(f"llama.cpp failed on {self._name}: {runtime.first_error()}")
        rows = floats(_mtmd().mtmd_get_output_embd(self._context), chunk.shape.rows, self._width).copy()
        if not np.isfinite(rows).all():  # in the cache, these could spoil other replies
            raise ModelError(f"{self._name} gave numbers that are not finite; it or its input is damaged")
        return rows

    def close(self) -> None:
        if self._context:
            _mtmd().mtmd_free(self._context)
        self._context = None


def _as_array(data: bytes) -> Any:
    return (ctypes.c_uint8 * len(data)).from_buffer_copy(data)
