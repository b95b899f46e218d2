"""Pictures as people have them, and the ids and tiles that they become."""

import base64
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from systems import WINDOWS
from tiny_projectors import picture, saved, sound

from edge_smcsd import InputError
from edge_smcsd.caches import spans
from edge_smcsd.caches.pool import shared_length
from edge_smcsd.caches.slots import Visibility
from edge_smcsd.cli.conversations.question import named_media
from edge_smcsd.media import medium, pictures, tiling
from edge_smcsd.smc.node import chain

SHADES = np.kron(np.array([[20, 90, 160], [230, 60, 130]], np.uint8), np.ones((16, 16), np.uint8))
GREY = Image.fromarray(SHADES)


def shown(data, most_pixels=10**6):
    return np.array(pictures.decoded(medium.from_bytes(data, "it").data, "it", most_pixels), int)


def turned(form):
    (tags := Image.Exif())[0x0112] = 6  # as a phone that was held upright writes
    return saved(GREY.rotate(90, expand=True).convert("RGB"), form, exif=tags, quality=100)


@pytest.mark.parametrize(
    "data",
    [
        *(saved(GREY.convert(mode)) for mode in ("L", "LA", "P", "RGB", "RGBA")),
        *(saved(GREY.convert(mode), "JPEG", quality=100) for mode in ("L", "RGB", "CMYK")),
        saved(Image.fromarray(SHADES.astype(np.uint16) * 257)),
        saved(GREY, "WEBP", lossless=True),
        saved(GREY, "BMP"),
        saved(GREY, "GIF", save_all=True, append_images=[GREY.rotate(180)]),
        *map(turned, ("JPEG", "PNG", "WEBP")),
    ],
    ids=range(15),
)
def test_every_way_of_saving_a_picture_shows_the_same(data):
    assert np.abs(shown(data) - SHADES[:, :, None]).max() <= 6


@pytest.mark.parametrize(("ink", "page"), [(0, 255), (255, 0)])
def test_what_is_drawn_on_nothing_stays_visible(ink, page):
    drawn = Image.new("RGBA", (8, 8), (ink, ink, ink, 0))
    drawn.putpixel((1, 1), (ink, ink, ink, 255))
    for data in (saved(drawn), saved(drawn, "GIF")):
        assert (shown(data)[1, 1, 0], shown(data)[5, 5, 0]) == (ink, page)


def claiming(width, height):
    data = bytearray(saved(GREY))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        *((claiming(side, side), "64 million pixels") for side in (8001, 11_000, 2**30)),
        (saved(picture(size=(99, 99)))[:500], "damaged"),
        (b"\xff\xd8\xff" + bytes(99), "damaged"),
        (saved(GREY, "TIFF"), "must be a picture in PNG"),
        (b"", "must be a picture in PNG"),
        (saved(GREY) + bytes(medium.MOST_BYTES), "over the limit of 32 MB"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_by_its_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        shown(data)


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_any_damage_gives_a_picture_or_one_line(form):
    whole, rng, outcomes = saved(GREY, form), np.random.default_rng(0), set()
    for _ in range(150):
        data = np.frombuffer(whole, np.uint8).copy()
        data[rng.integers(0, min(len(data), 200), 2)] = rng.integers(0, 256, 2)
        try:
            outcomes.add(shown(data[: rng.integers(20, 2 * len(data))].tobytes(), 1000).shape[2])
        except InputError as error:
            outcomes.add(str(error).count("\n"))
    assert outcomes == {3, 0}


def test_inline_data_in_any_dress_and_never_a_place(tmp_path):
    data = saved(picture())
    text = base64.b64encode(data).decode()
    dresses = [text, text.rstrip("="), base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode()]
    assert {medium.from_inline(one, "f").data for one in (*dresses, f"data:image/jpeg;base64,{text}")} == {data}
    (path := tmp_path / "a.png").write_bytes(data)
    for place in (str(path), path.as_uri(), "http://127.0.0.1:1/a.png"):
        with pytest.raises(InputError, match="no address is ever fetched, and no path is opened"):
            medium.medium_of(place, "f")
    assert [one.data for one in medium.media_of([str(path), path, data], "f")] == [data] * 3


def test_a_text_is_not_taken_for_a_medium(tmp_path):
    texts = [b"BMW sales", b"ID3 tags", "text".encode("utf-16"), b"fLaC is", b"<svg/>"]
    for name, content in zip(("a.txt", "b", "c.txt", "d.md", "e.svg"), texts):
        (tmp_path / name).write_bytes(content)
        assert not medium.is_medium(tmp_path / name)
    (tmp_path / "noise").write_bytes(sound())
    assert medium.is_medium(tmp_path / "noise")


def test_paths_are_found_in_what_is_typed(tmp_path):
    (path := tmp_path / "my café (1).PNG").touch()
    escaped = str(path).replace(" ", "\\ ").replace("(", "\\(").replace(")", "\\)")
    for typed in (path, f"'{path}'", f'"{path}"', path if WINDOWS else escaped, path.as_uri()):
        assert named_media(f"{typed} ") == ([path], "")
        assert named_media(f"What's in {typed}? Be brief") == ([path], f"What's in {path.name}? Be brief")
        assert named_media(f"{typed} {typed} Compare") == ([path, path], "Compare")
    assert named_media(" how do I open absent.png? ") == ([], " how do I open absent.png? ")


@pytest.mark.parametrize(
    ("size", "most", "grid"),
    [((100, 100), 16, (1, 1)), ((640, 480), 16, (1, 1)), ((1024, 1024), 16, (2, 2)), ((4032, 3024), 16, (4, 3)),
     ((4000, 4000), 16, (3, 3)), ((4000, 4000), 17, (4, 4)), ((4000, 4000), 4, (1, 1)), ((30, 9000), 16, (1, 4)), ((900, 400), 0, (1, 1))],
)  # fmt: skip
def test_a_picture_gets_only_the_tiles_that_it_can_fill(size, most, grid):
    assert tiling.grid_for(size, 512, most) == grid


def test_tiles_are_marked_as_in_training():
    parts = tiling.tiled(GREY.convert("RGB"), side=16, most_tiles=9)
    rows = ["".join(f"<fake_token_around_image><row_{r}_col_{c}>#" for c in (1, 2, 3)) + "\n" for r in (1, 2)]
    expected = "".join(rows) + "\n<fake_token_around_image><global-img>#<fake_token_around_image>"
    assert "".join(part if isinstance(part, str) else "#" for part in parts) == expected
    assert [tile.getpixel((8, 8))[0] for tile in parts[1:12:2]] == [20, 90, 160, 230, 60, 130]


def test_prefixes_part_only_between_pieces():
    piece = SimpleNamespace(rows=6, positions=2)
    first, second = (np.array([5, 6, *spans.ids_of(piece, name), 7], np.int32) for name in "ab")
    assert [shared_length(first, first[:length]) for length in range(10)] == [0, 1, 2, 2, 2, 2, 2, 2, 8, 9]
    assert shared_length(first, second) == 2
    assert spans.cuts(first, 3) == [2, 8, 9]
    assert [spans.positions_by_length(first)[length] for length in (2, 8, 9)] == [2, 4, 5]


def test_a_draft_skips_a_stretch_of_the_words_between_pictures():
    words, tip = Visibility(skipped=(range(2, 5), range(8, 9), range(12, 15))), chain(range(20))
    seen = [node.token for node in words.path(tip)]
    for start, stop in ((0, 1), (2, 5), (1, 8), (3, 4), (4, 4)):
        less = words.without(range(start, stop))
        assert [node.token for node in less.path(tip)] == seen[:start] + seen[stop:]
        assert less.seen(20) == len(seen) - (stop - start)
