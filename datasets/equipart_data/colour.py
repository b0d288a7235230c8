"""Gamma, jitter, grey, blur and solarisation in plain PyTorch, with other settings for each picture.

Pictures are `[n, 1 or 3, size, size]` in 0..1, and amounts are `[n, 1, 1, 1]`. An operation may overwrite its input.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from equipart_data.batch import put_rows_, to_device
from equipart_data.plan import BRIGHTNESS, CONTRAST, GAMMA, GREY, HUE, SATURATION, SEQUENCE, SIGMA, SOLARIZE, UNCHANGED

LUMA = (0.2989, 0.587, 0.114)  # torchvision's weights
BLUR_REACH = 3  # in standard deviations


def recolour_(pictures: Tensor, colour: np.ndarray) -> None:
    """Carries out `Plan.colour`, `[9, n]`. Each operation touches only the pictures that drew it."""
    changes = colour != UNCHANGED[:, None]
    if pictures.shape[1] == 1:
        changes[[SATURATION, HUE, GREY]] = False

    def apply(row: int, wanted: np.ndarray) -> None:
        chosen = np.flatnonzero(wanted)
        if not len(chosen):
            return
        amounts = to_device(colour[row, chosen], pictures.device, pictures.dtype).view(-1, 1, 1, 1)
        selected = pictures.index_select(0, to_device(chosen, pictures.device))
        put_rows_(pictures, chosen, _OPERATIONS[row](selected, amounts))

    apply(GAMMA, changes[GAMMA])
    if changes[SEQUENCE].any():
        sequences = colour[SEQUENCE].astype(np.int64)
        for step in range(4):
            for row in (BRIGHTNESS, CONTRAST, SATURATION, HUE):
                apply(row, changes[SEQUENCE] & changes[row] & (sequences >> 2 * step & 3 == row))
    for row in (GREY, SIGMA, SOLARIZE):
        apply(row, changes[row])


def luma(pictures: Tensor) -> Tensor:
    """`[n, 1, size, size]`."""
    if pictures.shape[1] == 1:
        return pictures
    red, green, blue = pictures.split(1, dim=1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def _power(pictures: Tensor, exponents: Tensor) -> Tensor:
    """Three times as fast as `pow` on the CPU, as long as zeros and denormals are kept away from it."""
    return pictures.clamp(min=1e-30).log2_().mul_(exponents).clamp_(min=-100).exp2_().mul_(pictures.sign_())


def _blend(pictures: Tensor, other: Tensor, amounts: Tensor) -> Tensor:
    return pictures.mul_(amounts).add_(other * (1 - amounts)).clamp_(0, 1)


def _turn_hue(pictures: Tensor, turns: Tensor) -> Tensor:
    """A turn keeps each pixel's largest and smallest value, so the rest of HSV is not needed."""
    red, green, blue = pictures.split(1, dim=1)
    high = pictures.amax(1, keepdim=True)
    chroma = high - pictures.amin(1, keepdim=True)
    sixths = torch.where(
        high == red, green - blue, torch.where(high == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    sixths = sixths.div_(chroma.clamp(min=1e-30)).add_(6 * turns)
    # Each channel is full within one sixth of its own hue, and falls to the smallest value over the next sixth.
    apart = sixths - torch.arange(0, 6, 2, dtype=pictures.dtype, device=pictures.device).view(3, 1, 1)
    apart = apart.sub_((apart / 6).round_(), alpha=6).abs_()
    return torch.addcmul(high, chroma, apart.sub_(1).clamp_(0, 1), value=-1)


def _blur(pictures: Tensor, sigmas: Tensor) -> Tensor:
    """A Gaussian with mirrored edges, as one banded matrix for each picture."""
    last = pictures.shape[-1] - 1
    positions = torch.arange(last + 1, device=pictures.device)
    offsets = torch.arange(2 * last + 2, dtype=pictures.dtype, device=pictures.device)
    sigmas = sigmas.view(-1, 1)
    inside = offsets <= (BLUR_REACH * sigmas.float()).ceil().clamp(max=last)
    taps = (offsets / sigmas).square_().mul_(-0.5).clamp_(min=-40).exp_().mul_(inside)  # Denormals would be slow.

    target, source, nothing = positions[:, None], positions, 2 * last + 1
    matrix = taps[:, (target - source).abs()]
    matrix += taps[:, torch.where(source > 0, target + source, nothing)]
    matrix += taps[:, torch.where(source < last, 2 * last - target - source, nothing)]
    matrix = matrix.div_(matrix.sum(-1, keepdim=True))[:, None]
    return matrix @ pictures @ matrix.mT


_OPERATIONS: dict[int, Callable[[Tensor, Tensor], Tensor]] = {
    GAMMA: _power,
    BRIGHTNESS: lambda pictures, amounts: pictures.mul_(amounts).clamp_(max=1),
    CONTRAST: lambda pictures, amounts: _blend(pictures, luma(pictures).mean((2, 3), keepdim=True), amounts),
    SATURATION: lambda pictures, amounts: _blend(pictures, luma(pictures), amounts),
    HUE: _turn_hue,
    GREY: lambda pictures, _: luma(pictures).expand_as(pictures),
    SIGMA: _blur,
    SOLARIZE: lambda pictures, _: torch.minimum(pictures, 1 - pictures),
}
