"""Two ways to train a model that is too large for one device: sharded weights, and recomputed activations."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.utils.checkpoint import checkpoint

from equipart.common.precision import Precision
from equipart.distributed.shards import gather_whole, is_sharded
from equipart.methods import Method, Teacher, Views
from equipart.models import Encoder, Network
from equipart.models.drop_path import draws
from equipart.models.layers import find_blocks


class ShardedMethod:
    """`parallel.shard`: FSDP2 splits the weights of `method`'s networks among the ranks, in place. Collective.

    It stands in for the forward pass, as DistributedDataParallel would. The matrices that autocast would convert are
    gathered in that dtype. Other weights, such as biases, norms and tokens, must keep their precision, so they stay
    whole on every rank. So does whatever a method has outside its `Network`s, since its loss reads such weights, the
    prototypes above all, without calling their module.
    """

    def __init__(self, method: Method, precision: Precision) -> None:
        self._method = method
        self._empty_result = _without_weights(method.result)
        self._whole_result: Network | None = None

        assert dist.group.WORLD is not None
        mesh = DeviceMesh.from_group(dist.group.WORLD, precision.device.type)
        whole = set(method.parameters()) - _autocast_matrices(method)
        policy = MixedPrecisionPolicy(precision.compute, precision.weights, cast_forward_inputs=False)
        shard = partial(fully_shard, mesh=mesh, reshard_after_forward=True, mp_policy=policy, ignored_params=whole)
        for network in [part for part in method.modules() if isinstance(part, Network)]:
            for weight in network.parameters():
                weight.data = weight.data.contiguous()  # FSDP2 refuses the channels-last layout.
            for block in find_blocks(network.encoder.backbone):
                shard(block)
            # FSDP2 loses gradients if an output that is a view, as a class token is, is then changed in place.
            network.encoder.register_forward_hook(lambda _module, _inputs, features: features.clone())
            for part in network.children():  # Each on its own, as a method may call the encoder or a head alone.
                part.forward = precision.autocast()(part.forward)  # It may do so in its loss, outside autocast.
                shard(part)
            network.encoder.forward_patches = precision.autocast()(network.encoder.forward_patches)  # type: ignore[method-assign]
            register_fsdp_forward_method(network.encoder, Encoder.forward_patches.__name__)
        self._root = _Root(method)
        shard(self._root, ignored_params={weight for weight in method.parameters() if not is_sharded(weight)})
        self._units = [part for part in method.modules() if isinstance(part, FSDPModule)]
        teachers = [part.network for part in method.modules() if isinstance(part, Teacher)]
        self._teachers_blocks = {block for network in teachers for block in find_blocks(network.encoder.backbone)}

    def __call__(self, views: Views) -> dict[str, Tensor]:
        self._whole_result = None
        outputs: dict[str, Tensor] = self._root(lambda: views)
        return outputs

    @contextmanager
    def keeping_weights(self, has_micro_batches: bool) -> Iterator[None]:
        """For a step: weights are gathered at their first use, and kept for all crop sizes and the backward pass.

        Without micro-batches a teacher runs once, so its blocks are still freed as they finish.
        """
        kept = [unit for unit in self._units if has_micro_batches or unit not in self._teachers_blocks]
        _set_resharding(kept, False)
        yield
        _set_resharding(kept, True)
        for unit in kept:
            unit.reshard()

    def whole_result(self) -> Network:
        """An ordinary copy of `method.result` in evaluation mode, kept until the next forward pass. Collective."""
        if self._whole_result is None:
            state = {name: gather_whole(tensor).clone() for name, tensor in self._method.result.state_dict().items()}
            network = copy.deepcopy(self._empty_result)
            network.load_state_dict(state, assign=True)
            self._whole_result = network.to(memory_format=torch.channels_last).eval()
        return self._whole_result


class _Root(nn.Module):
    """FSDP2's root. It takes the views from a function, since on a GPU FSDP2 would turn them into a plain list."""

    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method = method

    def forward(self, get_views: Callable[[], Views]) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = self.method(get_views())
        return {name: output.clone() for name, output in outputs.items()}  # no views, as for the encoder


def _autocast_matrices(module: nn.Module) -> set[nn.Parameter]:
    """Those that go straight into a product. Under weight norm, a layer's own parameters have other names."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | _ConvNd | nn.MultiheadAttention)]
    named = (pair for layer in layers for pair in layer.named_parameters(recurse=False))
    return {weight for name, weight in named if name.endswith("weight")}


def _set_resharding(units: Iterable[FSDPModule], reshards: bool) -> None:
    for unit in units:
        unit.set_reshard_after_forward(reshards, recurse=False)
        unit.set_reshard_after_backward(reshards, recurse=False)


def _without_weights(network: Network) -> Network:
    placeholders = {id(weight): nn.Parameter(weight.to("meta"), requires_grad=False) for weight in network.parameters()}
    return copy.deepcopy(network, memo=placeholders)


def recompute_blocks(backbone: nn.Module) -> None:
    """`train.activation_checkpointing`: each block keeps only its input, and runs again in the backward pass.

    It works in place, and without a wrapper module, which would rename the weights.
    """
    for block in find_blocks(backbone) or [backbone]:
        block.forward = partial(_checkpointed, block.forward)


@contextmanager
def statistics_kept(module: nn.Module) -> Iterator[None]:
    """For passes that must leave no trace in batch norm's buffers, such as the recomputation in a backward pass."""
    layers = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    buffers = [buffer for layer in layers for buffer in layer.buffers()]
    saved = [buffer.clone() for buffer in buffers]
    yield
    for buffer, values in zip(buffers, saved, strict=True):
        buffer.copy_(values)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    keys, count = draws.keys, draws.count

    def with_the_same_draws(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():  # A compiled graph repeats its own operations.
            draws.keys, draws.count = keys, count
        return forward(*args, **kwargs)

    return checkpoint(with_the_same_draws, *args, use_reentrant=False, **kwargs)
