"""Finds the parameters that get no gradient from a forward pass. DDP would wait for them."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def find_unused(network: nn.Module, output: Tensor) -> set[str]:
    """The names of the trainable parameters of `network` on which `output` does not depend."""
    trainable = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    if not (output.requires_grad and trainable):
        return set(trainable)
    gradients = torch.autograd.grad(output.sum(), list(trainable.values()), allow_unused=True)
    return {name for name, gradient in zip(trainable, gradients, strict=True) if gradient is None}


def find_unused_in_training(network: nn.Module, images: Tensor) -> set[str]:
    """As `find_unused`, in training mode. Changes neither the network's buffers nor the random state."""
    network = copy.deepcopy(network).train()
    for layer in network.modules():
        if isinstance(layer, _BatchNorm):  # It may refuse a single image.
            layer.eval()
    with torch.random.fork_rng(devices=[]):
        return find_unused(network, network(images))


def in_idle_layers(network: nn.Module, unused: Iterable[str]) -> set[str]:
    """Those of the `unused` parameters whose whole layer is unused: a classifier, but not a mask token."""
    unused = set(unused)
    used = [name for name, weight in network.named_parameters() if weight.requires_grad and name not in unused]
    return {name for name in unused if not any(other.startswith(_layer_of(name)) for other in used)}


def _layer_of(parameter: str) -> str:
    """`a.b.` for `a.b.weight`."""
    return parameter[: parameter.rfind(".") + 1]
