"""Layers that work on this rank's strip `[rows, channels, height, width]` of a batch of images.

They are made by changing the class of torch's own layers, so parameters and state_dict keys stay as they were.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.distributed import diff_all_reduce, diff_copy
from equipart.distributed.collectives import all_gather_ints
from equipart.errors import InputError
from equipart.spatial.convolution import Convolution, ConvolveWhileWaiting, WaitThenConvolve
from equipart.spatial.exchangers import HaloExchanger
from equipart.spatial.geometry import Heights, Plan, TooThin, Window, even_heights, intersect, make_plan
from equipart.spatial.halos import Band, WithHalos

Schedule = Literal["wait", "overlap"]


class Sharded(nn.Module):
    """A module that needs to know where its strip lies in the image."""

    exchanger: HaloExchanger
    schedule: Schedule

    def forward(self, strip: Tensor, heights: Sequence[int] | None = None) -> Tensor:
        """`heights`, the strip height of every rank in the chain, saves exchanging them."""
        if strip.ndim != 4:
            raise ValueError(f"expected a strip [rows, channels, height, width], got {list(strip.shape)}")
        if heights is None:
            shapes = all_gather_ints(strip.shape, self.exchanger.group)
            if len({(rows, channels, width) for rows, channels, _, width in shapes}) > 1:
                raise ValueError(f"the ranks' strips may differ only in height, but their shapes are {shapes}")
            heights = [shape[2] for shape in shapes]
        if len(heights) != self.exchanger.shards or heights[self.exchanger.rank] != strip.shape[2]:
            raise ValueError(
                f"heights={list(heights)} must list the strips of {self.exchanger.shards} ranks, "
                f"and that of rank {self.exchanger.rank} is {strip.shape[2]} rows high"
            )
        self.output_heights(heights)
        return self._forward(strip, tuple(heights))

    def output_heights(self, heights: Sequence[int]) -> Heights:
        """The ranks' strip heights after this module. Empty once pooling has given every rank the whole result."""
        try:
            return self._output_heights(tuple(heights))
        except TooThin as reason:
            total, shards = sum(heights), len(heights)
            works = next(height for height in itertools.count(total) if self._fits(even_heights(height, shards)))
            raise InputError(
                f"a height of {total}, split as {list(heights)}, is too thin: {reason}. "
                f"From {total} up, the smallest height that works in {shards} even shards is {works}"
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
    """Layers in a row, of which some are sharded and the rest treat each pixel alone."""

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
                strip, heights = layer(strip, heights), layer._output_heights(heights)
            else:
                strip = layer(strip)
        return strip


class SpatialSequential(Chain, nn.Sequential):
    def _layers(self) -> Iterable[nn.Module]:
        return self


class Sliding(Sharded):
    """A layer whose window slides over the image."""

    def _window(self) -> Window:
        raise NotImplementedError

    def _plan(self, heights: Heights) -> Plan:
        return make_plan(self._window(), heights, self.exchanger.rank)

    def _output_heights(self, heights: Heights) -> Heights:
        return self._plan(heights).output_heights

    def _slide(self, strip: Tensor, plan: Plan, fill: float, layer: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `layer`, which does not pad the height, to the strip with its halos, and `fill` beyond the image."""
        if plan.outputs:
            return layer(WithHalos.apply(strip, plan.inputs, fill, plan, self.exchanger))
        # torch refuses a height of 0, yet this rank must take part in the exchange and in the backward pass.
        nowhere = range(plan.height, plan.height + plan.window.extent)
        return layer(WithHalos.apply(strip, nowhere, 0.0, plan, self.exchanger))[:, :, :0].clone()


class SpatialConv2d(Sliding, nn.Conv2d):
    def _window(self) -> Window:
        above, below = self._reversed_padding_repeated_twice[2:]
        return Window(self.kernel_size[0], self.stride[0], self.dilation[0], above, below)

    def _forward(self, strip: Tensor, heights: Heights) -> Tensor:
        plan = self._plan(heights)
        left, right = self._reversed_padding_repeated_twice[:2]
        if self.padding_mode != "zeros" or left != right or not (plan.own and plan.outputs):
            return self._pad_and_convolve(strip, plan, left, right)
        convolve = Convolution(self.stride, left, self.dilation, self.groups)
        if not plan.has_halos:
            padding, wanted = plan.in_place_padding()
            output = convolve(strip, self.weight, self.bias, padding)
            return output if output.shape[2] == len(plan.outputs) else output[:, :, wanted].clone()
        function = ConvolveWhileWaiting if self.schedule == "overlap" else WaitThenConvolve
        return function.apply(*map(_autocast, (strip, self.weight, self.bias)), convolve, plan, self.exchanger)

    def _pad_and_convolve(self, strip: Tensor, plan: Plan, left: int, right: int) -> Tensor:
        """The general way, for unusual padding and empty strips."""
        convolve = Convolution(self.stride, 0, self.dilation, self.groups)
        strip = _autocast(strip)  # Neighbours that take the other way send and expect this type.
        if self.padding_mode == "zeros" or not plan.outputs:
            return self._slide(
                strip, plan, 0, lambda rows: convolve(F.pad(rows, (left, right)), self.weight, self.bias)
            )
        inside = intersect(plan.inputs, range(plan.height))
        padding = left, right, inside.start - plan.inputs.start, plan.inputs.stop - inside.stop
        joined = WithHalos.apply(strip, inside, 0.0, plan, self.exchanger)
        return convolve(F.pad(joined, padding, self.padding_mode), self.weight, self.bias)


class SpatialMaxPool2d(Sliding, nn.MaxPool2d):
    def _window(self) -> Window:
        kernel, stride, dilation, padding = (
            _pair(setting)[0] for setting in (self.kernel_size, self.stride, self.dilation, self.padding)
        )
        return Window(kernel, stride, dilation, padding, padding, self.ceil_mode)

    def _forward(self, strip: Tensor, heights: Heights) -> Tensor:
        settings = self.kernel_size, self.stride, (0, _pair(self.padding)[1]), self.dilation, self.ceil_mode
        return self._slide(strip, self._plan(heights), -torch.inf, lambda rows: F.max_pool2d(rows, *settings))


class SpatialAvgPool2d(Sharded, nn.AdaptiveAvgPool2d):
    """Gives every rank the whole `[rows, channels, *output_size]`. Backward sums the ranks' gradients."""

    def _output_heights(self, heights: Heights) -> Heights:
        if not sum(heights):
            raise TooThin("there are no rows to average")
        return ()

    def _forward(self, strip: Tensor, heights: Heights) -> Tensor:
        height, mine = sum(heights), Band(sum(heights[: self.exchanger.rank]), strip)
        cells, columns = _pair(self.output_size)
        cells = cells or height
        exact = torch.promote_types(strip.dtype, torch.float32)
        bins = [range(cell * height // cells, -(-(cell + 1) * height // cells)) for cell in range(cells)]
        parts = [mine.view(intersect(rows, mine.rows)).sum(2, dtype=exact) / len(rows) for rows in bins]
        part = F.adaptive_avg_pool2d(torch.stack(parts, dim=2), (cells, columns or strip.shape[3]))
        return diff_copy(diff_all_reduce(part, self.exchanger.group), self.exchanger.group).to(strip.dtype)


def _pair(setting: Any) -> tuple[int, int]:
    return (setting[0], setting[-1]) if isinstance(setting, Sequence) else (setting, setting)


def _autocast(tensor: Any) -> Any:
    """A tensor of any shape, or None, in the type that autocast would convolve it in."""
    if tensor is None or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(tensor.device.type):
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))
