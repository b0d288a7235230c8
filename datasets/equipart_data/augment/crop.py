"""The settings of one kind of view."""

import math
from dataclasses import dataclass, field
from numbers import Integral, Real

from equipart_data.errors import DataError

_MAX_VALUES = {
    **dict.fromkeys(["flip", "vflip", "rot90", "shift", "elastic", "jitter", "grey", "blur", "solarize"], 1.0),
    **dict.fromkeys(["brightness", "contrast", "saturation"], math.inf),
    "rotation": 180.0,
    "shear": 80.0,
    "hue": 0.5,
}
_MAX_RANGE_ENDS = {"scale": 1.0, "ratio": math.inf, "zoom": math.inf, "gamma": math.inf, "blur_sigma": math.inf}


@dataclass
class Crop:
    """One kind of random view. The augmentations run in the order listed, and all are off by default.

    A pair is a [low, high] range. A single strength s is drawn from -s to s.

    Args:
        size: the side of a view, in pixels.
        count: the number of views per image.
        scale: the range of the crop's area, as a fraction of the image's.
        ratio: the range of the crop's width / height, log-uniform, in the image as if it were square.
        flip: the probability of a horizontal flip.
        vflip: the probability of a vertical flip.
        rot90: the probability of rotating by 0, 1, 2 or 3 quarter turns, each equally likely.
        rotation: the maximum rotation, in degrees.
        shear: the maximum shear, in degrees.
        zoom: the range of the zoom factor, log-uniform. Above 1 magnifies.
        shift: the maximum translation, as a fraction of the side.
        elastic: the maximum displacement of each point of a 4 x 4 grid, as a fraction of the side.
        gamma: the range of the gamma exponent, log-uniform.
        jitter: the probability of colour jitter: the next four, in random order, as in torchvision's `ColorJitter`.
        brightness: the maximum change of the brightness factor.
        contrast: the maximum change of the contrast factor.
        saturation: the maximum change of the saturation factor.
        hue: the maximum hue shift, in turns of the colour wheel.
        grey: the probability of converting to greyscale.
        blur: the probability of Gaussian blur.
        blur_sigma: the range of the blur's standard deviation, in pixels of the view.
        solarize: the probability of inverting the values above one half.
        role: "global" views give the targets, and "local" views only predict them. With None, the size decides.
    """

    size: int
    count: int = 1

    scale: list[float] = field(default_factory=lambda: [1.0, 1.0])
    ratio: list[float] = field(default_factory=lambda: [3 / 4, 4 / 3])
    flip: float = 0.0

    rotation: float = 0.0
    shear: float = 0.0
    zoom: list[float] = field(default_factory=lambda: [1.0, 1.0])
    shift: float = 0.0
    elastic: float = 0.0

    gamma: list[float] = field(default_factory=lambda: [1.0, 1.0])
    jitter: float = 0.0
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0
    grey: float = 0.0
    blur: float = 0.0
    blur_sigma: list[float] = field(default_factory=lambda: [0.1, 2.0])
    solarize: float = 0.0

    vflip: float = 0.0
    rot90: float = 0.0

    role: str | None = None

    def __post_init__(self) -> None:
        for name, minimum in (("size", 1), ("count", 0)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or int(value) < minimum:
                raise DataError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
        if self.role not in ("global", "local", None):
            raise DataError(f"role must be global or local, not {self.role!r}")
        for name, limit in _MAX_VALUES.items():
            value = getattr(self, name)
            if not _is_finite_number(value) or not 0 <= value <= limit:
                allowed = "0 or more" if limit == math.inf else f"between 0 and {limit:g}"
                raise DataError(f"{name} must be {allowed}, not {value!r}")
        for name, limit in _MAX_RANGE_ENDS.items():
            value = getattr(self, name)
            pair = list(value) if hasattr(value, "__iter__") else []
            if len(pair) != 2 or not all(map(_is_finite_number, pair)) or not 0 < pair[0] <= pair[1] <= limit:
                bound = "" if limit == math.inf else f" <= {limit:g}"
                raise DataError(f"{name} must be [low, high] with 0 < low <= high{bound}, not {value!r}")
            setattr(self, name, [float(end) for end in pair])


def _is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
