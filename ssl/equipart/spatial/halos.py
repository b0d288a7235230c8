"""Exchanging a layer's halos in forward and their gradients in backward. Tensors are `[B, C, H, W]`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from equipart.distributed.batch_norm.eager import memory_format_of
from equipart.spatial.exchangers import HaloExchanger
from equipart.spatial.geometry import HaloPlan, intersect


class Band(NamedTuple):
    """Consecutive rows of an image: `pixels` `[B, C, H_band, W]`, starting at image row `top`."""

    top: int
    pixels: Tensor

    @property
    def rows(self) -> range:
        return range(self.top, self.top + self.pixels.shape[2])

    def view(self, rows: range) -> Tensor:
        """The image rows `rows`, which must lie in this band or be empty."""
        offset = rows.start - self.top if rows else 0
        return self.pixels.narrow(2, offset, len(rows))


def assemble_rows(rows: range, bands: Sequence[Band], like: Tensor, fill: float = 0.0) -> Tensor:
    """Copy the image rows `rows` from disjoint `bands` into a new tensor like `like`. Missing rows get `fill`."""
    B, C, _, W = like.shape
    memory_format = memory_format_of(like)
    pixels = torch.empty((B, C, len(rows), W), dtype=like.dtype, device=like.device, memory_format=memory_format)
    result = Band(rows.start, pixels)
    next_row = rows.start
    for band in sorted(bands, key=lambda band: band.top):
        overlap = intersect(rows, band.rows)
        if not overlap:
            continue
        if next_row < overlap.start:
            result.view(range(next_row, overlap.start)).fill_(fill)
        result.view(overlap).copy_(band.view(overlap))
        next_row = overlap.stop
    if next_row < rows.stop:
        result.view(range(next_row, rows.stop)).fill_(fill)
    return pixels


def select_rows(rows: range, bands: Sequence[Band], like: Tensor) -> Tensor:
    """Like `assemble_rows`, but returns a view if one band holds all the rows."""
    for band in bands:
        if len(intersect(rows, band.rows)) == len(rows):
            return band.view(rows)
    return assemble_rows(rows, bands, like)


def start_halo_exchange(strip: Tensor, plan: HaloPlan, exchanger: HaloExchanger) -> Callable[[], tuple[Band, Band]]:
    """Start exchanging halos. The returned function waits, and returns the rows `plan.above` and `plan.below`."""
    top_rows, bottom_rows = _border_rows(plan)
    local = [Band(plan.local.start, strip)]
    finish = exchanger.start(select_rows(top_rows, local, strip), select_rows(bottom_rows, local, strip))

    def wait() -> tuple[Band, Band]:
        from_above, from_below = finish()
        above = Band(plan.local.start - plan.thickness_above, from_above).view(plan.above)
        below = Band(plan.local.stop, from_below).view(plan.below)
        return Band(plan.above.start, above), Band(plan.below.start, below)

    return wait


def start_gradient_exchange(
    above: Sequence[Band], below: Sequence[Band], like: Tensor, plan: HaloPlan, exchanger: HaloExchanger
) -> Callable[[Tensor], None]:
    """Start sending the halos' gradients, taken from the bands `above` and `below`, to the ranks that hold those rows.

    The returned function takes the strip's gradient, waits, and adds the neighbours' contributions to it in place.
    """
    to_above = select_rows(range(plan.local.start - plan.thickness_above, plan.local.start), above, like)
    to_below = select_rows(range(plan.local.stop, plan.local.stop + plan.thickness_below), below, like)
    finish = exchanger.start(to_above, to_below)

    def accumulate(grad_strip: Tensor) -> None:
        local = Band(plan.local.start, grad_strip)
        for border, received in zip(_border_rows(plan), finish(), strict=True):
            overlap = intersect(border, plan.local)
            if overlap:
                local.view(overlap).add_(Band(border.start, received).view(overlap))

    return accumulate


def reduce_halo_gradients(gradient: Band, plan: HaloPlan, exchanger: HaloExchanger) -> Tensor:
    """Turn the gradient of the strip with its halos into the strip's full gradient."""
    accumulate = start_gradient_exchange([gradient], [gradient], gradient.pixels, plan, exchanger)
    grad_strip = assemble_rows(plan.local, [gradient], gradient.pixels)
    accumulate(grad_strip)
    return grad_strip


class WithHalos(torch.autograd.Function):
    """Builds the image rows `rows` from this rank's strip and its halos, with `fill` outside the image."""

    @staticmethod
    def forward(ctx: Any, strip: Tensor, rows: range, fill: float, plan: HaloPlan, exchanger: HaloExchanger) -> Tensor:
        ctx.rows = rows
        ctx.plan = plan
        ctx.exchanger = exchanger
        wait = start_halo_exchange(strip, plan, exchanger)
        above, below = wait()
        return assemble_rows(rows, [above, below, Band(plan.local.start, strip)], strip, fill)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        grad_strip = reduce_halo_gradients(Band(ctx.rows.start, gradient), ctx.plan, ctx.exchanger)
        return grad_strip, None, None, None, None


def _border_rows(plan: HaloPlan) -> tuple[range, range]:
    """The strip's top and bottom rows, which are the halos of the ranks above and below."""
    top = range(plan.local.start, plan.local.start + plan.thickness_below)
    bottom = range(plan.local.stop - plan.thickness_above, plan.local.stop)
    return top, bottom
