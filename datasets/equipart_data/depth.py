"""Images of more than 8 bits per channel, which Pillow's own conversion clips to white."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from PIL import Image


def is_deep(picture: Image.Image, value_range: Sequence[float] | str | None) -> bool:
    return picture.mode.startswith(("I", "F"))


def to_eight_bits(picture: Image.Image, file: BinaryIO, value_range: Sequence[float] | str | None) -> Image.Image:
    values = np.asarray(picture)
    low, high = value_range if isinstance(value_range, tuple) else (0, 65535)
    return Image.fromarray(np.rint((values.astype(np.float32) - low) * (255 / (high - low))).clip(0, 255).astype("u1"))
