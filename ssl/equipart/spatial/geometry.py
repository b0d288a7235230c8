"""Which rows of an image each rank holds, and which it needs, under a sliding window. "Row" means an index along H.

An output row belongs to the rank that holds the input row at the centre of its window. So a 1 x 1 convolution needs no
halo, and both branches of a residual block end with the same strip heights. Every rank computes every rank's ranges, so
all of them detect a strip that is too thin.
"""

import functools
from dataclasses import dataclass
from itertools import accumulate, pairwise

from equipart.distributed.groups import shard_sizes

Heights = tuple[int, ...]  # every rank's strip height, top first


class TooThin(ValueError):
    """A window reaches past a neighbour's strip, or does not fit the image at all."""


@dataclass(frozen=True)
class Window:
    """The window of a convolution or pooling layer, along H only."""

    kernel: int
    stride: int
    dilation: int
    pad_above: int
    pad_below: int
    ceil_mode: bool = False

    @property
    def extent(self) -> int:
        """The kernel's height after dilation."""
        return self.dilation * (self.kernel - 1) + 1

    def output_height(self, height: int) -> int:
        travel = height + self.pad_above + self.pad_below - self.extent
        if not self.ceil_mode:
            return travel // self.stride + 1
        last = ceil_div(travel, self.stride)
        if last * self.stride >= height + self.pad_above:
            return last  # torch drops a window that would start in the bottom padding.
        return last + 1

    def input_rows(self, outputs: range) -> range:
        """The input rows that the output rows `outputs` read. Those outside the image are padding."""
        if not outputs:
            return range(0)
        top = outputs.start * self.stride - self.pad_above
        return range(top, top + (len(outputs) - 1) * self.stride + self.extent)

    def outputs_reading(self, inputs: range, outputs: range) -> range:
        """The rows of `outputs` whose window overlaps the input rows `inputs`."""
        start = ceil_div(inputs.start + self.pad_above - self.extent + 1, self.stride)
        stop = ceil_div(inputs.stop + self.pad_above, self.stride)
        return intersect(range(start, stop), outputs)


@dataclass(frozen=True)
class HaloPlan:
    """One rank's work in one layer. All ranges index rows of the whole image."""

    window: Window
    height: int  # of the whole input
    output_heights: Heights
    local: range  # input rows that this rank holds
    outputs: range  # output rows that it computes
    above: range  # input rows that it needs from the rank above
    below: range  # input rows that it needs from the rank below
    # Halos are sent at the largest thickness that any rank needs, so that all messages have one shape.
    thickness_above: int
    thickness_below: int

    @property
    def inputs(self) -> range:
        return self.window.input_rows(self.outputs)

    @property
    def has_halos(self) -> bool:
        return self.thickness_above + self.thickness_below > 0

    def strip_padding(self) -> tuple[int, slice]:
        """The padding that aligns the windows on the bare strip with the image's, and the output rows to keep."""
        missing_above = self.local.start - self.inputs.start
        missing_below = max(0, self.inputs.stop - self.local.stop)
        # Padding is symmetric. If the bottom needs more, whole strides are added, each giving one extra row on top.
        extra_rows = max(0, ceil_div(missing_below - missing_above, self.window.stride))
        padding = missing_above + extra_rows * self.window.stride
        return padding, slice(extra_rows, extra_rows + len(self.outputs))


@functools.lru_cache(maxsize=4096)
def make_plan(window: Window, heights: Heights, rank: int) -> HaloPlan:
    """Plan one layer for `rank`. Raises `TooThin` if any rank's halo does not fit in its neighbour's strip."""
    input_bounds = [0, *accumulate(heights)]
    height = input_bounds[-1]
    output_height = window.output_height(height)
    if min(height, output_height) < 1:
        raise TooThin(f"a window of {window.extent} rows does not fit a height of {height}")

    centre_offset = window.pad_above - (window.extent - 1) // 2
    output_bounds = [0]
    for bound in input_bounds[1:-1]:
        first_output = ceil_div(bound + centre_offset, window.stride)
        output_bounds.append(min(max(first_output, 0), output_height))
    output_bounds.append(output_height)
    strips = [range(start, stop) for start, stop in pairwise(input_bounds)]
    outputs = [range(start, stop) for start, stop in pairwise(output_bounds)]

    halos_above = []
    halos_below = []
    for index, strip in enumerate(strips):
        needed = intersect(window.input_rows(outputs[index]), range(height))
        if not needed:
            needed = strip
        above = range(min(needed.start, strip.start), strip.start)
        below = range(strip.stop, max(needed.stop, strip.stop))
        for halo, neighbour in ((above, index - 1), (below, index + 1)):
            if halo and len(halo) > heights[neighbour]:
                raise TooThin(f"shard {neighbour} is {heights[neighbour]} rows high where a halo needs {len(halo)}")
        halos_above.append(above)
        halos_below.append(below)
    return HaloPlan(
        window=window,
        height=height,
        output_heights=tuple(map(len, outputs)),
        local=strips[rank],
        outputs=outputs[rank],
        above=halos_above[rank],
        below=halos_below[rank],
        thickness_above=max(map(len, halos_above)),
        thickness_below=max(map(len, halos_below)),
    )


def even_heights(height: int, shards: int) -> Heights:
    return tuple(shard_sizes(height, shards))


def intersect(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def ceil_div(numerator: int, denominator: int) -> int:
    """Integer division that rounds up, for a positive `denominator`."""
    return (numerator + denominator - 1) // denominator
