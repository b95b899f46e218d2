"""What the header of a projector's file says: the encoder that lets a model see or hear."""

from dataclasses import dataclass
from typing import NamedTuple

from ...media.medium import AUDIO, IMAGE
from .header import Header

USUAL_TOKENS = 1024  # for a picture
GEMMA_TOKENS = 280  # as its makers advise
FIXED_TOKENS = 256  # Gemma 3 makes so many of every picture
PATCHES_TO_A_TOKEN = 4  # in most encoders, and 9 in Gemma 4's
# Numbers that are held at once for each patch, by the encoder's width and by that of its feed-forward layers.
SCRATCH_WIDTHS = 6
SCRATCH_FEED_FORWARDS = 2
_SECTIONS = {IMAGE: "vision", AUDIO: "audio"}
_NOT_CAUSAL = ("gemma3", "gemma4v", "gemma4uv", "sensenova_u1", "deepseek4v")
_CAUSAL_GEMMA_WIDTHS = (1536, 2560)  # E2B's and E4B's


class Tiles(NamedTuple):
    side: int  # in pixels
    rows: int  # that each one becomes


@dataclass(frozen=True)
class ProjectorFile:
    header: Header

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of the media that it takes."""
        return tuple(kind for kind, section in _SECTIONS.items() if self.header.setting(f"has_{section}_encoder"))

    @property
    def family(self) -> str:
        metadata = self.header.metadata
        return str(metadata.get("clip.vision.projector_type") or metadata.get("clip.projector_type", ""))

    def fits(self, target: Header) -> bool:
        """As far as the widths show."""
        widths = [self.header.setting(f"{_SECTIONS[kind]}.projection_dim") for kind in self.kinds]
        return target.setting("embedding_length") in widths

    @property
    def attends_both_ways(self) -> bool:
        """Whether the model's rows for a picture all see each other, and so must go through it in one pass."""
        is_small_gemma = self.family == "gemma4v" and self._number("projection_dim") in _CAUSAL_GEMMA_WIDTHS
        return self.family in _NOT_CAUSAL and not is_small_gemma

    @property
    def tiles(self) -> Tiles | None:
        """If we cut its pictures up ourselves."""
        if self.family != "idefics3":
            return None
        across = self._patches_across // max(1, self._number("projector.scale_factor"))
        return Tiles(side=self._number("image_size"), rows=max(1, across**2))

    def usual_tokens(self, window: int) -> int:
        """For a picture. It leaves half the context to the words."""
        return min(GEMMA_TOKENS if self.family.startswith("gemma") else USUAL_TOKENS, window // 2)

    def memory(self, image_tokens: int) -> int:
        """An estimate in bytes, with its scratch."""
        patches = self._patches_across**2
        if not self.tiles:
            patches = max(patches, PATCHES_TO_A_TOKEN * image_tokens)
        numbers = SCRATCH_WIDTHS * self._number("embedding_length")
        numbers += SCRATCH_FEED_FORWARDS * self._number("feed_forward_length")
        return self.header.size + 4 * patches * numbers

    @property
    def _patches_across(self) -> int:
        return self._number("image_size") // max(1, self._number("patch_size"))

    def _number(self, key: str) -> int:
        value = self.header.setting(f"vision.{key}")
        return value if isinstance(value, int) else 0

    def layers(self, kind: str) -> int:
        return int(self.header.setting(f"{_SECTIONS[kind]}.block_count") or 1)
