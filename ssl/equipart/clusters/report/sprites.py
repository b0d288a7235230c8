"""The report's thumbnails, as JPEG sprite sheets in base64: far smaller and quicker than a file for each."""

import base64
import io
import math
from typing import Any

import numpy as np
from PIL import Image

from equipart.clusters.inputs import Inputs
from equipart_data.loading.previews import previews

_COLUMNS = 16
_TILES_PER_SHEET = _COLUMNS**2
_GREY = 128  # for an image that can no longer be read
_JPEG_BLOCK = 16  # Tiles of whole blocks do not bleed into each other.


def sprite_sheets(inputs: Inputs, rows: np.ndarray) -> dict[str, Any]:
    """The thumbnails of the ascending `rows` [N], in that order. Each is the whole image, stretched to a square."""
    side = _tile_side(inputs, len(rows))
    num_sheets = math.ceil(len(rows) / _TILES_PER_SHEET)
    tiles = np.full((num_sheets * _TILES_PER_SHEET, side, side, 3), _GREY, np.uint8)
    sizes = np.ones((len(rows), 2), int)
    for images, first_row, part in inputs.by_split(rows):
        for position, picture in previews(images, rows[part] - first_row, 3 * side):
            tiles[part.start + position] = np.asarray(picture.resize((side, side)))
            sizes[part.start + position] = picture.size

    sheets = []
    for grid in tiles.reshape(num_sheets, _COLUMNS, _COLUMNS, side, side, 3):
        pixels = grid.swapaxes(1, 2).reshape(_COLUMNS * side, _COLUMNS * side, 3)
        encoded = io.BytesIO()
        Image.fromarray(pixels).save(encoded, "JPEG", quality=90 if side < 64 else 75, optimize=True)
        sheets.append(base64.b64encode(encoded.getvalue()).decode())
    widths, heights = sizes.T.tolist()  # as reduced for reading
    return {"side": side, "columns": _COLUMNS, "sheets": sheets, "widths": widths, "heights": heights}


def _tile_side(inputs: Inputs, count: int) -> int:
    side = 96 if count <= 3000 else 64
    native_size = inputs.images["train"].size
    if native_size is None:
        return side
    whole_blocks = math.ceil(min(native_size) / _JPEG_BLOCK) * _JPEG_BLOCK
    return min(side, max(32, whole_blocks))
