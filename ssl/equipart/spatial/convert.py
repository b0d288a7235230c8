"""Turning torch's and torchvision's modules into sharded ones."""

from collections.abc import Callable, Sequence
from typing import TypeVar, get_args

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.modules.batchnorm import _BatchNorm
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet
from torchvision.ops import FrozenBatchNorm2d

from equipart.distributed import convert_batch_norm
from equipart.errors import InputError
from equipart.spatial import layers, resnet
from equipart.spatial.exchangers import HaloExchanger
from equipart.spatial.layers import Schedule, Sharded

Module = TypeVar("Module", bound=nn.Module)

_SHARDED: dict[type[nn.Module], type[Sharded]] = {
    nn.Conv2d: layers.SpatialConv2d,
    nn.MaxPool2d: layers.SpatialMaxPool2d,
    nn.AdaptiveAvgPool2d: layers.SpatialAvgPool2d,
    nn.Sequential: layers.SpatialSequential,
    BasicBlock: resnet.ShardedBasicBlock,
    Bottleneck: resnet.ShardedBottleneck,
    ResNet: resnet.ShardedResNet,
}
_ACTIVATIONS = nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish
_PER_PIXEL = (_BatchNorm, FrozenBatchNorm2d, nn.Identity, nn.Sigmoid, nn.Tanh, *_ACTIVATIONS)


def convert_network(
    network: Module,
    exchanger: HaloExchanger,
    *,
    schedule: Schedule = "overlap",
    batch_norm_group: ProcessGroup | None = None,
) -> Module:
    """Shard a torchvision ResNet, or an `nn.Sequential` with adaptive average pooling in it, in place.

    It still takes whole images `[rows, channels, H, W]`, which must be the same on all ranks of the exchanger's group,
    and gives them all the same result. When each computes the loss from that, the mean of their gradients, as DDP takes
    it, is the unsharded network's. Batch norm before the pooling spans `batch_norm_group`, by default all ranks.
    """
    if not isinstance(network, ResNet | nn.Sequential):
        raise InputError(f"only torchvision's ResNets and nn.Sequential can be sharded, not {type(network).__name__}")
    if not _pools(network):
        raise InputError("the network has no nn.AdaptiveAvgPool2d to join the strips; convert_layers works without")
    convert_layers(network, exchanger, schedule=schedule, batch_norm_group=batch_norm_group)
    network.__class__ = resnet.WholeImageResNet if isinstance(network, ResNet) else resnet.WholeImageSequential
    return network


def convert_layers(
    module: Module,
    exchanger: HaloExchanger,
    *,
    schedule: Schedule = "overlap",
    batch_norm_group: ProcessGroup | None = None,
) -> Module:
    """Make a layer, a residual block or a sequence of them work on strips `[rows, channels, height, W]`, in place.

    The sum of the ranks' parameter gradients is the gradient of the sum of their losses.
    """
    if schedule not in get_args(Schedule):
        raise InputError(f"the schedule must be wait or overlap, not {schedule!r}")
    # Everything is looked up first, so that a refusal leaves the module as it was.
    for layer, kind in _find_classes(module, type(module).__name__):
        if kind is None:
            convert_batch_norm(layer, batch_norm_group)
        else:
            if not isinstance(layer, Sharded):
                layer.__class__ = kind
            layer.exchanger, layer.schedule = exchanger, schedule  # type: ignore[assignment]
    return module


class SpatialBottleneck(resnet.ShardedBottleneck):
    """torchvision's `Bottleneck`, with the same arguments and weights, for this rank's strip of each image.

    `norm_layer=torchvision.ops.FrozenBatchNorm2d` freezes batch norm, and so does `eval()`.
    """

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: nn.Module | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: Callable[..., nn.Module] | None = None,
        *,
        exchanger: HaloExchanger,
        schedule: Schedule = "overlap",
        batch_norm_group: ProcessGroup | None = None,
        explicit_nhwc: bool = False,
    ) -> None:
        super().__init__(inplanes, planes, stride, downsample, groups, base_width, dilation, norm_layer)
        self.exchanger, self.schedule, self.explicit_nhwc = exchanger, schedule, explicit_nhwc
        for layer in self.children():
            convert_layers(layer, exchanger, schedule=schedule, batch_norm_group=batch_norm_group)

    def forward(self, strip: Tensor, heights: Sequence[int] | None = None) -> Tensor:
        """`[rows, channels, height, W]` in and out, or `[rows, height, W, channels]` with `explicit_nhwc`."""
        if not self.explicit_nhwc:
            return super().forward(strip, heights)
        return super().forward(strip.permute(0, 3, 1, 2), heights).permute(0, 2, 3, 1).contiguous()


def _find_classes(module: nn.Module, name: str) -> list[tuple[nn.Module, type[Sharded] | None]]:
    """The modules that see strips, each with its sharded class, or with None if it treats each pixel alone."""
    if isinstance(module, _PER_PIXEL):
        return [(module, None)]
    # A subclass may build its layers as it likes, but one with a forward method of its own could do anything.
    kinds = [new for old, new in _SHARDED.items() if isinstance(module, old) and type(module).forward is old.forward]
    if not kinds and not isinstance(module, Sharded):
        raise InputError(f"cannot shard {name}: there is no sharded form of {type(module).__name__}")
    if problem := _unsupported_setting(module):
        raise InputError(f"cannot shard {name}: {problem}")
    found: list[tuple[nn.Module, type[Sharded] | None]] = [(module, kinds[0] if kinds else Sharded)]
    for child_name, child in module.named_children():
        found += _find_classes(child, f"{name}.{child_name}")
        if _pools(child):
            break  # From here on, every rank has the whole result.
    return found


def _pools(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.AdaptiveAvgPool2d) for layer in module.modules())


def _unsupported_setting(module: nn.Module) -> str | None:
    if isinstance(module, nn.MaxPool2d) and module.return_indices:
        return "return_indices is not supported"
    if isinstance(module, nn.Conv2d) and module.padding_mode == "circular":
        return "circular padding would join the two ends of the chain"
    if isinstance(module, nn.Conv2d) and module.padding_mode != "zeros":
        reach = module.dilation[0] * (module.kernel_size[0] - 1)
        if 2 * max(module._reversed_padding_repeated_twice[2:]) > reach:
            return f"{module.padding_mode} padding may be at most half the window, rounded down"
    return None
