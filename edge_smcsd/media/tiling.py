"""Cut a picture into the square tiles that SmolVLM and Idefics3 read, with the marks that say where each one lies.

Their own code enlarges every picture to four tiles across, which takes up to 17 times as long and adds no detail.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_ACROSS = 4  # tiles, as in training
SLACK = 0.25  # of a tile: a side that is only so much too long is squeezed, and gets no further one
_AROUND = "<fake_token_around_image>"


class Grid(NamedTuple):
    columns: int
    rows: int

    @property
    def tiles(self) -> int:
        """Several come with one more, of the whole picture."""
        count = self.columns * self.rows
        return count + 1 if count > 1 else 1


def grid_for(size: tuple[int, int], side: int, most_tiles: int) -> Grid:
    """The finest that is allowed, and that does not enlarge the picture by a whole tile."""

    def at(longest: int) -> Grid:
        scale = min(1.0, longest * side / max(size))
        columns, rows = (max(1, math.ceil(length * scale / side - SLACK)) for length in size)
        return Grid(columns, rows)

    grids = map(at, range(MOST_ACROSS, 0, -1))
    return next(grid for grid in grids if grid.tiles <= max(1, most_tiles))


def tiled(picture: "Image", side: int, most_tiles: int) -> "list[str | Image]":
    """Marks and tiles take turns."""
    from PIL.Image import Resampling

    grid = grid_for(picture.size, side, most_tiles)
    parts: list[str | Image] = []
    marks = ""
    if grid.tiles > 1:
        whole = picture.resize((grid.columns * side, grid.rows * side), Resampling.LANCZOS)
        for row in range(grid.rows):
            for column in range(grid.columns):
                parts.append(f"{marks}{_AROUND}<row_{row + 1}_col_{column + 1}>")
                parts.append(whole.crop((column * side, row * side, (column + 1) * side, (row + 1) * side)))
                marks = ""
            marks = "\n"
        marks += "\n"
    overview = picture.resize((side, side), Resampling.LANCZOS)
    return [*parts, f"{marks}{_AROUND}<global-img>", overview, _AROUND]
