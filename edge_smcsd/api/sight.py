"""A model's projector, which loads at the first picture or sound, and all that spares it from encoding one twice."""

import hashlib
import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from ..caches import spans
from ..caches.disk import DiskStore, Quota
from ..caches.model import Embedded
from ..caches.spans import Span, Viewer
from ..errors import InputError, ModelError
from ..llama import runtime
from ..llama.gguf.mapped import Mapped
from ..llama.gguf.projector import ProjectorFile
from ..llama.model import LlamaModel
from ..llama.projector import Chunk, Part, Projector, Shape
from ..llama.vetting.projector_trial import working_placement
from ..llama.weights import Placement
from ..media.medium import IMAGE, Medium

KEPT_OUTLINES = 256
KEPT_PREPARED = 2  # media, whose pixels are ready to be encoded
KEPT_ROW_BYTES = 64_000_000


class _Outline(NamedTuple):
    """What a medium comes to, without its pixels."""

    content: str  # names its rows
    parts: list[list[int] | Shape]


class _Prepared(NamedTuple):
    outline: _Outline
    parts: list[Part]


class Sight:
    def __init__(
        self, file: ProjectorFile, target: LlamaModel, placement: Placement, image_tokens: int, disk: Quota | None
    ) -> None:
        self.file = file
        self._target = target
        self._placement = placement
        self._image_tokens = image_tokens
        self._identity = [file.header.identity, image_tokens]
        self._on_disk = Mapped([file.header.path])
        self._projector: Projector | None = None
        self._has_warned = False
        # Callers lay media out while the engine encodes. These two go by a file's digest.
        self._lock = threading.RLock()
        self._outlines: LRUCache[str, _Outline] = LRUCache(KEPT_OUTLINES)
        self._prepared: LRUCache[str, _Prepared] = LRUCache(KEPT_PREPARED)
        # Only the engine uses these, which go by a piece's name.
        self._rows: LRUCache[str, np.ndarray] = LRUCache(KEPT_ROW_BYTES, getsizeof=lambda rows: rows.nbytes)
        self._store = None
        if disk:
            set_up = (file.header.identity, runtime.build_id())
            self._store = DiskStore(disk, model=("Projector", str(file.header.path.resolve())), set_up=set_up)

    def _loaded(self) -> Projector:
        with self._lock:
            if self._projector is None:
                self._projector = self._load()
            return self._projector

    def _load(self) -> Projector:
        path = self.file.header.path
        if not path.is_file() or self._on_disk.changed() or self._on_disk.replaced():
            raise ModelError(f"{path} has gone or changed since its model was loaded; load it again")
        placement = working_placement(self._target.header, self.file, self._placement)
        try:
            return Projector(self.file, self._target.weights, placement, self._image_tokens)
        except ModelError as error:
            raise ModelError(f"llama.cpp cannot load {path}: {error}") from None

    def span_of(self, medium: Medium) -> Span:
        """Nothing is encoded yet."""
        with self._lock:
            outline = self._outlines.get(medium.digest) or self._prepare(medium).outline
        tokens: list[int] = []
        pieces = {}
        for number, part in enumerate(outline.parts):
            if isinstance(part, Shape):
                piece = _Piece(self, medium, number, name=f"{outline.content}-{number}", shape=part)
                pieces[len(tokens)] = piece
                tokens += spans.ids_of(piece, piece.name)
            else:
                tokens += part
        return Span(tokens, pieces)

    def _prepare(self, medium: Medium) -> _Prepared:
        with self._lock:
            prepared = self._prepared.get(medium.digest) or self._decoded(medium)
            self._prepared[medium.digest] = prepared
            self._outlines[medium.digest] = prepared.outline
            return prepared

    def _decoded(self, medium: Medium) -> _Prepared:
        """A picture goes by its pixels, so that it is known again in another file."""
        from ..media import pictures

        projector = self._loaded()
        if medium.kind == IMAGE:
            picture = pictures.decoded(medium.data, medium.name, projector.useful_pixels)
            content = [picture.size, hashlib.sha256(picture.tobytes()).hexdigest()]
            parts = projector.picture_parts(picture, medium.name)
        else:
            content = [medium.digest]
            parts = projector.sound_parts(medium)
        self._check(medium, [part.shape for part in parts if isinstance(part, Chunk)])
        outline = _Outline(
            content=hashlib.sha256(repr([*self._identity, *content]).encode()).hexdigest()[:32],
            parts=[part.shape if isinstance(part, Chunk) else part for part in parts],
        )
        return _Prepared(outline, parts)

    def _check(self, medium: Medium, shapes: list[Shape]) -> None:
        for shape in shapes:
            most = self._target.longest_piece(shape.causal)
            if shape.rows > most:
                problem = f"{medium.name} comes to {shape.rows} tokens at once, and the model was loaded for {most}"
                raise InputError(f"{problem}; raise --image-tokens and --ctx")
        rows = sum(shape.rows for shape in shapes)
        if medium.kind == IMAGE and rows > self._image_tokens and not self._has_warned:
            self._has_warned = True
            told = "%s makes %d tokens of this picture, and cannot keep to the %d of --image-tokens."
            runtime.log.warning(told, self.file.header.path.name, rows, self._image_tokens)

    def rows_of(self, piece: "_Piece", viewer: Viewer) -> np.ndarray:
        if not viewer.cache:
            return self._encoded(piece, viewer)
        rows = self._rows.get(piece.name)
        if rows is None:
            rows = self._stored(piece, viewer)
        if rows.nbytes <= KEPT_ROW_BYTES:
            self._rows[piece.name] = rows
        return rows

    def _stored(self, piece: "_Piece", viewer: Viewer) -> np.ndarray:
        """From the disk, where they are put if they are not there yet."""
        if self._store is None:
            return self._encoded(piece, viewer)
        data = self._store.read(piece.name)
        if data is not None:
            self._store.touch([piece.name])
            return data.view(np.float32).reshape(piece.rows, -1)
        rows = self._encoded(piece, viewer)
        self._store.write(piece.name, rows.reshape(-1).view(np.uint8))
        return rows

    def _encoded(self, piece: "_Piece", viewer: Viewer) -> np.ndarray:
        def watch(share: float) -> bool:
            viewer.rows_under_way = int(share * piece.rows)
            return not viewer.cancelled.is_set()

        chunk = self._prepare(piece.medium).parts[piece.number]
        assert isinstance(chunk, Chunk)
        rows = self._loaded().encode(chunk, watch)
        viewer.encoded_rows += piece.rows
        return rows

    def close(self) -> None:
        if self._projector:
            self._projector.close()
        for cache in (self._outlines, self._prepared, self._rows):
            cache.clear()


@dataclass(frozen=True)
class _Piece:
    sight: Sight
    medium: Medium
    number: int  # among its medium's parts
    name: str
    shape: Shape

    @property
    def rows(self) -> int:
        return self.shape.rows

    @property
    def positions(self) -> int:
        return self.shape.positions

    def embedded(self, viewer: Viewer, position: int) -> Embedded:
        shape = self.shape
        rows = self.sight.rows_of(self, viewer)
        return Embedded(rows=rows, planes=shape.planes + position * shape.moves, causal=shape.causal)
