"""Views in two Triton kernels: the twins of `geometry.resample`, and of `colour.recolour_` with the normalisation.

Both read one float64 table: the plan's boxes `[4, n]` and colour `[9, n]`, then each image's offset, height and
width `[3, rows]`. Between them, pictures are float32 `[n, CHANNELS, SIZE, SIZE]`. Pixels travel as (red, green, blue),
and a grey one as the same value three times.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from equipart_data import colour, plan

_BOX_ROWS = tl.constexpr(4)
_PLAN_ROWS = tl.constexpr(4 + len(plan.UNCHANGED))
_BRIGHTNESS, _CONTRAST, _SATURATION = map(tl.constexpr, (plan.BRIGHTNESS, plan.CONTRAST, plan.SATURATION))
_SEQUENCE, _GAMMA, _GREY = map(tl.constexpr, (plan.SEQUENCE, plan.GAMMA, plan.GREY))
_SIGMA, _SOLARIZE = map(tl.constexpr, (plan.SIGMA, plan.SOLARIZE))
_LUMA_RED, _LUMA_GREEN, _LUMA_BLUE = map(tl.constexpr, colour.LUMA)
_BLUR_REACH = tl.constexpr(colour.BLUR_REACH)


@triton.jit(do_not_specialize=["n", "rows"])
def resample_kernel(
    pixels,
    table,
    pictures,
    n,
    rows,
    SIZE: tl.constexpr,
    SOURCE_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BICUBIC: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program filters BLOCK pixels of one picture, straight from its 8-bit image."""
    blocks: tl.constexpr = (SIZE * SIZE + BLOCK - 1) // BLOCK
    picture = tl.program_id(0) // blocks
    at = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    about = table + n * _PLAN_ROWS + picture % rows
    image = pixels + tl.load(about).to(tl.int64)
    height, width = tl.load(about + rows).to(tl.int32), tl.load(about + 2 * rows).to(tl.int32)
    top, y_distance, y_stride, y_taps = _footprint(table + picture, n, at // SIZE, SIZE, BICUBIC)
    left, x_distance, x_stride, x_taps = _footprint(table + n + picture, n, at % SIZE, SIZE, BICUBIC)

    total = tl.full([BLOCK], 0, tl.float32)
    red, green, blue = total, total, total
    down = 0
    while down < y_taps:
        y = top + down
        y_weight = tl.where((y >= 0) & (y < height), _filter(y_distance + down * y_stride, BICUBIC), 0.0)
        line = image + tl.minimum(tl.maximum(y, 0), height - 1).to(tl.int64) * (width * SOURCE_CHANNELS)
        across = 0
        while across < x_taps:
            x = left + across
            inside = (x >= 0) & (x < width)
            weight = tl.where(inside, y_weight * _filter(x_distance + across * x_stride, BICUBIC), 0.0)
            r, g, b = _load(line + x * SOURCE_CHANNELS, 1, inside, SOURCE_CHANNELS)
            red, green, blue, total = red + weight * r, green + weight * g, blue + weight * b, total + weight
            across += 1
        down += 1

    scale = 1 / (255 * tl.maximum(total, 1e-6))
    red, green, blue = _unit(red * scale), _unit(green * scale), _unit(blue * scale)
    if CHANNELS == 1:
        red = _luma(red, green, blue, SOURCE_CHANNELS)
    planes = pictures + picture.to(tl.int64) * (CHANNELS * SIZE * SIZE)
    _store(planes + at, SIZE * SIZE, at < SIZE * SIZE, red, green, blue, CHANNELS)


@triton.jit(do_not_specialize=["n"])
def recolour_kernel(
    pictures,
    scratch,
    table,
    out,
    n,
    mean_red,
    mean_green,
    mean_blue,
    std_red,
    std_green,
    std_blue,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program takes one picture to `out`, `[n, SIZE, SIZE, OUT_CHANNELS]`, and skips the passes it did not draw.

    Owning the whole picture lets it take the mean for the contrast, and blur, with no further launch.
    """
    area: tl.constexpr = SIZE * SIZE
    picture = tl.program_id(0).to(tl.int64)
    pictures += picture * (CHANNELS * area)
    scratch += picture * (CHANNELS * area)
    out += picture * (OUT_CHANNELS * area)
    settings = table + n * _BOX_ROWS + picture
    sequence = tl.load(settings + n * _SEQUENCE).to(tl.int32)
    sigma = tl.load(settings + n * _SIGMA).to(tl.float32)
    grey, solarize = tl.load(settings + n * _GREY) > 0, tl.load(settings + n * _SOLARIZE) > 0

    lumas = tl.full([BLOCK], 0, tl.float32)
    if sequence != 0:
        before_contrast = 0
        while (sequence >> 2 * before_contrast) & 3 != _CONTRAST:
            before_contrast += 1
        for start in range(0, area, BLOCK):
            at = start + tl.arange(0, BLOCK)
            r, g, b = _load(pictures + at, area, at < area, CHANNELS)
            r, g, b = _jitter(r, g, b, settings, n, sequence, before_contrast, 0.0, CHANNELS)
            lumas += tl.where(at < area, _luma(r, g, b, CHANNELS), 0.0)
    mean_luma = tl.sum(lumas, 0) / area

    if sigma > 0:
        for start in range(0, area, BLOCK):
            at = start + tl.arange(0, BLOCK)
            r, g, b = _coloured(pictures, at, settings, n, sequence, mean_luma, grey, area, CHANNELS)
            tl.debug_barrier()  # Threads may hold copies of a pixel, and all must read it before one overwrites it.
            _store(pictures + at, area, at < area, r, g, b, CHANNELS)
        tl.debug_barrier()
        for start in range(0, area, BLOCK):
            at = start + tl.arange(0, BLOCK)
            r, g, b = _blurred(pictures, at, at % SIZE, 1, sigma, SIZE, CHANNELS)
            _store(scratch + at, area, at < area, r, g, b, CHANNELS)
        tl.debug_barrier()

    for start in range(0, area, BLOCK):
        at = start + tl.arange(0, BLOCK)
        if sigma > 0:
            r, g, b = _blurred(scratch, at, at // SIZE, SIZE, sigma, SIZE, CHANNELS)
        else:
            r, g, b = _coloured(pictures, at, settings, n, sequence, mean_luma, grey, area, CHANNELS)
        if solarize:
            r, g, b = tl.minimum(r, 1 - r), tl.minimum(g, 1 - g), tl.minimum(b, 1 - b)
        r, g, b = (r - mean_red) / std_red, (g - mean_green) / std_green, (b - mean_blue) / std_blue
        _store(out + at * OUT_CHANNELS, 1, at < area, r, g, b, OUT_CHANNELS)


@triton.jit
def _footprint(box, n, position, SIZE: tl.constexpr, BICUBIC: tl.constexpr):
    """Along one axis: the first source pixel, its distance in filter widths, that of one pixel, and how many count."""
    step = tl.load(box + 2 * n).to(tl.float32) / SIZE
    centre = tl.load(box).to(tl.float32) + step * (position + 0.5)
    spread = tl.maximum(tl.abs(step), 1.0)
    reach = 2 * spread if BICUBIC else spread
    first = tl.floor(centre - reach + 0.5)
    return first.to(tl.int32), (first + 0.5 - centre) / spread, 1 / spread, tl.ceil(2 * reach).to(tl.int32)


@triton.jit
def _filter(distance, BICUBIC: tl.constexpr):
    distance = tl.abs(distance)
    if BICUBIC:
        rest = tl.maximum(2 - distance, 0.0)
        near = (1.5 * distance - 2.5) * distance * distance + 1
        weight = tl.where(distance < 1, near, -0.5 * (distance - 1) * rest * rest)
    else:
        weight = tl.maximum(1 - distance, 0.0)
    return weight


@triton.jit
def _coloured(pictures, at, settings, n, sequence, mean_luma, grey, area: tl.constexpr, CHANNELS: tl.constexpr):
    r, g, b = _load(pictures + at, area, at < area, CHANNELS)
    r, g, b = _jitter(r, g, b, settings, n, sequence, tl.where(sequence != 0, 4, 0), mean_luma, CHANNELS)
    luma = _luma(r, g, b, CHANNELS)
    return tl.where(grey, luma, r), tl.where(grey, luma, g), tl.where(grey, luma, b)


@triton.jit
def _jitter(r, g, b, settings, n, sequence, steps, mean_luma, CHANNELS: tl.constexpr):
    """Gamma, then the first `steps` operations of the sequence."""
    gamma = tl.load(settings + n * _GAMMA).to(tl.float32)
    if gamma != 1:
        r, g, b = _power(r, gamma), _power(g, gamma), _power(b, gamma)
    step = 0
    while step < steps:
        operation = (sequence >> 2 * step) & 3
        amount = tl.load(settings + operation * n).to(tl.float32)
        if operation <= _SATURATION:  # These three blend with black, with the mean and with the pixel's own grey.
            other = tl.where(operation == _CONTRAST, mean_luma, _luma(r, g, b, CHANNELS))
            other = tl.where(operation == _BRIGHTNESS, 0.0, other) * (1 - amount)
            r, g, b = _unit(r * amount + other), _unit(g * amount + other), _unit(b * amount + other)
        else:
            high = tl.maximum(tl.maximum(r, g), b)
            chroma = high - tl.minimum(tl.minimum(r, g), b)
            sixths = tl.where(high == r, g - b, tl.where(high == g, b - r + 2 * chroma, r - g + 4 * chroma))
            sixths = sixths / tl.maximum(chroma, 1e-30) + 6 * amount
            r, g, b = (
                high - chroma * _fall(sixths),
                high - chroma * _fall(sixths - 2),
                high - chroma * _fall(sixths - 4),
            )
        step += 1
    return r, g, b


@triton.jit
def _blurred(planes, at, position, stride: tl.constexpr, sigma, SIZE: tl.constexpr, CHANNELS: tl.constexpr):
    """A Gaussian along the axis on which the pixels `at` lie at `position`, with mirrored edges."""
    radius = tl.minimum(tl.ceil(sigma * _BLUR_REACH), SIZE - 1).to(tl.int32)
    red = tl.full(at.shape, 0, tl.float32)
    green, blue, total = red, red, 0.0
    offset = -radius
    while offset <= radius:
        weight = tl.exp(-0.5 * (offset / sigma) * (offset / sigma))
        mirrored = SIZE - 1 - tl.abs(SIZE - 1 - tl.abs(position + offset))
        r, g, b = _load(planes + at + (mirrored - position) * stride, SIZE * SIZE, at < SIZE * SIZE, CHANNELS)
        red, green, blue, total = red + weight * r, green + weight * g, blue + weight * b, total + weight
        offset += 1
    return red / total, green / total, blue / total


@triton.jit
def _fall(sixths):
    return _unit(tl.abs(sixths - 6 * tl.floor(sixths / 6 + 0.5)) - 1)


@triton.jit
def _power(value, exponent):
    return tl.where(value > 0, tl.exp(exponent * tl.log(tl.maximum(value, 1e-30))), 0.0)


@triton.jit
def _unit(value):
    return tl.minimum(tl.maximum(value, 0.0), 1.0)


@triton.jit
def _luma(r, g, b, CHANNELS: tl.constexpr):
    return r if CHANNELS == 1 else r * _LUMA_RED + g * _LUMA_GREEN + b * _LUMA_BLUE


@triton.jit
def _load(first, stride: tl.constexpr, mask, CHANNELS: tl.constexpr):
    r = tl.load(first, mask, other=0).to(tl.float32)
    g = r if CHANNELS == 1 else tl.load(first + stride, mask, other=0).to(tl.float32)
    b = r if CHANNELS == 1 else tl.load(first + 2 * stride, mask, other=0).to(tl.float32)
    return r, g, b


@triton.jit
def _store(first, stride: tl.constexpr, mask, r, g, b, CHANNELS: tl.constexpr):
    tl.store(first, r.to(first.dtype.element_ty), mask)
    if CHANNELS == 3:
        tl.store(first + stride, g.to(first.dtype.element_ty), mask)
        tl.store(first + 2 * stride, b.to(first.dtype.element_ty), mask)
