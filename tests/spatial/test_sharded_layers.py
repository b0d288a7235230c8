import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sharded_comparison import (
    REAL_EXCHANGERS,
    SCHEDULES,
    assert_near,
    compare_layer,
    strip_of,
    world_exchanger,
)
from torch import nn

from equipart.distributed import get_rank
from equipart.errors import InputError
from equipart.spatial import convert_layers, halo_exchanger, sum_gradients
from equipart.spatial.geometry import TooThin, Window, even_heights, make_plan

layouts = st.lists(st.integers(0, 9), min_size=1, max_size=3).map(tuple)


def fits(window, heights):
    try:
        make_plan(window, heights, 0)
    except TooThin:
        return False
    return True


@pytest.mark.slow
@settings(max_examples=120)
@given(layouts, st.integers(1, 5), st.integers(1, 4), st.integers(1, 3), st.integers(0, 5), st.data())
def test_any_convolution(ranks, heights, kernel, stride, dilation, padding, data):
    assume(fits(Window(kernel, stride, dilation, padding, padding), heights))
    groups = data.draw(st.sampled_from([1, 2]))
    bias = data.draw(st.booleans())
    layer = nn.Conv2d(4, 6, (kernel, 3), (stride, 2), (padding, 1), (dilation, 1), groups, bias)
    exchanger = data.draw(st.sampled_from(REAL_EXCHANGERS))
    for schedule in SCHEDULES:
        ranks(len(heights)).run(compare_layer, layer, heights, exchanger=exchanger, schedule=schedule)


@pytest.mark.slow
@settings(max_examples=60)
@given(layouts, st.integers(1, 5), st.integers(1, 4), st.integers(1, 2), st.integers(0, 2), st.booleans())
def test_any_max_pooling(ranks, heights, kernel, stride, dilation, padding, ceil_mode):
    assume(padding <= kernel // 2 and fits(Window(kernel, stride, dilation, padding, padding, ceil_mode), heights))
    layer = nn.MaxPool2d((kernel, 3), (stride, 2), (padding, 1), (dilation, 1), ceil_mode=ceil_mode)
    assume(layer(torch.zeros(1, 1, sum(heights), 7)).isfinite().all())  # A dilated window can miss a thin image.
    ranks(len(heights)).run(compare_layer, layer, heights)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("shards", [1, 2, 3])
@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 3, 4, padding="same"),
        nn.Conv2d(4, 3, (2, 3), padding="same", dilation=3),
        nn.Conv2d(4, 3, 3, padding="valid"),
        nn.Conv2d(4, 3, 5, 2, 2, padding_mode="reflect"),
        nn.Conv2d(4, 3, 3, 1, 2, 2, padding_mode="replicate"),
        nn.Conv2d(4, 3, 3, padding=1).requires_grad_(False),
        nn.MaxPool2d(3, 2, 1),
        nn.Sequential(nn.Conv2d(4, 5, 7, 2, 3, bias=False), nn.BatchNorm2d(5), nn.PReLU(5), nn.MaxPool2d(2)),
    ],
)
def test_layers_as_people_write_them(ranks, shards, layer):
    ranks(shards).run(compare_layer, layer)


@pytest.mark.parametrize("exchanger", REAL_EXCHANGERS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_empty_batch(ranks, exchanger, schedule):
    layers = nn.Sequential(nn.Conv2d(4, 3, 3, padding=1), nn.MaxPool2d(3, 2, 1))
    ranks(2).run(compare_layer, layers, exchanger=exchanger, schedule=schedule, batch_size=0)


@pytest.mark.parametrize("size", [1, 2, (3, 2), (None, 1)])
@pytest.mark.parametrize("heights", [(7,), (4, 3), (1, 0, 6)])
def test_average_pooling_gives_every_rank_the_whole_result(ranks, size, heights):
    def run():
        torch.manual_seed(0)
        images = torch.randn(2, 3, 7, 5, dtype=torch.float64, requires_grad=True)
        strip = strip_of(images.detach(), heights).requires_grad_()
        expected = nn.AdaptiveAvgPool2d(size)(images)
        output = convert_layers(nn.AdaptiveAvgPool2d(size), halo_exchanger())(strip)
        upstream = torch.randn(len(heights), *expected.shape, dtype=torch.float64)
        expected.backward(upstream.sum(0))
        output.backward(upstream[get_rank()])
        assert_near(output, expected)
        assert_near(strip.grad, strip_of(images.grad, heights))

    ranks(len(heights)).run(run)


def test_a_thin_shard_is_refused_on_every_rank_with_the_smallest_height_that_works(ranks):
    def run():
        layer = convert_layers(nn.Conv2d(4, 1, 7, padding=3), world_exchanger("send_recv"))
        for height in (4, 7):
            with pytest.raises(InputError, match=r"shard 1 is \d rows high.*smallest height that works.* is 8$"):
                layer(strip_of(torch.zeros(1, 4, height, 5), even_heights(height, 3)))
        compare_layer(nn.Conv2d(4, 1, 7, padding=3), even_heights(8, 3))

    ranks(3).run(run)


def test_strips_that_do_not_belong_together_are_refused(ranks):
    def run():
        layer = convert_layers(nn.Conv2d(1, 1, 3), halo_exchanger())
        with pytest.raises(ValueError, match="may differ only in height"):
            layer(torch.zeros(1, 1, 4, 5 + get_rank()))
        with pytest.raises(ValueError, match="is 4 rows high"):
            layer(torch.zeros(1, 1, 4, 5), heights=[5, 5])

    ranks(2).run(run)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.GroupNorm(1, 4), "no sharded form of GroupNorm"),
        (nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"), "circular"),
        (nn.Conv2d(4, 4, 3, padding=2, padding_mode="reflect"), "half the window"),
        (nn.MaxPool2d(2, return_indices=True), "return_indices"),
    ],
)
def test_a_layer_that_would_go_wrong_is_refused_and_nothing_changes(layer, reason):
    layers = nn.Sequential(nn.Conv2d(4, 4, 3), layer)
    with pytest.raises(InputError, match=f"Sequential.1: .*{reason}"):
        convert_layers(layers, halo_exchanger())
    assert type(layers) is nn.Sequential and type(layers[0]) is nn.Conv2d


def test_sixteen_bit_gradients_are_summed_in_float32(ranks):
    def run(in_fp32):
        layer = nn.Linear(1, 3, bias=False).bfloat16()
        # 256 + 1 rounds back to 256. Whatever the order of the sum, one of the three elements adds a 1 to 256 first.
        layer.weight.grad = torch.tensor([[256.0], [1.0], [1.0]]).roll(get_rank(), 0).bfloat16()
        sum_gradients(layer, in_fp32=in_fp32)
        return layer.weight.grad.flatten().tolist()

    assert ranks(3).run(run, True) == [[258] * 3] * 3
    assert 256 in ranks(3).run(run, False)[0]
