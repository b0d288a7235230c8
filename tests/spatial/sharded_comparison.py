"""Runs a module whole and in strips, on each rank, and compares everything that comes out."""

import copy
import functools

import torch
from torch import nn

from equipart.distributed import get_rank, get_world_size
from equipart.spatial import convert_layers, halo_exchanger, sum_gradients
from equipart.spatial.geometry import even_heights

REAL_EXCHANGERS = ["send_recv", "all_gather", "peer_memory"]
SCHEDULES = ["wait", "overlap"]


@functools.cache
def world_exchanger(name):
    """Shared between tests, as it is between a network's layers."""
    return halo_exchanger(name)


def assert_near(actual, expected, tolerance=1e-9, what=""):
    assert actual.shape == expected.shape, what
    error = (actual.double() - expected.double()).norm().item()
    size = expected.double().norm().item()
    assert error <= tolerance * size, f"{what} is off by {error:.3g} in {size:.3g}"


def strip_of(images, heights, rank=None):
    return images.split(list(heights), dim=2)[get_rank() if rank is None else rank]


def randomized(module):
    """In float64, with batch norm that does more than the identity."""
    module = module.double()
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 1:
            nn.init.uniform_(tensor, *((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.5, 0.5)))
    return module


def compare_strips(whole, images, sharded, heights=None, tolerance=1e-9, dtype=torch.float64):
    """`whole` and `images` are float64; `sharded` holds the same weights as `dtype`."""
    exchanger = sharded.exchanger
    heights = heights or even_heights(images.shape[2], exchanger.shards)
    output_heights = sharded.output_heights(heights)
    images = images.detach().requires_grad_()
    expected = whole(images)
    upstream = torch.randn_like(expected)
    expected.backward(upstream)

    strip = strip_of(images.detach(), heights, exchanger.rank).to(dtype, copy=True).requires_grad_()
    output = sharded(strip)
    output.backward(strip_of(upstream, output_heights, exchanger.rank).to(output.dtype))
    sum_gradients(sharded, exchanger.group)

    assert_near(output, strip_of(expected, output_heights, exchanger.rank), tolerance, "the output")
    assert_near(strip.grad, strip_of(images.grad, heights, exchanger.rank), tolerance, "the input's gradient")
    compare_parameters(sharded, whole, tolerance)
    return output


def compare_parameters(sharded, whole, tolerance=1e-9):
    assert list(sharded.state_dict()) == list(whole.state_dict())
    for (name, ours), theirs in zip(sharded.named_parameters(), whole.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            assert_near(ours.grad, theirs.grad, tolerance, f"the gradient of {name}")
    for (name, ours), theirs in zip(sharded.named_buffers(), whole.buffers(), strict=True):
        assert_near(ours, theirs, tolerance, name)


def compare_layer(layer, heights=None, *, exchanger="send_recv", schedule="overlap", batch_size=2, width=7):
    torch.manual_seed(0)
    heights = heights or even_heights(17, get_world_size())
    whole = randomized(layer)
    sharded = convert_layers(copy.deepcopy(whole), world_exchanger(exchanger), schedule=schedule)
    # Negative pixels tell a max-pooling's padding from zeros.
    return compare_strips(
        whole, torch.randn(batch_size, 4, sum(heights), width, dtype=torch.float64) - 1, sharded, heights
    )
