"""The settings of one kind of view."""

import math
from dataclasses import dataclass, field
from numbers import Integral, Real

from equipart_data.errors import DataError

_LIMITS = {
    **dict.fromkeys(["flip", "vflip", "rot90", "shift", "elastic", "jitter", "grey", "blur", "solarize"], 1.0),
    **dict.fromkeys(["brightness", "contrast", "saturation"], math.inf),
    "rotation": 180.0,
    "shear": 80.0,
    "hue": 0.5,
}
_RANGES = {"scale": 1.0, "ratio": math.inf, "zoom": math.inf, "gamma": math.inf, "blur_sigma": math.inf}


@dataclass
class Crop:
    """`count` views of `size` x `size` pixels. The steps run in the order of the fields, and all are off by default.

    A single strength s is drawn from -s to s; a pair is a range.
    """

    size: int
    count: int = 1

    scale: list[float] = field(default_factory=lambda: [1.0, 1.0])  # share of the image's area
    ratio: list[float] = field(default_factory=lambda: [3 / 4, 4 / 3])  # width / height, log-uniform
    flip: float = 0.0  # probability, left to right

    rotation: float = 0.0  # degrees
    shear: float = 0.0  # degrees
    zoom: list[float] = field(default_factory=lambda: [1.0, 1.0])  # log-uniform; above 1 magnifies
    shift: float = 0.0  # fraction of the side
    elastic: float = 0.0  # fraction of the side, by which each point of a 4 x 4 grid moves

    gamma: list[float] = field(default_factory=lambda: [1.0, 1.0])  # exponent, log-uniform
    jitter: float = 0.0  # probability of the next four, which then run in a random order, as in torchvision
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0  # turns of the colour wheel
    grey: float = 0.0  # probability
    blur: float = 0.0  # probability
    blur_sigma: list[float] = field(default_factory=lambda: [0.1, 2.0])  # pixels of the view
    solarize: float = 0.0  # probability of inverting the values above one half

    # For images that have no "up". These two run with `flip`.
    vflip: float = 0.0  # probability, top to bottom
    rot90: float = 0.0  # probability of 0, 1, 2 or 3 quarter turns, each as likely

    role: str | None = None  # Global views give the targets, and local ones only predict them. None goes by size.

    def __post_init__(self) -> None:
        for name, least in (("size", 1), ("count", 0)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or int(value) < least:
                raise DataError(f"{name} must be a whole number of at least {least}, not {value!r}")
        if self.role not in ("global", "local", None):
            raise DataError(f"role must be global or local, not {self.role!r}")
        for name, limit in _LIMITS.items():
            value = getattr(self, name)
            if not _is_number(value) or not 0 <= value <= limit:
                allowed = "0 or more" if limit == math.inf else f"between 0 and {limit:g}"
                raise DataError(f"{name} must be {allowed}, not {value!r}")
        for name, limit in _RANGES.items():
            value = getattr(self, name)
            pair = list(value) if hasattr(value, "__iter__") else []
            if len(pair) != 2 or not all(map(_is_number, pair)) or not 0 < pair[0] <= pair[1] <= limit:
                bound = "" if limit == math.inf else f" <= {limit:g}"
                raise DataError(f"{name} must be [low, high] with 0 < low <= high{bound}, not {value!r}")
            setattr(self, name, [float(end) for end in pair])


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
