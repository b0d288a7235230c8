"""Gamma, colour jitter, greyscale, blur and solarisation in PyTorch, with separate parameters for each view.

Views are `[N, C, H, W]` in 0..1, and parameters are `[N, 1, 1, 1]`. An operation may overwrite its input. Three
channels are RGB. Any other number are bands of no particular colour, whose grey is their mean and which have no hue.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from equipart_data.augment.parameters import (
    BLUR_SIGMA,
    BRIGHTNESS,
    CONTRAST,
    GAMMA,
    GREY,
    HUE,
    IDENTITY_COLOUR,
    JITTER_ORDER,
    SATURATION,
    SOLARIZE,
)
from equipart_data.loading.batch import index_copy_, to_device

LUMA_WEIGHTS = (0.2989, 0.587, 0.114)  # as in torchvision
BLUR_RADIUS_SIGMAS = 3
_CPU_GROUP_ELEMENTS = 2**19  # A CPU jitters as many views at a time as fit its cache.


def recolour_(views: Tensor, colour: np.ndarray) -> None:
    """Applies `ViewParameters.colour` `[9, N]` in place. Each operation runs only on the views that drew it."""
    active = colour != IDENTITY_COLOUR[:, None]
    if views.shape[1] == 1:
        active[[SATURATION, GREY]] = False
    if views.shape[1] != 3:
        active[HUE] = False

    def apply(operation: int, mask: np.ndarray) -> None:
        indices = np.flatnonzero(mask)
        if not len(indices):
            return
        values = to_device(colour[operation, indices], views.device, views.dtype).view(-1, 1, 1, 1)
        selected = views.index_select(0, to_device(indices, views.device))
        index_copy_(views, indices, _OPERATIONS[operation](selected, values))

    apply(GAMMA, active[GAMMA])
    jittered = np.flatnonzero(active[JITTER_ORDER])
    group_size = max(1, _CPU_GROUP_ELEMENTS // views[0].numel()) if views.is_cpu else len(views)
    for start in range(0, len(jittered), group_size):
        group = jittered[start : start + group_size]
        _jitter_(views, group, np.where(active, colour, IDENTITY_COLOUR[:, None])[:, group])
    for operation in (GREY, BLUR_SIGMA, SOLARIZE):
        apply(operation, active[operation])


def luma(views: Tensor) -> Tensor:
    """Converts `[N, C, H, W]` to greyscale, `[N, 1, H, W]`."""
    if views.shape[1] == 1:
        return views
    if views.shape[1] != 3:
        return views.mean(1, keepdim=True)
    red, green, blue = views.split(1, dim=1)
    return (red * LUMA_WEIGHTS[0]).add_(green, alpha=LUMA_WEIGHTS[1]).add_(blue, alpha=LUMA_WEIGHTS[2])


def _jitter_(views: Tensor, indices: np.ndarray, colour: np.ndarray) -> None:
    """Jitters `views[indices]` by `colour` `[9, M]` in seven passes, where one per step and operation would be 16.

    Brightness, contrast and saturation are one operation: a blend with black, with the mean grey or with the grey. All
    views shift their hue in the middle pass. Sorted by the step at which they do, those in any other pass are a slice.
    """
    steps = (colour[JITTER_ORDER].astype(np.int64) >> np.arange(0, 8, 2)[:, None]) & 3  # [4, M]: the operations
    hue_steps = (steps == HUE).argmax(axis=0)
    order = np.argsort(hue_steps, kind="stable")
    # Rotated so that index 0 is the hue's step, 1 the step after it, and -1 the step before it.
    steps = np.take_along_axis(steps, (hue_steps + np.arange(4)[:, None]) % 4, axis=0)[:, order]
    factors = np.take_along_axis(colour[:, order], steps, axis=0)[..., None]  # [4, M, 1]
    channels = views.shape[1]
    weights = LUMA_WEIGHTS if channels == 3 else np.full(channels, 1 / channels)
    per_channel = (1 - factors) * (steps != BRIGHTNESS)[..., None] * weights
    per_channel[0] = factors[0] - np.arange(channels) / 3  # The hue takes offsets, not the weights of a grey.
    table = np.concatenate([factors, (steps == CONTRAST)[..., None], per_channel], axis=2)[..., None]
    columns = to_device(table, views.device, views.dtype).split([1, 1, channels], dim=2)  # each [4, M, 1 or C, 1]

    selected = views.index_select(0, to_device(indices[order], views.device))
    pixels = selected.flatten(2)
    for distance in range(-3, 4):
        start, end = np.searchsorted(hue_steps[order] + distance, [0, 4])
        if distance == 0 and colour[HUE].any():
            _shift_hue_(pixels, columns[2][0])
        elif distance != 0 and start < end:
            _blend_with_grey_(pixels[start:end], *(column[distance, start:end] for column in columns))
    index_copy_(views, indices[order], pixels.view_as(selected))


def _blend_with_grey_(pixels: Tensor, factors: Tensor, takes_mean: Tensor, grey_weights: Tensor) -> None:
    """`pixels` is `[M, C, H * W]`, `grey_weights` `[M, C, 1]`, and the others `[M, 1, 1]`."""
    grey = grey_weights.mT @ pixels
    grey.lerp_(grey.mean(2, keepdim=True), takes_mean)
    torch.addcmul(grey, pixels, factors, out=pixels).clamp_(0, 1)


def _shift_hue_(pixels: Tensor, offsets: Tensor) -> None:
    """For `pixels` `[M, 3, H * W]`. `offsets` `[M, 3, 1]` is the shift minus each channel's own hue, in turns.

    A hue shift keeps each pixel's maximum and minimum, so it needs no full HSV conversion.
    """
    red, green, blue = pixels.split(1, dim=1)
    lowest, highest = pixels.amin(1, keepdim=True), pixels.amax(1, keepdim=True)
    chroma = highest - lowest
    # The way from red in sixths of a turn is 1 - r + g + b, with the channels stretched to 0..1.
    hue = (green - red).add_(blue).sub_(lowest).add_(chroma).div_(chroma.clamp(min=1e-30)).copysign_(green - blue)
    distance = torch.add(offsets, hue, alpha=1 / 6)
    # A channel is at the maximum within one sixth of its own hue, and falls to the minimum over the next sixth.
    falloff = distance.sub_(distance.round()).abs_().sub_(1 / 6).clamp_(0, 1 / 6)
    torch.addcmul(highest, chroma, falloff, value=-6, out=pixels)


def _adjust_gamma(views: Tensor, gammas: Tensor) -> Tensor:
    """`views ** gammas`, three times as fast as `pow` on the CPU. The clamps avoid slow zeros and denormals."""
    exponents = views.clamp(min=1e-30).log2_().mul_(gammas).clamp_(min=-100)
    return exponents.exp2_().mul_(views.sign_())  # The sign keeps black at exactly 0.


def _to_grey(views: Tensor, _: Tensor) -> Tensor:
    return luma(views).expand_as(views)


def _blur(views: Tensor, sigmas: Tensor) -> Tensor:
    """Gaussian blur with reflect padding, as products with one banded matrix per view."""
    last = views.shape[-1] - 1
    sigmas = sigmas.view(-1, 1)
    offsets = torch.arange(2 * last + 2, dtype=views.dtype, device=views.device)
    radius = (BLUR_RADIUS_SIGMAS * sigmas.float()).ceil().clamp(max=last)
    exponents = (offsets / sigmas).square_().mul_(-0.5).clamp_(min=-40)  # Denormals would be slow.
    taps = exponents.exp_().mul_(offsets <= radius)

    direct, about_first, about_last = to_device(_blur_offsets(last), views.device)
    matrix = taps[:, direct]
    matrix += taps[:, about_first]
    matrix += taps[:, about_last]
    matrix = matrix.div_(matrix.sum(-1, keepdim=True))[:, None]
    return matrix @ views @ matrix.mT


@lru_cache(maxsize=16)
def _blur_offsets(last: int) -> np.ndarray:
    """`[3, targets, sources]`: the offset to a source, and to its reflections about the first and the last pixel."""
    source = np.arange(last + 1)
    target = source[:, None]
    beyond_every_radius = 2 * last + 1
    about_first = np.where(source > 0, target + source, beyond_every_radius)
    about_last = np.where(source < last, 2 * last - target - source, beyond_every_radius)
    return np.stack([np.abs(target - source), about_first, about_last])


def _solarize(views: Tensor, _: Tensor) -> Tensor:
    return torch.minimum(views, 1 - views)


_OPERATIONS: dict[int, Callable[[Tensor, Tensor], Tensor]] = {
    GAMMA: _adjust_gamma,
    GREY: _to_grey,
    BLUR_SIGMA: _blur,
    SOLARIZE: _solarize,
}
