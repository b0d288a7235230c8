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
    if len(jittered) and not views.is_cpu:
        _jitter_in_few_operations_(views, jittered, np.where(active, colour, IDENTITY_COLOUR[:, None])[:, jittered])
    elif len(jittered):
        for step_operation in _jitter_steps(colour):
            for operation in (BRIGHTNESS, CONTRAST, SATURATION, HUE):
                apply(operation, active[JITTER_ORDER] & active[operation] & (step_operation == operation))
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


def _jitter_steps(colour: np.ndarray) -> np.ndarray:
    """`[4, N]`: the operation of each view at each step of the jitter."""
    return (colour[JITTER_ORDER].astype(np.int64) >> np.arange(0, 8, 2)[:, None]) & 3


def _jitter_in_few_operations_(views: Tensor, indices: np.ndarray, colour: np.ndarray) -> None:
    """Jitters `views[indices]` by `colour` `[9, M]` in seven passes, where one per step and operation would be 16.

    Brightness, contrast and saturation are one operation: a blend with black, with the mean grey or with the grey. All
    views shift their hue in the middle pass. Sorted by the step at which they do, those in any other pass are a slice.
    """
    steps = _jitter_steps(colour)
    factors = np.take_along_axis(colour, steps, axis=0)
    blends = np.stack([factors, (1 - factors) * (steps == CONTRAST), (1 - factors) * (steps == SATURATION)], axis=1)
    hue_steps = (steps == HUE).argmax(axis=0)
    order = np.argsort(hue_steps, kind="stable")
    # Rotated so that index 0 is the hue's step, 1 the step after it, and -1 the step before it.
    passes = np.take_along_axis(blends, (hue_steps + np.arange(4)[:, None, None]) % 4, axis=0)
    table = to_device(passes[..., order], views.device, views.dtype)[..., None, None, None]  # [4, 3, M, 1, 1, 1]

    selected = views.index_select(0, to_device(indices[order], views.device))
    for distance in range(-3, 4):
        start, end = np.searchsorted(hue_steps[order] + distance, [0, 4])
        if distance == 0 and colour[HUE].any():
            selected = _adjust_hue(selected, table[0, 0])
        elif distance != 0 and start < end:
            _blend_with_greys_(selected[start:end], *table[distance, :, start:end])
    index_copy_(views, indices[order], selected)


def _blend_with_greys_(views: Tensor, factors: Tensor, mean_weights: Tensor, grey_weights: Tensor) -> None:
    grey = luma(views)
    other = torch.addcmul(grey.mean((2, 3), keepdim=True) * mean_weights, grey, grey_weights)
    torch.addcmul(other, views, factors, out=views).clamp_(0, 1)


def _adjust_gamma(views: Tensor, gammas: Tensor) -> Tensor:
    """`views ** gammas`, three times as fast as `pow` on the CPU. The clamps avoid slow zeros and denormals."""
    exponents = views.clamp(min=1e-30).log2_().mul_(gammas).clamp_(min=-100)
    return exponents.exp2_().mul_(views.sign_())  # The sign keeps black at exactly 0.


def _adjust_brightness(views: Tensor, factors: Tensor) -> Tensor:
    return views.mul_(factors).clamp_(max=1)


def _adjust_contrast(views: Tensor, factors: Tensor) -> Tensor:
    return _blend(views, luma(views).mean((2, 3), keepdim=True), factors)


def _adjust_saturation(views: Tensor, factors: Tensor) -> Tensor:
    return _blend(views, luma(views), factors)


def _blend(views: Tensor, other: Tensor, factors: Tensor) -> Tensor:
    return views.mul_(factors).add_(other * (1 - factors)).clamp_(0, 1)


def _adjust_hue(views: Tensor, shifts: Tensor) -> Tensor:
    """A hue shift keeps each pixel's maximum and minimum, so it needs no full HSV conversion."""
    red, green, blue = views.split(1, dim=1)
    value = views.amax(1, keepdim=True)
    chroma = value - views.amin(1, keepdim=True)
    # The hue is in sixths of the colour wheel: red is 0, green 2 and blue 4.
    hue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(value == red, green - blue, hue)
    hue = hue.div_(chroma.clamp(min=1e-30)).add_(6 * shifts)
    # A channel is at the maximum within one sixth of its own hue, and falls to the minimum over the next sixth.
    channel_hues = torch.arange(0, 6, 2, dtype=views.dtype, device=views.device).view(3, 1, 1)
    distance = hue - channel_hues
    distance = distance.sub_((distance / 6).round_(), alpha=6).abs_()
    falloff = distance.sub_(1).clamp_(0, 1)
    return torch.addcmul(value, chroma, falloff, value=-1)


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
    BRIGHTNESS: _adjust_brightness,
    CONTRAST: _adjust_contrast,
    SATURATION: _adjust_saturation,
    HUE: _adjust_hue,
    GREY: _to_grey,
    BLUR_SIGMA: _blur,
    SOLARIZE: _solarize,
}
