"""Convolving one strip, under the "wait" and "overlap" schedules. Tensors are `[B, C, H, W]`.

Both save only the strip and its halos for backward. Autograd would save their concatenation, in addition to the strip
that the previous layer saves anyway.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from equipart.spatial.exchangers import HaloExchanger
from equipart.spatial.geometry import HaloPlan
from equipart.spatial.halos import (
    Band,
    assemble_rows,
    reduce_halo_gradients,
    select_rows,
    start_gradient_exchange,
    start_halo_exchange,
)


@dataclass(frozen=True)
class Convolution:
    """A layer's settings. The padding along H is an argument, because it differs between calls."""

    stride: tuple[int, ...]
    width_padding: int
    dilation: tuple[int, ...]
    groups: int

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None, height_padding: int = 0) -> Tensor:
        padding = (height_padding, self.width_padding)
        return F.conv2d(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def backward(
        self, gradient: Tensor, input: Tensor, weight: Tensor, needs_grad: tuple[bool, ...], height_padding: int = 0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the input, weight and bias. Each is None where `needs_grad` is False."""
        return torch.ops.aten.convolution_backward.default(
            gradient,
            input,
            weight,
            bias_sizes=[len(weight)],
            stride=self.stride,
            padding=(height_padding, self.width_padding),
            dilation=self.dilation,
            transposed=False,
            output_padding=(0, 0),
            groups=self.groups,
            output_mask=needs_grad,
        )


class WaitThenConvolve(torch.autograd.Function):
    """The "wait" schedule: waits for the halos, then convolves once."""

    @staticmethod
    def forward(
        ctx: Any,
        strip: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        conv: Convolution,
        plan: HaloPlan,
        exchanger: HaloExchanger,
    ) -> Tensor:
        wait = start_halo_exchange(strip, plan, exchanger)
        above, below = wait()
        ctx.save_for_backward(strip, weight, above.pixels, below.pixels)
        ctx.settings = (conv, plan, exchanger)
        input = assemble_rows(plan.inputs, [above, Band(plan.local.start, strip), below], strip)
        return conv(input, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        strip, weight, above, below = ctx.saved_tensors
        conv, plan, exchanger = ctx.settings
        bands = [Band(plan.above.start, above), Band(plan.local.start, strip), Band(plan.below.start, below)]
        input = assemble_rows(plan.inputs, bands, strip)
        grad_input, grad_weight, grad_bias = conv.backward(gradient, input, weight, ctx.needs_input_grad[:3])
        grad_strip = None
        if ctx.needs_input_grad[0]:
            grad_strip = reduce_halo_gradients(Band(plan.inputs.start, grad_input), plan, exchanger)
        return grad_strip, grad_weight, grad_bias, None, None, None


class ConvolveWhileWaiting(torch.autograd.Function):
    """The "overlap" schedule: convolves the bare strip during the exchange, then redoes the rows that read a halo."""

    @staticmethod
    def forward(
        ctx: Any,
        strip: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        conv: Convolution,
        plan: HaloPlan,
        exchanger: HaloExchanger,
    ) -> Tensor:
        wait = start_halo_exchange(strip, plan, exchanger)
        padding, keep = plan.strip_padding()
        output = conv(strip, weight, bias, padding)
        first_row = plan.outputs.start - keep.start
        ctx.computed_rows = range(first_row, first_row + output.shape[2])
        if output.shape[2] != len(plan.outputs):
            output = output[:, :, keep].clone()

        above, below = wait()
        bands = [above, Band(plan.local.start, strip), below]
        for halo in (above, below):
            if halo.rows:
                output_rows = plan.window.outputs_reading(halo.rows, plan.outputs)
                border = assemble_rows(plan.window.input_rows(output_rows), bands, strip)
                Band(plan.outputs.start, output).view(output_rows).copy_(conv(border, weight, bias))
        ctx.save_for_backward(strip, weight, above.pixels, below.pixels)
        ctx.settings = (conv, plan, exchanger)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Convolution is linear, so the halos' terms are computed and sent first, and the strip's during the send."""
        strip, weight, above, below = ctx.saved_tensors
        conv, plan, exchanger = ctx.settings
        needs_grad = ctx.needs_input_grad[:3]
        strip_needs_grad, weight_needs_grad, _ = needs_grad
        grad_output = Band(plan.outputs.start, gradient)

        grads_above: list[Band] = []
        grads_below: list[Band] = []
        halo_weight_grads = []
        sides = [(Band(plan.above.start, above), grads_above), (Band(plan.below.start, below), grads_below)]
        for halo, halo_grads in sides:
            if halo.rows:
                output_rows = plan.window.outputs_reading(halo.rows, plan.outputs)
                input_rows = plan.window.input_rows(output_rows)
                border = assemble_rows(input_rows, [halo], strip)
                grad_border, grad_weight, _ = conv.backward(
                    grad_output.view(output_rows), border, weight, (strip_needs_grad, weight_needs_grad, False)
                )
                halo_grads.append(Band(input_rows.start, grad_border))
                halo_weight_grads.append(grad_weight)

        accumulate = None
        if strip_needs_grad:
            accumulate = start_gradient_exchange(grads_above, grads_below, strip, plan, exchanger)
        padding, _ = plan.strip_padding()
        gradient = select_rows(ctx.computed_rows, [grad_output], gradient)
        grad_strip, grad_weight, grad_bias = conv.backward(gradient, strip, weight, needs_grad, padding)
        if accumulate is not None:
            accumulate(grad_strip)
        if weight_needs_grad:
            for term in halo_weight_grads:
                grad_weight += term
        return grad_strip, grad_weight, grad_bias, None, None, None
