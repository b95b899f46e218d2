"""From a picture's file to the pixels that a viewer would show."""

import io
import math
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageOps, ImageStat

from ..errors import InputError

MOST_PIXELS = 64_000_000
LONGEST_SIDE = 8192  # pixels, to which a longer one is reduced
LIGHT = 224  # of 255: what is drawn as lightly as this, on nothing, was meant for a dark page
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_one_at_a_time = threading.Lock()  # so that many large pictures take the memory of one


def _too_large(name: str) -> InputError:
    return InputError(f"{name} has more than the limit of {MOST_PIXELS // 10**6} million pixels")


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    with _one_at_a_time, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # of sizes that we refuse, and of damaged tags
        try:
            yield
        except InputError:
            raise
        except Image.DecompressionBombError:
            raise _too_large(name) from None
        except Image.UnidentifiedImageError:
            raise InputError(f"{name} is damaged: its header cannot be read") from None
        except (OSError, SyntaxError, ValueError, EOFError, TypeError, struct.error) as error:
            raise InputError(f"{name} is damaged: {error!s:.100}") from None


def _within(size: tuple[int, int], most_pixels: int) -> tuple[int, int]:
    width, height = size
    scale = min(1.0, math.sqrt(most_pixels / (width * height)), LONGEST_SIDE / max(size))
    return max(1, int(width * scale)), max(1, int(height * scale))


def _in_8_bits(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow's own conversion would clip these to white
        return image.convert("I").point(lambda value: value / 256).convert("L")
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _on_a_page(image: Image.Image) -> Image.Image:
    if image.mode != "RGBA":
        return image.convert("RGB")
    opacity = image.getchannel("A")
    drawn = ImageStat.Stat(image.convert("L"), opacity)
    is_light = drawn.count[0] > 0 and drawn.mean[0] > LIGHT
    page = Image.new("RGB", image.size, "black" if is_light else "white")
    page.paste(image, mask=opacity)
    return page


def _shown(image: Image.Image, name: str, most_pixels: int) -> Image.Image:
    if image.width * image.height > MOST_PIXELS:
        raise _too_large(name)
    if 0 in image.size:
        raise InputError(f"{name} has no pixels")
    reduced = _in_8_bits(image).resize(_within(image.size, most_pixels), Image.Resampling.LANCZOS, reducing_gap=2)
    reduced.info = image.info  # with the tag that says which way is up
    return _on_a_page(ImageOps.exif_transpose(reduced))


def as_shown(image: Image.Image, name: str) -> Image.Image:
    """Upright, opaque, and in RGB of 8 bits."""
    with _decoding(name):
        return _shown(image, name, MOST_PIXELS)


def decoded(data: bytes, name: str, most_pixels: int) -> Image.Image:
    """The same from a file, reduced to so many pixels. Of an animation it gives the first frame."""
    with _decoding(name), Image.open(io.BytesIO(data), formats=_FORMATS) as image:
        return _shown(image, name, most_pixels)


def padded(image: Image.Image, least_side: int, most_ratio: int) -> Image.Image:
    """With a margin, if it is a mere speck or a line. An encoder would round those up without bound, or fail."""
    least = max(least_side, math.ceil(max(image.size) / most_ratio))
    if min(image.size) >= least:
        return image
    page = Image.new("RGB", (max(image.width, least), max(image.height, least)), "white")
    page.paste(image)
    return page
