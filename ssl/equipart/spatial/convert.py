"""Converting torch's and torchvision's modules into sharded ones."""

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

_SHARDED_CLASSES: dict[type[nn.Module], type[Sharded]] = {
    nn.Conv2d: layers.SpatialConv2d,
    nn.MaxPool2d: layers.SpatialMaxPool2d,
    nn.AdaptiveAvgPool2d: layers.SpatialAvgPool2d,
    nn.Sequential: layers.SpatialSequential,
    BasicBlock: resnet.ShardedBasicBlock,
    Bottleneck: resnet.ShardedBottleneck,
    ResNet: resnet.ShardedResNet,
}
_ACTIVATIONS = nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish
_POINTWISE = (_BatchNorm, FrozenBatchNorm2d, nn.Identity, nn.Sigmoid, nn.Tanh, *_ACTIVATIONS)


def convert_network(
    network: Module,
    exchanger: HaloExchanger,
    *,
    schedule: Schedule = "overlap",
    batch_norm_group: ProcessGroup | None = None,
) -> Module:
    """Shard a torchvision ResNet, or an `nn.Sequential` with adaptive average pooling, in place.

    The network still takes whole images `[B, C, H, W]`. They must be the same on all ranks of the exchanger's group,
    and all those ranks get the same output. If each computes the loss from it, the mean of their gradients, as under
    DDP, is the unsharded network's gradient.

    Args:
        network: The network to convert.
        exchanger: From `halo_exchanger`. Its group is the ranks that share each image.
        schedule: "overlap" convolves during the halo exchange, and "wait" after it.
        batch_norm_group: The ranks that share batch-norm statistics before the pooling. None means all ranks.

    Returns:
        `network`.
    """
    if not isinstance(network, ResNet | nn.Sequential):
        raise InputError(f"only torchvision's ResNets and nn.Sequential can be sharded, not {type(network).__name__}")
    if not _has_average_pooling(network):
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
    """Make a layer, a residual block or a sequence of them work on strips `[B, C, H_local, W]`, in place.

    The sum of the ranks' parameter gradients (see `sum_gradients`) is the gradient of the sum of their losses.

    Args:
        module: The module to convert. If it has an unsupported layer, it is rejected and left unchanged.
        exchanger: From `halo_exchanger`. Its group is the ranks that share each image.
        schedule: "overlap" convolves during the halo exchange, and "wait" after it.
        batch_norm_group: The ranks that share batch-norm statistics. None means all ranks.

    Returns:
        `module`.
    """
    if schedule not in get_args(Schedule):
        raise InputError(f"the schedule must be wait or overlap, not {schedule!r}")
    conversions = _plan_conversions(module, type(module).__name__)  # Raises before anything has changed.
    for layer, sharded_class in conversions:
        if sharded_class is None:
            convert_batch_norm(layer, batch_norm_group)
            continue
        if not isinstance(layer, Sharded):
            layer.__class__ = sharded_class
        layer.exchanger = exchanger  # type: ignore[assignment]
        layer.schedule = schedule  # type: ignore[assignment]
    return module


class SpatialBottleneck(resnet.ShardedBottleneck):
    """torchvision's `Bottleneck`, with the same arguments and weights, for this rank's strip of each image.

    Args:
        inplanes: Input channels.
        planes: Bottleneck channels. The output has `4 * planes`.
        stride: Stride of the 3 x 3 convolution.
        downsample: The shortcut's layers, if the output's shape differs from the input's.
        groups: Groups of the 3 x 3 convolution.
        base_width: Channels per group, when `planes` is 64.
        dilation: Dilation of the 3 x 3 convolution.
        norm_layer: Default `nn.BatchNorm2d`. `torchvision.ops.FrozenBatchNorm2d` freezes it, and so does `eval()`.
        exchanger: From `halo_exchanger`. Its group is the ranks that share each image.
        schedule: "overlap" convolves during the halo exchange, and "wait" after it.
        batch_norm_group: The ranks that share batch-norm statistics. None means all ranks.
        explicit_nhwc: Take and return `[B, H_local, W, C]`.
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
        self.exchanger = exchanger
        self.schedule = schedule
        self.explicit_nhwc = explicit_nhwc
        for layer in self.children():
            convert_layers(layer, exchanger, schedule=schedule, batch_norm_group=batch_norm_group)

    def forward(self, strip: Tensor, heights: Sequence[int] | None = None) -> Tensor:
        """Run the block on this rank's strip.

        Args:
            strip: `[B, C, H_local, W]`, or `[B, H_local, W, C]` with `explicit_nhwc`.
            heights: Every rank's `H_local`, top first. Passing it saves a collective.

        Returns:
            This rank's strip of the output, in the same axis order.
        """
        if not self.explicit_nhwc:
            return super().forward(strip, heights)
        output = super().forward(strip.permute(0, 3, 1, 2), heights)
        return output.permute(0, 2, 3, 1).contiguous()


def _plan_conversions(module: nn.Module, name: str) -> list[tuple[nn.Module, type[Sharded] | None]]:
    """List the modules that see strips, each with its sharded class, or None if it is pointwise."""
    if isinstance(module, _POINTWISE):
        return [(module, None)]
    sharded_class = _find_sharded_class(module)
    if sharded_class is None:
        raise InputError(f"cannot shard {name}: there is no sharded form of {type(module).__name__}")
    problem = _unsupported_setting(module)
    if problem:
        raise InputError(f"cannot shard {name}: {problem}")
    conversions: list[tuple[nn.Module, type[Sharded] | None]] = [(module, sharded_class)]
    for child_name, child in module.named_children():
        conversions += _plan_conversions(child, f"{name}.{child_name}")
        if _has_average_pooling(child):
            break  # After the pooling, every rank has the whole output.
    return conversions


def _find_sharded_class(module: nn.Module) -> type[Sharded] | None:
    if isinstance(module, Sharded):
        return type(module)
    for original, sharded in _SHARDED_CLASSES.items():
        # Subclasses qualify unless they override `forward`, which could do anything.
        if isinstance(module, original) and type(module).forward is original.forward:
            return sharded
    return None


def _has_average_pooling(module: nn.Module) -> bool:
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
