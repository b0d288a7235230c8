"""Which rows of an image each rank holds, and which it needs, under a window that slides down the image.

A layout is the tuple of the ranks' strip heights, top first. An output row belongs to the rank that holds the input row
under the middle of its window. So a 1 x 1 convolution needs no halo, and both branches of a residual block end in the
same layout. Every rank works out every rank's part, so all of them notice a thin strip together.
"""

import functools
from dataclasses import dataclass
from itertools import accumulate, pairwise

from equipart.distributed import share

Heights = tuple[int, ...]


class TooThin(ValueError):
    """A window reaches past a neighbour's strip, or does not fit the image at all."""


@dataclass(frozen=True)
class Window:
    """A convolution's or a pooling's window, along the height only."""

    kernel: int
    stride: int
    dilation: int
    pad_above: int
    pad_below: int
    ceil_mode: bool = False

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def output_height(self, height: int) -> int:
        room = height + self.pad_above + self.pad_below - self.extent
        if not self.ceil_mode:
            return room // self.stride + 1
        last = _divide_up(room, self.stride)
        return last + (last * self.stride < height + self.pad_above)  # No window may start in the lower padding.

    def inputs(self, outputs: range) -> range:
        """The rows that the `outputs` rows read. Those outside the image are padding."""
        if not outputs:
            return range(0)
        top = outputs.start * self.stride - self.pad_above
        return range(top, top + (len(outputs) - 1) * self.stride + self.extent)

    def reading(self, rows: range, outputs: range) -> range:
        """Those of `outputs` whose window overlaps the input `rows`."""
        first = _divide_up(rows.start + self.pad_above - self.extent + 1, self.stride)
        return intersect(range(first, _divide_up(rows.stop + self.pad_above, self.stride)), outputs)


@dataclass(frozen=True)
class Plan:
    """One rank's part in one layer. All ranges count rows of the whole image."""

    window: Window
    height: int  # of the whole input
    output_heights: Heights
    own: range  # input rows that this rank holds
    outputs: range  # output rows that it computes
    above: range  # input rows that it needs from the rank above
    below: range
    # Every rank sends halos as thick as the thickest that any rank needs, so that messages have one shape.
    thickness_above: int
    thickness_below: int

    @property
    def inputs(self) -> range:
        return self.window.inputs(self.outputs)

    @property
    def has_halos(self) -> bool:
        return self.thickness_above + self.thickness_below > 0

    def in_place_padding(self) -> tuple[int, slice]:
        """The padding with which the bare strip's windows line up with the image's, and which outputs are wanted."""
        missing_above, missing_below = self.own.start - self.inputs.start, self.inputs.stop - self.own.stop
        surplus = max(0, _divide_up(max(0, missing_below) - missing_above, self.window.stride))
        return missing_above + surplus * self.window.stride, slice(surplus, surplus + len(self.outputs))


@functools.lru_cache(maxsize=4096)
def make_plan(window: Window, heights: Heights, rank: int) -> Plan:
    edges = [0, *accumulate(heights)]
    height, output_height = edges[-1], window.output_height(edges[-1])
    if min(height, output_height) < 1:
        raise TooThin(f"a window of {window.extent} rows does not fit a height of {height}")
    shift = window.pad_above - (window.extent - 1) // 2
    cuts = [min(max(_divide_up(edge + shift, window.stride), 0), output_height) for edge in edges[1:-1]]
    strips = [range(*pair) for pair in pairwise(edges)]
    outputs = [range(*pair) for pair in pairwise([0, *cuts, output_height])]

    above, below = [], []
    for index, (strip, rows) in enumerate(zip(strips, outputs, strict=True)):
        needed = intersect(window.inputs(rows), range(height))
        above.append(range(min(needed.start, strip.start) if needed else strip.start, strip.start))
        below.append(range(strip.stop, max(needed.stop, strip.stop) if needed else strip.stop))
        for halo, neighbour in ((above[-1], index - 1), (below[-1], index + 1)):
            if halo and len(halo) > heights[neighbour]:
                raise TooThin(f"shard {neighbour} is {heights[neighbour]} rows high where a halo needs {len(halo)}")
    return Plan(
        window=window,
        height=height,
        output_heights=tuple(map(len, outputs)),
        own=strips[rank],
        outputs=outputs[rank],
        above=above[rank],
        below=below[rank],
        thickness_above=max(map(len, above)),
        thickness_below=max(map(len, below)),
    )


def even_heights(height: int, shards: int) -> Heights:
    return tuple(len(range(height)[share(height, rank, shards)]) for rank in range(shards))


def intersect(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _divide_up(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
