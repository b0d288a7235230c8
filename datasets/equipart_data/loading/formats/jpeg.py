"""JPEGs that lack their last bytes, which browsers show and Pillow refuses."""

import io
import re
from contextlib import suppress

import numpy as np
from PIL import Image

_END_MARKER = b"\xff\xd9"
_FRAME_MARKER = b"\xff\xc2"  # of a progressive JPEG
_TABLE_MARKER = b"\xff\xc4"
_SCAN_MARKER = b"\xff\xda"
# The header of a progressive scan that completes a component: coefficients up to 63, down to their lowest bit.
_FINAL_SCAN = re.compile(rb"\xff\xda\x00\x08\x01(.).[\x01-\x3f]\x3f[\x00\x10]", re.DOTALL)
_MAX_LOST_FRACTION = 0.1
_BLOCK_SIDE = 16
_PADDING = bytes(range(255))


def with_end_marker(content: bytes) -> bytes | None:
    """A truncated JPEG made readable, or None if too much of the picture is lost."""
    # The cut may lie in the tables or the header before a scan, which are then dropped.
    for kept in (content, content.rpartition(_TABLE_MARKER)[0]):
        with suppress(OSError):
            image = Image.open(io.BytesIO(kept + _END_MARKER), formats=["JPEG"])
            pixels = np.atleast_3d(np.asarray(image))
            is_enough = _has_most_detail(kept, pixels) if image.info.get("progressive") else _has_most_area(pixels)
            return kept + _END_MARKER if is_enough else None
    return None


def _has_most_area(pixels: np.ndarray) -> bool:
    """libjpeg paints the blocks that it has no data for mid-grey. They run on to the last of `pixels` [H, W, C]."""
    is_grey = ((pixels == 127) | (pixels == 128)).all(axis=2)
    is_in_grey_end = np.logical_and.accumulate(is_grey[::-1, -1])[::-1]  # [H]
    lost = np.count_nonzero(is_grey[is_in_grey_end])
    return bool(lost <= max(_MAX_LOST_FRACTION * is_grey.size, min(_BLOCK_SIDE**2, is_grey.size / 4)))


def _has_most_detail(content: bytes, pixels: np.ndarray) -> bool:
    """Whether a progressive JPEG has reached its last scan of luma, and its open scan lacks few bytes."""
    first_component = content[content.rfind(_FRAME_MARKER) + 10]
    finished = {component[0] for component in _FINAL_SCAN.findall(content)}
    if first_component not in finished or len(finished) < pixels.shape[2] - 1:
        return False
    # Made-up data changes the picture from the row at which the real data ends.
    padded = Image.open(io.BytesIO(content + _PADDING + _END_MARKER), formats=["JPEG"])
    changed_rows = np.flatnonzero((np.atleast_3d(np.asarray(padded)) != pixels).any(axis=(1, 2)))
    if not len(changed_rows):
        return True
    scan_bytes = len(content) - content.rfind(_SCAN_MARKER)
    cut_row = int(changed_rows[0])
    rows_done = cut_row + _BLOCK_SIDE if cut_row else 1  # A scan that has barely begun may be of any length.
    lost_bytes = scan_bytes * (len(pixels) - rows_done) / rows_done
    return lost_bytes <= _MAX_LOST_FRACTION * len(content)
