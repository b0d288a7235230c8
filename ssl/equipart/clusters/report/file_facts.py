"""What tells near-duplicates apart, for whoever must choose which to keep."""

import hashlib
from collections import Counter
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np
from PIL import Image

from equipart.clusters.inputs import Inputs
from equipart_data import DataError, Images
from equipart_data.loading.decoding import Picture
from equipart_data.loading.images import DecodedImages


def describe_copies(inputs: Inputs, rows: np.ndarray) -> list[dict[str, Any]]:
    """For one group's ascending `rows` [N]: `pixels`, `bytes`, and a `twin` letter that exact copies share."""
    facts = []
    for images, first_row, part in inputs.by_split(rows):
        facts += [_read_facts(images, row - first_row) for row in rows[part].tolist()]
    if not inputs.images:
        assert inputs.matrix is not None
        facts = [(None, None, _digest(inputs.matrix[row].tobytes())) for row in rows]

    counts = Counter(digest for _, _, digest in facts if digest is not None)
    repeated = [digest for digest, count in counts.items() if count > 1]
    letters: dict[bytes | None, str] = {digest: _letter(number) for number, digest in enumerate(repeated)}
    return [{"pixels": pixels, "bytes": size, "twin": letters.get(digest)} for pixels, size, digest in facts]


def _read_facts(images: Images, index: int) -> tuple[tuple[int, int] | None, int | None, bytes | None]:
    """The width and height, the file's size and its digest. Each is None if it is unknown."""
    try:
        content = images.content(index) if isinstance(images, DecodedImages) else images.read_reduced(index, None)
        if isinstance(content, np.ndarray):
            return (content.shape[1], content.shape[0]), None, _digest(content.tobytes())
        assert isinstance(images, DecodedImages)
        size = images.decoder.apply(lambda picture, _: _size(picture), content)
        encoded = content.read_bytes() if isinstance(content, Path) else content
    except (DataError, OSError):  # It has gone since it was embedded.
        return None, None, None
    return size, len(encoded), _digest(encoded)


def _size(picture: Picture) -> tuple[int, int]:
    if isinstance(picture, Image.Image):
        return picture.size
    return picture.values.shape[1], picture.values.shape[0]


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _letter(number: int) -> str:
    """A to Z, then AA, BB and so on."""
    rounds, place = divmod(number, len(ascii_uppercase))
    return ascii_uppercase[place] * (rounds + 1)
