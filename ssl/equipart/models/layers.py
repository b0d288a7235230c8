"""Finding and adapting the parts of any network: its blocks, its first convolution and its unused parameters."""

import copy
import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

RGB_OR_GREY = (1, 3)  # A network for RGB takes both, as grey is repeated.

_NUMBERED_CHILD = re.compile(r"(.*?\.)??\d+\.")  # the start of a parameter's name, up to its first number
_LAYER = re.compile(r"(.*\.)?")
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


def block_depths(backbone: nn.Module) -> tuple[dict[nn.Parameter, int], int]:
    """Each parameter's depth, and the number of blocks N, for freezing and for layer-wise learning rates.

    Here a block is a numbered child, such as `layer1.0` or `blocks.7`. In a network without any, each layer is one.
    The blocks have the depths 1 to N. What comes before the first has 0, and what follows the last has N + 1.
    """
    parameters = dict(backbone.named_parameters())
    has_blocks = any(_NUMBERED_CHILD.match(name) for name in parameters)
    pattern = _NUMBERED_CHILD if has_blocks else _LAYER
    matches = {name: pattern.match(name) for name in parameters}
    count = len({match[0] for match in matches.values() if match})
    seen = set()
    depths = {}
    for name, match in matches.items():
        if match:
            seen.add(match[0])
        follows_last = match is None and len(seen) == count
        depths[parameters[name]] = count + 1 if follows_last else len(seen)
    return depths, count


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The repeated parts that are sharded or recomputed one at a time, such as a ViT's or a ResNet's blocks.

    They are the items of a container that have layers of their own. A stage of several such items gives those instead.
    """
    blocks = []
    for child in module.children():
        inner = find_blocks(child)
        is_item = isinstance(module, _CONTAINERS) and not isinstance(child, _CONTAINERS)
        has_layers = any("." in name for name, _ in child.named_parameters())
        blocks += [child] if is_item and has_layers and len(inner) < 2 else inner
    return blocks


def _first_convolution(module: nn.Module) -> tuple[str, nn.Conv2d]:
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Conv2d):
            return name, layer
    raise ValueError("it has no convolution to fit to the images' bands")


def set_input_channels(module: nn.Module, channels: int, *, keep_filters: bool) -> None:
    """Give the first convolution `channels` inputs: with its filters spread over them, or with new random ones."""
    _, layer = _first_convolution(module)
    weight = _spread_filters(layer.weight.detach(), channels)
    if not keep_filters:
        weight.normal_(std=float(layer.weight.detach().std()) * (layer.in_channels / channels) ** 0.5)
    layer.weight = nn.Parameter(weight)
    layer.in_channels = channels


def fit_first_layer(state: Mapping[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """`state`, with its first filters spread over the bands of `module` if they are for RGB or grey."""
    state = dict(state)
    if not any(isinstance(layer, nn.Conv2d) for layer in module.modules()):
        return state
    name, layer = _first_convolution(module)
    weight = state.get(f"{name}.weight", layer.weight)
    is_for_other_bands = weight.ndim == 4 and weight.shape[1] in RGB_OR_GREY and weight.shape[1] != layer.in_channels
    if is_for_other_bands and layer.groups == 1 and layer.in_channels > 1:
        state[f"{name}.weight"] = _spread_filters(weight, layer.in_channels)
    return state


def reverse_colours(module: nn.Module) -> None:
    """Make a network for BGR one for RGB, so that nothing that feeds, stores or exports it need know."""
    _, layer = _first_convolution(module)
    layer.weight.data = layer.weight.data.flip(1)


def _spread_filters(weight: Tensor, channels: int) -> Tensor:
    """`[O, c, H, W]` -> `[O, channels, H, W]`. Band i shares filter i mod c, so a grey image keeps its response."""
    num_filters = weight.shape[1]
    shares = torch.arange(channels)[:, None] % num_filters == torch.arange(num_filters)  # [channels, c]
    shares[:, channels:] = True  # With fewer bands than filters, all bands share the rest.
    mixing = (shares / shares.sum(0)).to(weight)
    return torch.einsum("ochw,bc->obhw", weight, mixing).contiguous()


def is_needed(name: str, tensor: Tensor) -> bool:
    """Whether features depend on it. Counts and tables of indices are not learned, and `pool` skips a dense pooler."""
    return tensor.is_floating_point() and not name.endswith(("mask_token", "pooler.dense.weight", "pooler.dense.bias"))


def find_unused(network: nn.Module, output: Tensor) -> set[str]:
    """The names of the trainable parameters of `network` on which `output` does not depend."""
    reached, waiting = set(), [output.grad_fn]
    while waiting:  # A walk along the graph is enough; a backward pass would take twice as long as the forward one.
        node = waiting.pop()
        if node is not None and node not in reached:
            reached.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    used = {getattr(node, "variable", None) for node in reached}
    return {name for name, weight in network.named_parameters() if weight.requires_grad and weight not in used}


def find_idle_layers(network: nn.Module, unused: set[str], images: Tensor) -> set[str]:
    """Of the parameters that evaluation leaves `unused`, those whose whole layer is unused in training too.

    That finds a classifier, but not a mask token. It changes neither the network's buffers nor the random state.
    """
    network = copy.deepcopy(network).train()
    for layer in network.modules():
        if isinstance(layer, _BatchNorm):  # It may refuse a single image.
            layer.eval()
    with torch.random.fork_rng(devices=[]):
        unused = unused & find_unused(network, network(images))
    used = [name for name, weight in network.named_parameters() if weight.requires_grad and name not in unused]
    layers = {name: name[: name.rfind(".") + 1] for name in unused}  # `a.b.` for `a.b.weight`
    return {name for name, layer in layers.items() if not any(other.startswith(layer) for other in used)}
