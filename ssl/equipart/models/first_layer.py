"""Fitting a network's first convolution to images with another number of bands than RGB."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

RGB_OR_GREY = (1, 3)  # A network for RGB takes both, as grey is repeated.


def first_convolution(module: nn.Module) -> tuple[str, nn.Conv2d]:
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Conv2d):
            return name, layer
    raise ValueError("it has no convolution to fit to the images' bands")


def set_input_channels(module: nn.Module, channels: int, *, keep_filters: bool) -> None:
    """Give the first convolution `channels` inputs: with its filters spread over them, or with new random ones."""
    _, layer = first_convolution(module)
    weight = spread_filters(layer.weight.detach(), channels)
    if not keep_filters:
        weight.normal_(std=float(layer.weight.detach().std()) * (layer.in_channels / channels) ** 0.5)
    layer.weight = nn.Parameter(weight)
    layer.in_channels = channels


def fit_first_layer(state: Mapping[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """`state`, with its first filters spread over the bands of `module` if they are for RGB or grey."""
    state = dict(state)
    if not any(isinstance(layer, nn.Conv2d) for layer in module.modules()):
        return state
    name, layer = first_convolution(module)
    weight = state.get(f"{name}.weight", layer.weight)
    is_for_other_bands = weight.ndim == 4 and weight.shape[1] in RGB_OR_GREY and weight.shape[1] != layer.in_channels
    if is_for_other_bands and layer.groups == 1 and layer.in_channels > 1:
        state[f"{name}.weight"] = spread_filters(weight, layer.in_channels)
    return state


def reverse_colours(module: nn.Module) -> None:
    """Make a network for BGR one for RGB, so that nothing that feeds, stores or exports it need know."""
    _, layer = first_convolution(module)
    layer.weight.data = layer.weight.data.flip(1)


def spread_filters(weight: Tensor, channels: int) -> Tensor:
    """`[O, c, H, W]` -> `[O, channels, H, W]`. Band i shares filter i mod c, so a grey image keeps its response."""
    num_filters = weight.shape[1]
    shares = torch.arange(channels)[:, None] % num_filters == torch.arange(num_filters)  # [channels, c]
    shares[:, channels:] = True  # With fewer bands than filters, all bands share the rest.
    mixing = (shares / shares.sum(0)).to(weight)
    return torch.einsum("ochw,bc->obhw", weight, mixing).contiguous()
