"""Two Triton kernels that match `resampling.resample`, and `colour.recolour_` followed by normalisation.

Both read one flat float64 table: the boxes `[4, N]`, the colour parameters `[9, N]`, then each image's offset, height
and width `[3, B]`. Between the kernels, views are float32 `[N, CHANNELS, SIZE, SIZE]`. Pixels are passed as (r, g, b),
and a grey pixel as three equal values.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from equipart_data.augment import colour, parameters

_BOX_ROWS = tl.constexpr(4)
_PARAMETER_ROWS = tl.constexpr(4 + len(parameters.IDENTITY_COLOUR))
_BRIGHTNESS = tl.constexpr(parameters.BRIGHTNESS)
_CONTRAST = tl.constexpr(parameters.CONTRAST)
_SATURATION = tl.constexpr(parameters.SATURATION)
_JITTER_ORDER = tl.constexpr(parameters.JITTER_ORDER)
_GAMMA = tl.constexpr(parameters.GAMMA)
_GREY = tl.constexpr(parameters.GREY)
_BLUR_SIGMA = tl.constexpr(parameters.BLUR_SIGMA)
_SOLARIZE = tl.constexpr(parameters.SOLARIZE)
_LUMA_R, _LUMA_G, _LUMA_B = map(tl.constexpr, colour.LUMA_WEIGHTS)
_BLUR_RADIUS_SIGMAS = tl.constexpr(colour.BLUR_RADIUS_SIGMAS)


@triton.jit(do_not_specialize=["N", "B"])
def resample_kernel(
    pixels,
    table,
    views,
    N,
    B,
    SIZE: tl.constexpr,
    SOURCE_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BICUBIC: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each program computes BLOCK pixels of one view, directly from its 8-bit image."""
    blocks_per_view: tl.constexpr = (SIZE * SIZE + BLOCK - 1) // BLOCK
    view = tl.program_id(0) // blocks_per_view
    offs = tl.program_id(0) % blocks_per_view * BLOCK + tl.arange(0, BLOCK)
    image_info = table + N * _PARAMETER_ROWS + view % B
    image = pixels + tl.load(image_info).to(tl.int64)
    height = tl.load(image_info + B).to(tl.int32)
    width = tl.load(image_info + 2 * B).to(tl.int32)
    top, y_distance, y_stride, y_taps = _filter_support(table + view, N, offs // SIZE, SIZE, BICUBIC)
    left, x_distance, x_stride, x_taps = _filter_support(table + N + view, N, offs % SIZE, SIZE, BICUBIC)

    total_weight = tl.full([BLOCK], 0, tl.float32)
    red = total_weight
    green = total_weight
    blue = total_weight
    dy = 0
    while dy < y_taps:
        y = top + dy
        y_weight = tl.where((y >= 0) & (y < height), _filter_weight(y_distance + dy * y_stride, BICUBIC), 0.0)
        row = image + tl.minimum(tl.maximum(y, 0), height - 1).to(tl.int64) * (width * SOURCE_CHANNELS)
        dx = 0
        while dx < x_taps:
            x = left + dx
            inside = (x >= 0) & (x < width)
            weight = tl.where(inside, y_weight * _filter_weight(x_distance + dx * x_stride, BICUBIC), 0.0)
            r, g, b = _load_rgb(row + x * SOURCE_CHANNELS, 1, inside, SOURCE_CHANNELS)
            red += weight * r
            green += weight * g
            blue += weight * b
            total_weight += weight
            dx += 1
        dy += 1

    scale = 1 / (255 * tl.maximum(total_weight, 1e-6))
    red = _clamp01(red * scale)
    green = _clamp01(green * scale)
    blue = _clamp01(blue * scale)
    if CHANNELS == 1:
        red = _luma(red, green, blue, SOURCE_CHANNELS)
    out = views + view.to(tl.int64) * (CHANNELS * SIZE * SIZE)
    _store_rgb(out + offs, SIZE * SIZE, offs < SIZE * SIZE, red, green, blue, CHANNELS)


@triton.jit(do_not_specialize=["N"])
def recolour_kernel(
    views,
    scratch,
    table,
    out,
    N,
    mean_r,
    mean_g,
    mean_b,
    std_r,
    std_g,
    std_b,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each program writes one view to `out` `[N, SIZE, SIZE, OUT_CHANNELS]`, skipping the passes it did not draw.

    With a whole view per program, the contrast's mean and the blur need no extra launch.
    """
    area: tl.constexpr = SIZE * SIZE
    view = tl.program_id(0).to(tl.int64)
    views += view * (CHANNELS * area)
    scratch += view * (CHANNELS * area)
    out += view * (OUT_CHANNELS * area)
    params = table + N * _BOX_ROWS + view
    order = tl.load(params + N * _JITTER_ORDER).to(tl.int32)
    sigma = tl.load(params + N * _BLUR_SIGMA).to(tl.float32)
    grey = tl.load(params + N * _GREY) > 0
    solarize = tl.load(params + N * _SOLARIZE) > 0

    # The contrast needs the mean luma after the jitter steps that precede it.
    luma_sums = tl.full([BLOCK], 0, tl.float32)
    if order != 0:
        steps_before_contrast = 0
        while _jitter_operation(order, steps_before_contrast) != _CONTRAST:
            steps_before_contrast += 1
        for start in range(0, area, BLOCK):
            offs = start + tl.arange(0, BLOCK)
            r, g, b = _load_rgb(views + offs, area, offs < area, CHANNELS)
            r, g, b = _jitter(r, g, b, params, N, order, steps_before_contrast, 0.0, CHANNELS)
            luma_sums += tl.where(offs < area, _luma(r, g, b, CHANNELS), 0.0)
    mean_luma = tl.sum(luma_sums, 0) / area

    if sigma > 0:  # Recolour in place, then blur horizontally into `scratch`.
        for start in range(0, area, BLOCK):
            offs = start + tl.arange(0, BLOCK)
            r, g, b = _load_recoloured(views, offs, params, N, order, mean_luma, grey, area, CHANNELS)
            tl.debug_barrier()  # Threads may hold copies of a pixel, and all must read it before one overwrites it.
            _store_rgb(views + offs, area, offs < area, r, g, b, CHANNELS)
        tl.debug_barrier()
        for start in range(0, area, BLOCK):
            offs = start + tl.arange(0, BLOCK)
            r, g, b = _load_blurred(views, offs, offs % SIZE, 1, sigma, SIZE, CHANNELS)
            _store_rgb(scratch + offs, area, offs < area, r, g, b, CHANNELS)
        tl.debug_barrier()

    for start in range(0, area, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        if sigma > 0:
            r, g, b = _load_blurred(scratch, offs, offs // SIZE, SIZE, sigma, SIZE, CHANNELS)
        else:
            r, g, b = _load_recoloured(views, offs, params, N, order, mean_luma, grey, area, CHANNELS)
        if solarize:
            r = tl.minimum(r, 1 - r)
            g = tl.minimum(g, 1 - g)
            b = tl.minimum(b, 1 - b)
        r = (r - mean_r) / std_r
        g = (g - mean_g) / std_g
        b = (b - mean_b) / std_b
        _store_rgb(out + offs * OUT_CHANNELS, 1, offs < area, r, g, b, OUT_CHANNELS)


@triton.jit
def _filter_support(box, N, position, SIZE: tl.constexpr, BICUBIC: tl.constexpr):
    """Along one axis: the first source pixel, its distance and the pixel stride in filter units, and the tap count."""
    step = tl.load(box + 2 * N).to(tl.float32) / SIZE
    centre = tl.load(box).to(tl.float32) + step * (position + 0.5)
    scale = tl.maximum(tl.abs(step), 1.0)
    radius = 2 * scale if BICUBIC else scale
    first = tl.floor(centre - radius + 0.5)
    return first.to(tl.int32), (first + 0.5 - centre) / scale, 1 / scale, tl.ceil(2 * radius).to(tl.int32)


@triton.jit
def _filter_weight(distance, BICUBIC: tl.constexpr):
    distance = tl.abs(distance)
    if BICUBIC:
        to_edge = tl.maximum(2 - distance, 0.0)
        near = (1.5 * distance - 2.5) * distance * distance + 1
        weight = tl.where(distance < 1, near, -0.5 * (distance - 1) * to_edge * to_edge)
    else:
        weight = tl.maximum(1 - distance, 0.0)
    return weight


@triton.jit
def _load_recoloured(view, offs, params, N, order, mean_luma, grey, area: tl.constexpr, CHANNELS: tl.constexpr):
    """Loads pixels, and applies gamma, jitter and greyscale."""
    r, g, b = _load_rgb(view + offs, area, offs < area, CHANNELS)
    r, g, b = _jitter(r, g, b, params, N, order, tl.where(order != 0, 4, 0), mean_luma, CHANNELS)
    luma = _luma(r, g, b, CHANNELS)
    return tl.where(grey, luma, r), tl.where(grey, luma, g), tl.where(grey, luma, b)


@triton.jit
def _jitter(r, g, b, params, N, order, num_steps, mean_luma, CHANNELS: tl.constexpr):
    """Applies gamma, then the first `num_steps` jitter operations."""
    gamma = tl.load(params + N * _GAMMA).to(tl.float32)
    if gamma != 1:
        r = _pow(r, gamma)
        g = _pow(g, gamma)
        b = _pow(b, gamma)
    step = 0
    while step < num_steps:
        operation = _jitter_operation(order, step)
        factor = tl.load(params + operation * N).to(tl.float32)
        if operation <= _SATURATION:  # Brightness blends with black, contrast with the mean, saturation with the luma.
            other = tl.where(operation == _CONTRAST, mean_luma, _luma(r, g, b, CHANNELS))
            other = tl.where(operation == _BRIGHTNESS, 0.0, other) * (1 - factor)
            r = _clamp01(r * factor + other)
            g = _clamp01(g * factor + other)
            b = _clamp01(b * factor + other)
        else:  # The hue, in sixths of the colour wheel: red is 0, green 2 and blue 4.
            value = tl.maximum(tl.maximum(r, g), b)
            chroma = value - tl.minimum(tl.minimum(r, g), b)
            hue = tl.where(value == r, g - b, tl.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma))
            hue = hue / tl.maximum(chroma, 1e-30) + 6 * factor
            r = value - chroma * _hue_falloff(hue)
            g = value - chroma * _hue_falloff(hue - 2)
            b = value - chroma * _hue_falloff(hue - 4)
        step += 1
    return r, g, b


@triton.jit
def _jitter_operation(order, step):
    return (order >> (2 * step)) & 3


@triton.jit
def _load_blurred(view, offs, position, stride: tl.constexpr, sigma, SIZE: tl.constexpr, CHANNELS: tl.constexpr):
    """A 1-D Gaussian blur with reflect padding. `position` and `stride` are those of `offs` along the blurred axis."""
    radius = tl.minimum(tl.ceil(sigma * _BLUR_RADIUS_SIGMAS), SIZE - 1).to(tl.int32)
    red = tl.full(offs.shape, 0, tl.float32)
    green = red
    blue = red
    total_weight = 0.0
    tap = -radius
    while tap <= radius:
        weight = tl.exp(-0.5 * (tap / sigma) * (tap / sigma))
        reflected = SIZE - 1 - tl.abs(SIZE - 1 - tl.abs(position + tap))
        r, g, b = _load_rgb(view + offs + (reflected - position) * stride, SIZE * SIZE, offs < SIZE * SIZE, CHANNELS)
        red += weight * r
        green += weight * g
        blue += weight * b
        total_weight += weight
        tap += 1
    return red / total_weight, green / total_weight, blue / total_weight


@triton.jit
def _hue_falloff(hue):
    return _clamp01(tl.abs(hue - 6 * tl.floor(hue / 6 + 0.5)) - 1)


@triton.jit
def _pow(value, exponent):
    return tl.where(value > 0, tl.exp(exponent * tl.log(tl.maximum(value, 1e-30))), 0.0)


@triton.jit
def _clamp01(value):
    return tl.minimum(tl.maximum(value, 0.0), 1.0)


@triton.jit
def _luma(r, g, b, CHANNELS: tl.constexpr):
    return r if CHANNELS == 1 else r * _LUMA_R + g * _LUMA_G + b * _LUMA_B


@triton.jit
def _load_rgb(pointer, channel_stride: tl.constexpr, mask, CHANNELS: tl.constexpr):
    r = tl.load(pointer, mask, other=0).to(tl.float32)
    g = r if CHANNELS == 1 else tl.load(pointer + channel_stride, mask, other=0).to(tl.float32)
    b = r if CHANNELS == 1 else tl.load(pointer + 2 * channel_stride, mask, other=0).to(tl.float32)
    return r, g, b


@triton.jit
def _store_rgb(pointer, channel_stride: tl.constexpr, mask, r, g, b, CHANNELS: tl.constexpr):
    tl.store(pointer, r.to(pointer.dtype.element_ty), mask)
    if CHANNELS == 3:
        tl.store(pointer + channel_stride, g.to(pointer.dtype.element_ty), mask)
        tl.store(pointer + 2 * channel_stride, b.to(pointer.dtype.element_ty), mask)
