"""A convolution of one strip, under both schedules. Tensors are `[rows, channels, height, width]`.

Both keep only the strip and its halos for the backward pass. Autograd would keep the joined copy as well, beside the
strip that the layer before keeps anyway.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from equipart.spatial.exchangers import HaloExchanger
from equipart.spatial.geometry import Plan
from equipart.spatial.halos import Band, assemble, cut, fold, start_halo_gradients, start_halos


@dataclass(frozen=True)
class Convolution:
    """A layer's settings. The padding of the height is an argument, since it differs from piece to piece."""

    stride: tuple[int, ...]
    width_padding: int
    dilation: tuple[int, ...]
    groups: int

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None, padding: int = 0) -> Tensor:
        return F.conv2d(input, weight, bias, self.stride, (padding, self.width_padding), self.dilation, self.groups)

    def gradients(
        self, gradient: Tensor, input: Tensor, weight: Tensor, wanted: tuple[bool, ...], padding: int = 0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Of the input, the weight and the bias. Those that are not `wanted` are None."""
        settings = self.stride, (padding, self.width_padding), self.dilation, False, (0, 0), self.groups
        return torch.ops.aten.convolution_backward.default(gradient, input, weight, [len(weight)], *settings, wanted)


class WaitThenConvolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        strip: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        convolve: Convolution,
        plan: Plan,
        exchanger: HaloExchanger,
    ) -> Tensor:
        above, below = start_halos(strip, plan, exchanger)()
        ctx.save_for_backward(strip, weight, above.pixels, below.pixels)
        ctx.settings = convolve, plan, exchanger
        return convolve(assemble(plan.inputs, [above, Band(plan.own.start, strip), below], strip), weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        strip, weight, above, below = ctx.saved_tensors
        convolve, plan, exchanger = ctx.settings
        bands = [Band(plan.above.start, above), Band(plan.own.start, strip), Band(plan.below.start, below)]
        joined = assemble(plan.inputs, bands, strip)
        grad_input, grad_weight, grad_bias = convolve.gradients(gradient, joined, weight, ctx.needs_input_grad[:3])
        grad_strip = fold(Band(plan.inputs.start, grad_input), plan, exchanger) if ctx.needs_input_grad[0] else None
        return grad_strip, grad_weight, grad_bias, None, None, None


class ConvolveWhileWaiting(torch.autograd.Function):
    """Convolves the bare strip while the halos travel, then redoes the few output rows that read a halo."""

    @staticmethod
    def forward(
        ctx: Any,
        strip: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        convolve: Convolution,
        plan: Plan,
        exchanger: HaloExchanger,
    ) -> Tensor:
        finish = start_halos(strip, plan, exchanger)
        padding, wanted = plan.in_place_padding()
        output = convolve(strip, weight, bias, padding)
        ctx.computed = range(plan.outputs.start - wanted.start, plan.outputs.start - wanted.start + output.shape[2])
        if output.shape[2] != len(plan.outputs):
            output = output[:, :, wanted].clone()
        above, below = finish()
        for halo in (above, below):
            if halo.rows:
                rows = plan.window.reading(halo.rows, plan.outputs)
                edge = assemble(plan.window.inputs(rows), [above, Band(plan.own.start, strip), below], strip)
                Band(plan.outputs.start, output).view(rows).copy_(convolve(edge, weight, bias))
        ctx.save_for_backward(strip, weight, above.pixels, below.pixels)
        ctx.settings = convolve, plan, exchanger
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """A convolution is linear, so the halos' terms can be taken first and sent off, and the strip's afterwards."""
        strip, weight, above, below = ctx.saved_tensors
        convolve, plan, exchanger = ctx.settings
        wanted = ctx.needs_input_grad[:3]
        outputs = Band(plan.outputs.start, gradient)

        halo_gradients: tuple[list[Band], list[Band]] = [], []
        weight_terms = []
        halos = Band(plan.above.start, above), Band(plan.below.start, below)
        for halo, found in zip(halos, halo_gradients, strict=True):
            if halo.rows:
                rows = plan.window.reading(halo.rows, plan.outputs)
                inputs = plan.window.inputs(rows)
                edge = assemble(inputs, [halo], strip)
                grad_edge, grad_weight, _ = convolve.gradients(outputs.view(rows), edge, weight, (*wanted[:2], False))
                found.append(Band(inputs.start, grad_edge))
                weight_terms.append(grad_weight)

        add_returned = start_halo_gradients(*halo_gradients, strip, plan, exchanger) if wanted[0] else None
        padding, _ = plan.in_place_padding()
        gradient = cut(ctx.computed, [outputs], gradient)
        grad_strip, grad_weight, grad_bias = convolve.gradients(gradient, strip, weight, wanted, padding)
        if add_returned:
            add_returned(grad_strip)
        for term in weight_terms if wanted[1] else ():
            grad_weight += term
        return grad_strip, grad_weight, grad_bias, None, None, None
