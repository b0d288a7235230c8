"""Several encoders as one network, with one input and one row of features."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart_data import Preprocessing

LATER_LENGTH = 0.5  # of each feature space after the first. Stored embeddings depend on it.
_PREFIX = "joined("


def end_to_end(spaces: Sequence[Tensor]) -> Tensor:
    """Features [B, sum of D] from several [B, D]. Their lengths are fixed, so that a bare row shows where each ends."""
    first, *later = (F.normalize(each.to(torch.promote_types(each.dtype, torch.float32))) for each in spaces)
    return torch.cat([first, *(LATER_LENGTH * each for each in later)], dim=1)


def joined_name(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{_PREFIX}{', '.join(names)})"


def is_joined(name: str) -> bool:
    return name.startswith(_PREFIX)


class Joined(nn.Module):
    """Takes images at the largest size of the encoders `parts`, and shrinks and normalises them anew for each."""

    def __init__(self, parts: Sequence[Any]) -> None:
        super().__init__()
        expected = [part.preprocessing for part in parts]
        self.widths: list[list[int]] = [part.widths for part in parts]
        self.parts = nn.ModuleList(parts)
        in_colour = max(expected, key=lambda each: len(each.mean))
        crop_fraction = in_colour.crop_fraction if all(each.crop_fraction for each in expected) else None
        self.preprocessing = replace(in_colour, size=max(each.size for each in expected), crop_fraction=crop_fraction)
        self.adapters = nn.ModuleList(_Adapter(self.preprocessing, each) for each in expected)

    @property
    def encoders(self) -> list[Any]:
        return list(self.parts)

    def forward(self, images: Tensor) -> Tensor:
        """`[B, C, H, W]` -> `[B, the sum of the parts' dimensions]`"""
        spaces: list[Tensor] = []
        for part, adapt, widths in zip(self.parts, self.adapters, self.widths, strict=True):
            spaces += part(adapt(images)).split(widths, dim=1)
        return end_to_end(spaces)


class _Adapter(nn.Module):
    """Turns images that were prepared as `given` into those that are `wanted`."""

    colours: Tensor  # [2, C, 1, 1]: the mean and std
    wanted_colours: Tensor

    def __init__(self, given: Preprocessing, wanted: Preprocessing) -> None:
        super().__init__()
        self.size = None if wanted.size == given.size else (wanted.size, wanted.size)
        self.is_same = (given.size, given.mean, given.std) == (wanted.size, wanted.mean, wanted.std)
        for name, each in {"colours": given, "wanted_colours": wanted}.items():
            self.register_buffer(name, torch.tensor([each.mean, each.std])[..., None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """`[B, C, H, W]` -> `[B, C', H', W']`"""
        if self.is_same:
            return images
        pixels = images * self.colours[1] + self.colours[0]
        if self.size is not None:
            pixels = F.interpolate(pixels, self.size, mode="bilinear", antialias=True)
        mean, std = self.wanted_colours
        if len(mean) < pixels.shape[1]:
            pixels = pixels.mean(1, keepdim=True)
        return ((pixels - mean) / std).to(images.dtype)
