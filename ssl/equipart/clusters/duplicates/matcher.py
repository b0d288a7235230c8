"""How well the pixels of two images match, if one may be a mirrored, cropped, resized or retouched copy of the other.

It works on their signatures. A coarse search finds the window of one image, the *whole*, that looks most like the
other, the *part*. Lucas-Kanade steps (inverse compositional, Baker and Matthews 2004) refine it. The two are then
correlated in bands of frequency.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor
from torch.nn import functional as F

from equipart.clusters.duplicates.signatures import SIDE

_LENGTHS = (1.0, 0.9, 0.8, 0.7, 0.6)  # of a window's side, as a fraction of the image's
_SEARCH_SIDE = 6
_SEARCH_MARGIN = 0.03  # A guess that is this close to a pair's best one is aligned too.
_MINIATURE_SIDE = 16
_COARSE_STEPS = 4
_FINE_SIDE = 24
_FINE_STEPS = 3
# A pair is given up if its correlation is lower after the search, or after the coarse steps.
_MIN_SEARCHED = 0.7
_MIN_ALIGNED = 0.85
_NUM_BANDS = 12  # of two DCT frequencies each
_TRUSTED_FREQUENCIES = 0.8  # Of those that a small image can hold, the highest depend on how it was resized.
_CHROMA_FREQUENCIES = 6  # JPEG keeps little detail in colour.
_DESCRIBED_FREQUENCIES = 8
_CHUNK = 256
_YCBCR = torch.tensor([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])


class _Guesses(NamedTuple):
    """G ways in which one image of a pair may be a part of the other."""

    pair: Tensor  # [G]
    whole: Tensor  # [G], an image's index
    part: Tensor  # [G], likewise
    is_mirrored: Tensor  # [G]
    windows: Tensor  # [G, (x, y), (centre, length)], where the whole spans -1 to 1

    def select(self, which: Tensor) -> "_Guesses":
        return _Guesses(*(column[which] for column in self))

    def images(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The wholes and the parts [G, H, W, ...] among `images`, with the parts mirrored to match."""
        parts = images[self.part]
        parts[self.is_mirrored] = parts[self.is_mirrored].flip(2)
        return images[self.whole], parts


class Matcher:
    """For uint8 `pixels` [N, SIDE, SIDE, 3] that were resized from images of `sizes` [N, (width, height)]."""

    def __init__(self, pixels: np.ndarray, sizes: np.ndarray) -> None:
        self._pixels = torch.from_numpy(pixels)
        self._sizes = torch.from_numpy(sizes).float()
        lumas = (chunk.float() @ _YCBCR[0] for chunk in self._pixels.split(_CHUNK))
        self._miniatures = torch.cat([_shrink(luma, _MINIATURE_SIDE) for luma in lumas])
        self._window_norms = torch.cat([_window_norms(chunk) for chunk in self._miniatures.split(_CHUNK)])

    def descriptors(self) -> Tensor:
        """Unit vectors [N, 64] that neither mirroring nor resizing changes."""
        basis = _dct_matrix(_MINIATURE_SIDE)[:_DESCRIBED_FREQUENCIES]
        spectrum = basis @ self._miniatures @ basis.T * _radii(_DESCRIBED_FREQUENCIES)
        odd = spectrum[:, :, 1::2].abs()  # Mirroring changes their signs.
        spectrum[:, :, 1::2] = odd - odd.mean((1, 2), keepdim=True)
        return F.normalize(spectrum.flatten(1))

    def correlate(self, pairs: Tensor) -> Tensor:
        """[P], up to 1, for `pairs` [P, 2] of indices. A pair that is plainly no match gets 0."""
        result = torch.zeros(len(pairs))
        guesses = self._guess(pairs)
        if not len(guesses.pair):
            return result

        wholes, parts = guesses.images(self._miniatures)
        guesses = guesses._replace(windows=_align(wholes, parts, guesses.windows, _COARSE_STEPS))
        correlations = (_cut_out(wholes, guesses.windows) * parts).sum((1, 2))
        best = result.scatter_reduce(0, guesses.pair, correlations, "amax")
        guesses = guesses.select(correlations >= best[guesses.pair].clamp(min=_MIN_ALIGNED))
        if not len(guesses.pair):
            return result

        wholes, parts = map(_luma_and_chroma, guesses.images(self._pixels))
        lumas = _shrink(wholes[:, 0], _FINE_SIDE), _shrink(parts[:, 0], _FINE_SIDE)
        windows = _align(*lumas, guesses.windows, _FINE_STEPS)
        resolutions = torch.minimum(self._sizes[guesses.whole] * windows[..., 1], self._sizes[guesses.part])
        correlations = _band_correlation(_warp(wholes, windows), parts, resolutions)
        return result.scatter_reduce(0, guesses.pair, correlations, "amax")

    def _guess(self, pairs: Tensor) -> _Guesses:
        """The best window with either image as the whole, and the other as it is or mirrored."""
        searched = torch.stack([self._search(*pairs.T), self._search(*pairs.flip(1).T)], 1)
        correlations, places = searched.flatten(3).max(3)
        needed = (correlations.amax((1, 2), keepdim=True) - _SEARCH_MARGIN).clamp(min=_MIN_SEARCHED)
        pair, is_swapped, is_mirrored = (correlations >= needed).nonzero().T
        intervals, _ = _intervals()
        place = places[pair, is_swapped, is_mirrored]
        windows = torch.stack([intervals[place // len(intervals)], intervals[place % len(intervals)]], 1)
        return _Guesses(pair, pairs[pair, is_swapped], pairs[pair, 1 - is_swapped], is_mirrored.bool(), windows)

    def _search(self, wholes: Tensor, parts: Tensor) -> Tensor:
        """The correlations [P, 2, I across, I down] of each part, as it is and mirrored, with its whole's windows."""
        _, matrices = _intervals()
        templates = _normalise(matrices[0] @ self._miniatures[parts] @ matrices[0].T)
        templates = torch.stack([templates, templates.flip(2)], 1)
        # No window is cut out. The wholes are resampled across, and the templates are spread out down.
        strips = torch.einsum("pyx,ajx->pajy", self._miniatures[wholes], matrices)
        spread_out = torch.einsum("pmij,diy->pmdjy", templates, matrices)
        return torch.einsum("pajy,pmdjy->pmad", strips, spread_out) / self._window_norms[wholes, None]


def _window_norms(miniatures: Tensor) -> Tensor:
    """[N, 16, 16] -> the length [N, I across, I down] of each searched window, less its mean."""
    _, matrices = _intervals()
    windows = torch.einsum("nyx,ajx,diy->nadij", miniatures, matrices, matrices).flatten(3)
    norms: Tensor = (windows - windows.mean(3, keepdim=True)).norm(dim=3)
    return norms.clamp(min=1e-3)


def _align(wholes: Tensor, templates: Tensor, windows: Tensor, steps: int) -> Tensor:
    """Move the `windows` [P, 2, 2] of `wholes` [P, S, S] onto `templates` [P, S, S]."""
    side = wholes.shape[-1]
    positions = _positions(side)
    down, across = torch.gradient(templates, spacing=2 / side, dim=(1, 2))
    # The last two absorb a change of brightness and of contrast.
    motions = [across, across * positions, down, down * positions[:, None], templates, torch.ones_like(templates)]
    jacobian = torch.stack(motions, 1).flatten(2)
    solver = torch.linalg.solve(jacobian @ jacobian.mT + 1e-3 * torch.eye(len(motions)), jacobian)[:, :4]

    for _ in range(steps):
        errors = _cut_out(wholes, windows) - templates
        step = (solver @ errors.flatten(1)[:, :, None]).view(-1, 2, 2)
        centres, lengths = (windows - windows[..., 1:] * step).unbind(2)
        lengths = lengths.clamp(_LENGTHS[-1] - 0.05, 1)
        windows = torch.stack([centres.clamp(lengths - 1, 1 - lengths), lengths], 2)
    return windows


def _band_correlation(first: Tensor, second: Tensor, resolutions: Tensor) -> Tensor:
    """[P], for images [P, 3, SIDE, SIDE] of which the poorer was made from `resolutions` [P, (x, y)] pixels.

    It is the mean over bands of frequency, each weighted by the detail that both have. So blur costs nothing, while
    edges count for more than the broad shapes that different pictures often share.
    """
    count = 2 * _NUM_BANDS
    basis = _dct_matrix(SIDE)[:count]
    radii = _radii(count)
    across, down = (torch.arange(count) < _TRUSTED_FREQUENCIES * resolutions[..., None]).unbind(1)
    limits = torch.tensor([count, _CHROMA_FREQUENCIES, _CHROMA_FREQUENCIES])[:, None, None]
    weights = radii * (radii < limits) * (down[:, None, :, None] & across[:, None, None, :])
    first = basis @ first @ basis.T * weights
    second = basis @ second @ basis.T * weights

    bands = (radii.flatten()[:, None] // 2 == torch.arange(_NUM_BANDS)).float()
    products, first_energy, second_energy = (
        (left * right).sum(1).flatten(1) @ bands for left, right in [(first, second), (first, first), (second, second)]
    )
    correlations = products / (first_energy * second_energy).sqrt().clamp(min=1e-3)
    shares = [energy / energy[:, :2].sum(1, keepdim=True).clamp(min=1e-3) for energy in (first_energy, second_energy)]
    return (F.normalize(torch.minimum(*shares), p=1) * correlations).sum(1)


def _cut_out(images: Tensor, windows: Tensor) -> Tensor:
    """The `windows` [P, 2, 2] of grey `images` [P, S, S], enlarged to that size and normalised."""
    return _normalise(_warp(images[:, None], windows)[:, 0])


def _warp(images: Tensor, windows: Tensor) -> Tensor:
    """Enlarge the `windows` [P, 2, 2] of `images` [P, C, S, S] to that size, by linear interpolation."""
    side = images.shape[-1]
    pixels = torch.arange(side).float()
    sampled = windows[..., :1] + windows[..., 1:] * _positions(side)
    sampled = (((sampled + 1) * side - 1) / 2).clamp(0, side - 1)
    across, down = (sampled[..., None] - pixels).abs_().neg_().add_(1).clamp_(min=0).unbind(1)
    return down[:, None] @ images @ across[:, None].mT


@cache
def _intervals() -> tuple[Tensor, Tensor]:
    """The searched intervals [I, (centre, length)] within -1 to 1, and matrices [I, 6, 16] that cut them out."""
    intervals = [
        (length - 1 + 0.2 * shift, length) for steps, length in enumerate(_LENGTHS) for shift in range(steps + 1)
    ]
    matrices = [_window_matrix(centre, length, _SEARCH_SIDE, _MINIATURE_SIDE) for centre, length in intervals]
    return torch.tensor(intervals), torch.stack(matrices)


def _window_matrix(centre: float, length: float, size: int, source_size: int) -> Tensor:
    """[size, source_size], which resamples an interval with a triangle filter."""
    offsets = (centre + length * _positions(size))[:, None] - _positions(source_size)
    return F.normalize((1 - offsets.abs() * size / (2 * length)).clamp(min=0), p=1)


def _positions(size: int) -> Tensor:
    """The centres [size] of pixels that span -1 to 1."""
    return (2 * torch.arange(size) + 1) / size - 1


@cache
def _dct_matrix(size: int) -> Tensor:
    return torch.from_numpy(dct(torch.eye(size).numpy(), axis=0, norm="ortho"))


def _radii(size: int) -> Tensor:
    """The frequency [size, size] of each coefficient of a two-dimensional DCT."""
    frequencies = torch.arange(size).float()
    return torch.hypot(frequencies[:, None], frequencies)


def _luma_and_chroma(pixels: Tensor) -> Tensor:
    """uint8 RGB [N, H, W, 3] -> YCbCr [N, 3, H, W]"""
    return (pixels.float() @ _YCBCR.T).permute(0, 3, 1, 2)


def _shrink(images: Tensor, side: int) -> Tensor:
    """[N, SIDE, SIDE] -> normalised [N, side, side]"""
    matrix = _window_matrix(0, 1, side, SIDE)
    return _normalise(matrix @ images @ matrix.T)


def _normalise(images: Tensor) -> Tensor:
    """[P, H, W], with mean 0 and length 1; all but 0 if it is flat."""
    centred = images - images.mean((1, 2), keepdim=True)
    return F.normalize(centred.flatten(1), eps=1e-2).view_as(images)
