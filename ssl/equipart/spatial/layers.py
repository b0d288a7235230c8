"""Layers that work on this rank's strip `[B, C, H_local, W]` of a batch of images.

They are made by changing the class of torch's own layers, so parameters and state_dict keys do not change.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.distributed import diff_all_reduce, diff_copy
from equipart.distributed.collectives.gathers import all_gather_ints
from equipart.errors import InputError
from equipart.spatial.convolution import Convolution, ConvolveWhileWaiting, WaitThenConvolve
from equipart.spatial.exchangers import HaloExchanger
from equipart.spatial.geometry import HaloPlan, Heights, TooThin, Window, ceil_div, even_heights, intersect, make_plan
from equipart.spatial.halos import Band, WithHalos

Schedule = Literal["wait", "overlap"]


class Sharded(nn.Module):
    """A module that needs to know where its strip lies in the image."""

    exchanger: HaloExchanger
    schedule: Schedule

    def forward(self, strip: Tensor, heights: Sequence[int] | None = None) -> Tensor:
        """Run the module on this rank's strip.

        Args:
            strip: `[B, C, H_local, W]`. Only `H_local` may differ between ranks.
            heights: Every rank's `H_local`, top first. Passing it saves a collective.

        Returns:
            This rank's strip of the output, or the whole output if the module ends in average pooling.
        """
        if strip.ndim != 4:
            raise ValueError(f"expected a strip [B, C, H, W], got {list(strip.shape)}")
        if heights is None:
            shapes = all_gather_ints(strip.shape, self.exchanger.group)
            if len({(B, C, W) for B, C, _, W in shapes}) > 1:
                raise ValueError(f"the ranks' strips may differ only in height, but their shapes are {shapes}")
            heights = [shape[2] for shape in shapes]
        if len(heights) != self.exchanger.shards or heights[self.exchanger.rank] != strip.shape[2]:
            raise ValueError(
                f"heights={list(heights)} must list the strips of {self.exchanger.shards} ranks, "
                f"and that of rank {self.exchanger.rank} is {strip.shape[2]} rows high"
            )
        self.output_heights(heights)  # Rejects thin strips before any layer runs.
        return self._forward(strip, tuple(heights))

    def output_heights(self, heights: Sequence[int]) -> Heights:
        """Compute the strip heights of the output.

        Args:
            heights: Every rank's input strip height, top first.

        Returns:
            Every rank's output strip height. Empty if average pooling gives every rank the whole output.

        Raises:
            InputError: A strip is too thin for a halo. The message gives the smallest height that works.
        """
        try:
            return self._output_heights(tuple(heights))
        except TooThin as reason:
            total = sum(heights)
            shards = len(heights)
            min_height = total
            while not self._fits(even_heights(min_height, shards)):
                min_height += 1
            raise InputError(
                f"a height of {total}, split as {list(heights)}, is too thin: {reason}. "
                f"From {total} up, the smallest height that works in {shards} even shards is {min_height}"
            ) from None

    def _fits(self, heights: Heights) -> bool:
        try:
            self._output_heights(heights)
        except TooThin:
            return False
        return True

    def _output_heights(self, heights: Heights) -> Heights:
        raise NotImplementedError

    def _forward(self, strip: Tensor, heights: Heights) -> Tensor:
        raise NotImplementedError


class Chain(Sharded):
    """A sequence of layers, each of them either sharded or pointwise."""

    def _layers(self) -> Iterable[nn.Module]:
        raise NotImplementedError

    def _output_heights(self, heights: Heights) -> Heights:
        for layer in self._layers():
            if isinstance(layer, Sharded):
                heights = layer._output_heights(heights)
        return heights

    def _forward(self, strip: Tensor, heights: Heights) -> Tensor:
        for layer in self._layers():
            if isinstance(layer, Sharded):
                strip = layer(strip, heights)
                heights = layer._output_heights(heights)
            else:
                strip = layer(strip)
        return strip


class SpatialSequential(Chain, nn.Sequential):
    def _layers(self) -> Iterable[nn.Module]:
        return self


class SlidingWindow(Sharded):
    """A convolution or pooling layer."""

    def _window(self) -> Window:
        raise NotImplementedError

    def _plan(self, heights: Heights) -> HaloPlan:
        return make_plan(self._window(), heights, self.exchanger.rank)

    def _output_heights(self, heights: Heights) -> Heights:
        return self._plan(heights).output_heights

    def _apply_with_halos(self, strip: Tensor, plan: HaloPlan, fill: float, op: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `op`, which must not pad along H, to the strip and its halos. Rows outside the image are `fill`."""
        if plan.outputs:
            return op(WithHalos.apply(strip, plan.inputs, fill, plan, self.exchanger))
        # This rank has no output rows, but must join the exchange and the backward pass. torch rejects H = 0, so
        # compute one dummy row from below the image, and drop it.
        dummy_rows = range(plan.height, plan.height + plan.window.extent)
        output = op(WithHalos.apply(strip, dummy_rows, 0.0, plan, self.exchanger))
        return output[:, :, :0].clone()


class SpatialConv2d(SlidingWindow, nn.Conv2d):
    def _window(self) -> Window:
        above, below = self._reversed_padding_repeated_twice[2:]
        return Window(self.kernel_size[0], self.stride[0], self.dilation[0], above, below)

    def _forward(self, strip: Tensor, heights: Heights) -> Tensor:
        plan = self._plan(heights)
        left, right = self._reversed_padding_repeated_twice[:2]
        is_empty = not plan.local or not plan.outputs
        if self.padding_mode != "zeros" or left != right or is_empty:
            return self._pad_and_convolve(strip, plan, left, right)
        conv = Convolution(self.stride, left, self.dilation, self.groups)
        if not plan.has_halos:
            padding, keep = plan.strip_padding()
            output = conv(strip, self.weight, self.bias, padding)
            return output if output.shape[2] == len(plan.outputs) else output[:, :, keep].clone()
        function = ConvolveWhileWaiting if self.schedule == "overlap" else WaitThenConvolve
        return function.apply(
            _autocast(strip), _autocast(self.weight), _autocast(self.bias), conv, plan, self.exchanger
        )

    def _pad_and_convolve(self, strip: Tensor, plan: HaloPlan, left: int, right: int) -> Tensor:
        """The general path, for non-zero or asymmetric padding and for empty strips."""
        conv = Convolution(self.stride, 0, self.dilation, self.groups)
        strip = _autocast(strip)  # Neighbours on the fast path send and expect this dtype.
        if self.padding_mode == "zeros" or not plan.outputs:
            return self._apply_with_halos(
                strip, plan, 0, lambda input: conv(F.pad(input, (left, right)), self.weight, self.bias)
            )
        inside = intersect(plan.inputs, range(plan.height))
        top = inside.start - plan.inputs.start
        bottom = plan.inputs.stop - inside.stop
        input = WithHalos.apply(strip, inside, 0.0, plan, self.exchanger)
        padded = F.pad(input, (left, right, top, bottom), self.padding_mode)
        return conv(padded, self.weight, self.bias)


class SpatialMaxPool2d(SlidingWindow, nn.MaxPool2d):
    def _window(self) -> Window:
        kernel, _ = _pair(self.kernel_size)
        stride, _ = _pair(self.stride)
        dilation, _ = _pair(self.dilation)
        padding, _ = _pair(self.padding)
        return Window(kernel, stride, dilation, padding, padding, self.ceil_mode)

    def _forward(self, strip: Tensor, heights: Heights) -> Tensor:
        _, width_padding = _pair(self.padding)

        def pool(input: Tensor) -> Tensor:
            return F.max_pool2d(input, self.kernel_size, self.stride, (0, width_padding), self.dilation, self.ceil_mode)

        return self._apply_with_halos(strip, self._plan(heights), -torch.inf, pool)


class SpatialAvgPool2d(Sharded, nn.AdaptiveAvgPool2d):
    """Gives every rank the whole output `[B, C, H_out, W_out]`. Backward sums the ranks' gradients."""

    def _output_heights(self, heights: Heights) -> Heights:
        if not sum(heights):
            raise TooThin("there are no rows to average")
        return ()

    def _forward(self, strip: Tensor, heights: Heights) -> Tensor:
        height = sum(heights)
        local = Band(sum(heights[: self.exchanger.rank]), strip)
        output_height, output_width = _pair(self.output_size)
        output_height = output_height or height  # None keeps the input's size.
        output_width = output_width or strip.shape[3]
        sum_dtype = torch.promote_types(strip.dtype, torch.float32)

        # This rank's contribution to the mean of each bin along H. The bins are torch's.
        contributions = []
        for index in range(output_height):
            bin_rows = range(index * height // output_height, ceil_div((index + 1) * height, output_height))
            local_sum = local.view(intersect(bin_rows, local.rows)).sum(2, dtype=sum_dtype)  # [B, C, W]
            contributions.append(local_sum / len(bin_rows))
        partial = F.adaptive_avg_pool2d(torch.stack(contributions, dim=2), (output_height, output_width))
        total = diff_all_reduce(partial, self.exchanger.group)
        return diff_copy(total, self.exchanger.group).to(strip.dtype)


def _pair(setting: Any) -> tuple[int, int]:
    return (setting[0], setting[-1]) if isinstance(setting, Sequence) else (setting, setting)


def _autocast(tensor: Any) -> Any:
    """Cast a tensor to the dtype that autocast would convolve it in. None passes through."""
    if tensor is None or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(tensor.device.type):
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))
