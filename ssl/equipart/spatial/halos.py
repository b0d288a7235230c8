"""Moving a layer's halos forward and their gradients back. Tensors are `[rows, channels, height, width]`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from equipart.distributed.layout import memory_format_of
from equipart.spatial.exchangers import HaloExchanger
from equipart.spatial.geometry import Plan, intersect


class Band(NamedTuple):
    """Consecutive rows of an image, and the number of the first."""

    top: int
    pixels: Tensor

    @property
    def rows(self) -> range:
        return range(self.top, self.top + self.pixels.shape[2])

    def view(self, rows: range) -> Tensor:
        return self.pixels.narrow(2, rows.start - self.top if rows else 0, len(rows))


def assemble(rows: range, bands: Sequence[Band], like: Tensor, fill: float = 0.0) -> Tensor:
    """The image's `rows`, in the layout of `like`: from `bands`, which do not overlap, and `fill` where none has it."""
    shape = (*like.shape[:2], len(rows), like.shape[3])
    pixels = torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format_of(like))
    result, gap_start = Band(rows.start, pixels), rows.start
    for band in sorted(bands, key=lambda band: band.top):
        if common := intersect(rows, band.rows):
            if gap_start < common.start:
                result.view(range(gap_start, common.start)).fill_(fill)
            result.view(common).copy_(band.view(common))
            gap_start = common.stop
    if gap_start < rows.stop:
        result.view(range(gap_start, rows.stop)).fill_(fill)
    return pixels


def cut(rows: range, bands: Sequence[Band], like: Tensor) -> Tensor:
    """`assemble`, but without a copy if one band has all the rows."""
    for band in bands:
        if len(intersect(rows, band.rows)) == len(rows):
            return band.view(rows)
    return assemble(rows, bands, like)


def start_halos(strip: Tensor, plan: Plan, exchanger: HaloExchanger) -> Callable[[], tuple[Band, Band]]:
    """Start the exchange. Calling the result waits for it and gives the rows `plan.above` and `plan.below`."""
    top, bottom = _edges(plan)
    mine = [Band(plan.own.start, strip)]
    finish = exchanger.start(cut(top, mine, strip), cut(bottom, mine, strip))

    def halos() -> tuple[Band, Band]:
        from_above, from_below = finish()
        above = Band(plan.own.start - plan.thickness_above, from_above).view(plan.above)
        below = Band(plan.own.stop, from_below).view(plan.below)
        return Band(plan.above.start, above), Band(plan.below.start, below)

    return halos


def start_halo_gradients(
    above: Sequence[Band], below: Sequence[Band], like: Tensor, plan: Plan, exchanger: HaloExchanger
) -> Callable[[Tensor], None]:
    """Start returning the halos' gradients, cut from the bands `above` and `below`, to the ranks that hold them.

    Calling the result with this strip's gradient waits, and adds to it what the neighbours have returned.
    """
    to_above = cut(range(plan.own.start - plan.thickness_above, plan.own.start), above, like)
    to_below = cut(range(plan.own.stop, plan.own.stop + plan.thickness_below), below, like)
    finish = exchanger.start(to_above, to_below)

    def add_to(gradient: Tensor) -> None:
        for edge, returned in zip(_edges(plan), finish(), strict=True):
            if common := intersect(edge, plan.own):
                Band(plan.own.start, gradient).view(common).add_(Band(edge.start, returned).view(common))

    return add_to


class WithHalos(torch.autograd.Function):
    """The image's `rows` from this rank's strip and its halos, with `fill` outside the image."""

    @staticmethod
    def forward(ctx: Any, strip: Tensor, rows: range, fill: float, plan: Plan, exchanger: HaloExchanger) -> Tensor:
        ctx.rows, ctx.plan, ctx.exchanger = rows, plan, exchanger
        halos = start_halos(strip, plan, exchanger)()
        return assemble(rows, [*halos, Band(plan.own.start, strip)], strip, fill)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return fold(Band(ctx.rows.start, gradient), ctx.plan, ctx.exchanger), None, None, None, None


def fold(gradient: Band, plan: Plan, exchanger: HaloExchanger) -> Tensor:
    """The strip's gradient, given that of the strip together with its halos."""
    add_returned = start_halo_gradients([gradient], [gradient], gradient.pixels, plan, exchanger)
    own = assemble(plan.own, [gradient], gradient.pixels)
    add_returned(own)
    return own


def _edges(plan: Plan) -> tuple[range, range]:
    """The rows that are the lower halo of the rank above, and the upper halo of the rank below."""
    own = plan.own
    return range(own.start, own.start + plan.thickness_below), range(own.stop - plan.thickness_above, own.stop)
