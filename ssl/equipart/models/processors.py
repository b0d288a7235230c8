"""What an image processor of transformers does to pixels."""

from typing import Any

import numpy as np

_BICUBIC = 3  # as Pillow numbers it
_PROBE_SIZE = 64


def read_processor(processor: Any, channels: int) -> tuple[dict[str, Any], bool]:
    """Return the fields of a `Preprocessing`, and whether it gives the network BGR.

    The colours are measured, since each family has its own flags, and some keep a mean and std that they never use.
    """

    def output(colour: Any) -> np.ndarray:
        """[C] for an image of one `colour` [C]."""
        image = np.full((_PROBE_SIZE, _PROBE_SIZE, channels), colour, np.uint8)
        pixels = processor([image], input_data_format="channels_last", return_tensors="pt")["pixel_values"][0]
        return np.asarray(pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2], np.float64)

    black = output(0)
    std = 1 / (output(255) - black)
    red = (output([255] + [0] * (channels - 1)) - black) * std
    is_bgr = channels == 3 and bool(red[2] > red[0])
    order = slice(None, None, -1 if is_bgr else 1)

    settings = processor.to_dict()
    resized = settings["size"].get("shortest_edge") or settings["size"]["height"]
    size = settings["crop_size"]["height"] if settings.get("do_center_crop") else resized
    return {
        "mean": _without_rounding(-black * std, settings.get("image_mean"))[order],
        "std": _without_rounding(std, settings.get("image_std"))[order],
        "size": size,
        "crop_fraction": settings.get("crop_pct") or min(size / resized, 1.0),
        "interpolation": "bicubic" if settings.get("resample") == _BICUBIC else "bilinear",
    }, is_bgr


def _without_rounding(measured: np.ndarray, stated: Any) -> tuple[float, ...]:
    """The `stated` values where they are in effect, so that rounding does not make another encoder of the same."""
    if np.shape(stated) == measured.shape and np.allclose(measured, stated, rtol=0, atol=1e-5):
        return tuple(stated)
    return tuple(float(f"{value:.6g}") + 0.0 for value in measured)  # Adding turns -0.0 into 0.0.
