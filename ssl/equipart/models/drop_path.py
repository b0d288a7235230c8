"""Drop-path and dropout that draw for each image, so that its rank and its micro-batch do not change its masks.

The libraries' layers draw from torch's generator, by a row's place in the batch. Here a mask is a hash of the image's
key and of a counter, which runs through the layers and views in the same way on every rank.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import StochasticDepth

KEY_LIMIT = 2**31  # So that the product of two keys fits in int64.

# How many leading axes have draws of their own, with None for all.
_DROPOUT_AXES: dict[type[nn.Module], int | None] = {nn.Dropout: None, nn.Dropout2d: 2}


class MaskDraws:
    """The state of the forward pass that is under way. Like torch's generator, a process has one."""

    def __init__(self) -> None:
        self.keys: Tensor | None = None  # [B], one for each of this rank's images
        self.count = 0  # of each image's draws so far

    @contextmanager
    def using(self, keys: Tensor | None) -> Iterator[None]:
        """`keys` [B] are random, and below `KEY_LIMIT`. Without any, the layers draw as their libraries do."""
        self.keys, self.count = keys, 0
        try:
            yield
        finally:
            self.keys = None

    def integers(self, views: int, size: int) -> Tensor:
        """The next `[views, B, size]`, uniform below `KEY_LIMIT`. Only two operations are of that full size."""
        assert self.keys is not None
        mixed = torch.arange(self.count + 1, self.count + 1 + views * size, device=self.keys.device)
        self.count = (self.count + views * size) % KEY_LIMIT
        for _ in range(2):
            mixed = (mixed ^ (mixed >> 16)) * 0x45D9F3B & (KEY_LIMIT - 1)
        return (mixed | 1).view(views, 1, size) * self.keys[:, None] & (KEY_LIMIT - 1)


draws = MaskDraws()


def draw_per_image(module: nn.Module) -> bool:
    """Convert the layers that drop something, in place and under the same names. Returns whether there are any."""
    found = False
    for layer in module.modules():
        axes: int | None
        if type(layer) in _DROPOUT_AXES:
            rate, axes = "p", _DROPOUT_AXES[type(layer)]
        elif isinstance(layer, StochasticDepth) and layer.mode == "row":
            rate, axes = "p", 1
        elif type(layer).__name__.endswith("DropPath"):  # timm's, and the copy that each model of transformers has
            rate, axes = "drop_prob", 1
        else:
            continue
        if getattr(layer, rate, None):
            layer.forward = partial(_drop, layer, rate, axes)
            found = True
    return found


def _drop(layer: nn.Module, rate_name: str, axes: int | None, *args: Any, **kwargs: Any) -> Any:
    """The rows of the input are V views of B images, as `Network` stacks them. Other inputs get the layer's own way."""
    own_forward: Callable[..., Any] = type(layer).forward
    if not layer.training or draws.keys is None or len(args) != 1 or kwargs or args[0].shape[0] % len(draws.keys):
        return own_forward(layer, *args, **kwargs)
    (values,) = args
    rate = getattr(layer, rate_name)
    shape = values.shape[:axes]
    integers = draws.integers(shape[0] // len(draws.keys), math.prod(shape[1:]))
    is_kept = (integers >= round(rate * KEY_LIMIT)).view(*shape, *[1] * (values.ndim - len(shape)))
    is_scaled = rate < 1 and getattr(layer, "scale_by_keep", True)
    return values * (is_kept.to(values.dtype) / (1 - rate) if is_scaled else is_kept)
