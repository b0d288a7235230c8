import copy

import pytest
import torch
from sharded_comparison import (
    REAL_EXCHANGERS,
    SCHEDULES,
    assert_near,
    compare_parameters,
    compare_strips,
    randomized,
    strip_of,
    world_exchanger,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchvision.models import resnet50
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet
from torchvision.ops import FrozenBatchNorm2d

from equipart.distributed import all_reduce, destroy_process_group, get_rank, get_world_size, new_group, share
from equipart.errors import InputError
from equipart.spatial import SpatialBottleneck, convert_network, halo_exchanger, spatial_groups, sum_gradients
from equipart.spatial.geometry import even_heights
from fresh_ranks import as_separate_hosts, results, run_fresh

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def block_pair(exchanger, *, stride=1, dilation=1, norm=nn.BatchNorm2d, device="cpu", **options):
    """torchvision's block and ours, in float64 with the same weights."""

    def arguments():
        shortcut = nn.Sequential(nn.Conv2d(16, 16, 1, stride, bias=False), norm(16)) if stride > 1 else None
        return 16, 4, stride, shortcut, 1, 64, dilation, norm

    torch.manual_seed(0)
    whole = randomized(Bottleneck(*arguments()))
    sharded = SpatialBottleneck(*arguments(), exchanger=exchanger, **options).double()
    sharded.load_state_dict(whole.state_dict())
    return whole.to(device), sharded.to(device)


def block_images(device="cpu"):
    return torch.randn(2, 16, 23, 10, dtype=torch.float64, device=device)


class Narrow(ResNet):
    """torchvision's ResNet with a sixteenth of the channels after the stem."""

    def _make_layer(self, block, planes, *args, **kwargs):
        return super()._make_layer(block, planes // 16, *args, **kwargs)


def narrow_resnet(block, *, small_stem=False, **options):
    torch.manual_seed(0)
    network = Narrow(block, [1, 2, 1, 1], num_classes=1, **options)
    network.fc = nn.Identity() if small_stem else nn.Linear(32 * block.expansion, 5)
    if small_stem:
        network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        network.maxpool = nn.Identity()
    return randomized(network)


def compare_network(whole, sizes, exchanger="send_recv", schedule="overlap", device="cpu"):
    """One step in which the network runs once for each image height in `sizes`."""
    whole = whole.to(device)
    sharded = copy.deepcopy(convert_network(copy.deepcopy(whole), world_exchanger(exchanger), schedule=schedule))
    torch.manual_seed(1)
    images = [torch.randn(3, 3, height, 20, dtype=torch.float64, device=device) for height in sizes]
    outcomes = []
    for network in (whole, sharded):
        inputs = [batch.clone().requires_grad_() for batch in images]
        features = torch.cat([network(batch) for batch in inputs])
        features.sin().sum().div(1 if network is whole else get_world_size()).backward()
        outcomes.append((features, torch.cat([batch.grad.flatten() for batch in inputs])))
    (expected, expected_gradient), (features, gradient) = outcomes
    sum_gradients(sharded)
    all_reduce(gradient)
    assert_near(features, expected, what="the features")
    assert_near(gradient, expected_gradient, what="the images' gradient")
    compare_parameters(sharded, whole)


@pytest.mark.slow
@devices
@pytest.mark.parametrize("shards", [1, 2, 3])
@pytest.mark.parametrize("exchanger", REAL_EXCHANGERS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_bottleneck_equals_torchvisions(ranks, device, shards, exchanger, schedule):
    def run():
        for options in ({}, {"stride": 2}, {"dilation": 2}, {"stride": 2, "norm": FrozenBatchNorm2d}):
            whole, sharded = block_pair(world_exchanger(exchanger), schedule=schedule, device=device, **options)
            compare_strips(whole, block_images(device), sharded)

    ranks(shards).run(run)


@pytest.mark.slow
@devices
@pytest.mark.parametrize("shards", [1, 2, 3])
@pytest.mark.parametrize("exchanger", REAL_EXCHANGERS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_resnet_equals_torchvisions(ranks, device, shards, exchanger, schedule):
    ranks(shards).run(lambda: compare_network(narrow_resnet(Bottleneck), [101], exchanger, schedule, device))


@pytest.mark.parametrize("shards", [2, 3])
def test_small_images_of_several_sizes_leave_some_strips_empty(ranks, shards):
    ranks(shards).run(lambda: compare_network(narrow_resnet(BasicBlock, small_stem=True), [8, 19, 7]))


def test_dilated_resnet_in_eval_mode(ranks):
    dilated = {"replace_stride_with_dilation": [False, True, True]}
    ranks(2).run(lambda: compare_network(narrow_resnet(Bottleneck, **dilated).eval(), [70]))


def test_a_sequential_network(ranks):
    layers = nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(True), nn.AdaptiveAvgPool2d(2)
    head = nn.Flatten(), nn.Linear(16, 5, bias=False), nn.BatchNorm1d(5)
    ranks(3).run(compare_network, randomized(nn.Sequential(*layers, *head)), [8, 13])


@devices
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.float16, 0.05), (torch.bfloat16, 0.2)])
@pytest.mark.parametrize("autocast", [False, True])
def test_lower_precision_and_channels_last(ranks, device, schedule, dtype, tolerance, autocast):
    def run():
        whole, sharded = block_pair(world_exchanger("peer_memory"), schedule=schedule, device=device)
        whole.relu = nn.SiLU()  # Rounding flips ReLUs, which would hide a wrong halo's error.
        sharded.relu = nn.SiLU()
        stored = torch.float32 if autocast else dtype
        images = block_images(device).contiguous(memory_format=torch.channels_last)
        with torch.autocast(device, dtype, enabled=autocast and dtype != torch.float32):
            sharded.to(stored, memory_format=torch.channels_last)
            output = compare_strips(whole, images, sharded, tolerance=tolerance, dtype=stored)
        assert output.dtype == dtype and output.is_contiguous(memory_format=torch.channels_last)

    ranks(2).run(run)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_explicit_nhwc(ranks, schedule):
    def run():
        whole, sharded = block_pair(halo_exchanger(), stride=2, schedule=schedule, explicit_nhwc=True)
        images = block_images().requires_grad_()
        heights = even_heights(23, 2)
        strip = strip_of(images.detach(), heights).permute(0, 2, 3, 1).contiguous().requires_grad_()
        expected = whole(images)
        output = sharded(strip)
        for result in (expected, output):
            result.square().sum().backward()
        assert output.is_contiguous()
        assert_near(output, strip_of(expected, sharded.output_heights(heights)).permute(0, 2, 3, 1))
        assert_near(strip.grad, strip_of(images.grad, heights).permute(0, 2, 3, 1))

    ranks(2).run(run)


@pytest.mark.parametrize("exchanger", REAL_EXCHANGERS)
def test_a_chain_that_leaves_out_rank_0(ranks, exchanger):
    def run():
        group = new_group([1, 2])
        if get_rank() > 0:
            whole, sharded = block_pair(halo_exchanger(exchanger, group), stride=2, batch_norm_group=group)
            compare_strips(whole, block_images(), sharded)

    ranks(3).run(run)


@pytest.mark.parametrize("batch_size", [3, 1])
def test_ddp_over_spatial_and_data_ranks_gives_the_gradient_of_one_process(ranks, batch_size):
    def run():
        spatial, data = spatial_groups(2)
        whole = nn.Sequential(narrow_resnet(BasicBlock, small_stem=True), nn.Linear(32, 3).double())
        sharded = copy.deepcopy(whole)
        convert_network(sharded[0], halo_exchanger("send_recv", spatial))
        parallel = DistributedDataParallel(sharded, broadcast_buffers=False)
        images = torch.randn(batch_size, 3, 21, 20, dtype=torch.float64)
        whole(images).sin().sum().div(batch_size).backward()
        local = images[share(batch_size, get_rank(data), 2)]  # With one image, the second spatial group has none.
        parallel(local).sin().sum().mul(get_world_size(data) / batch_size).backward()
        compare_parameters(sharded, whole)
        return get_rank(spatial), get_rank(data)

    assert ranks(4).run(run) == [(0, 0), (1, 0), (0, 1), (1, 1)]


@pytest.mark.slow
def test_two_shards_of_resnet50_each_keep_about_half_of_the_activations(ranks):
    def kept(network):
        storages = {}
        weights = {tensor.untyped_storage().data_ptr() for tensor in network.state_dict().values()}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
            network(torch.zeros(1, 3, 1024, 32))  # The ratio does not depend on the width.
        return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)

    def run():
        network = resnet50()
        whole = kept(network)
        return [kept(convert_network(network, halo_exchanger(), schedule=name)) / whole for name in SCHEDULES]

    assert all(0.5 <= ratio <= 0.6 for ratios in ranks(2).run(run) for ratio in ratios)


def test_the_message_for_a_thin_image_gives_a_height_that_works_for_the_whole_network(ranks):
    def run():
        network = convert_network(narrow_resnet(BasicBlock), halo_exchanger())
        with pytest.raises(InputError, match="smallest height that works") as refusal:
            network(torch.zeros(2, 3, 40, 8, dtype=torch.float64))
        smallest = int(str(refusal.value).split()[-1])
        assert network.bn1.num_batches_tracked == 0
        for height in range(40, smallest):
            with pytest.raises(InputError):
                network.output_heights(even_heights(height, 3))
        compare_network(narrow_resnet(BasicBlock), [smallest])

    ranks(3).run(run)


def test_shards_must_divide_the_ranks(ranks):
    def run():
        with pytest.raises(InputError, match="2 ranks cannot share each image when the job has 3"):
            spatial_groups(2)

    ranks(3).run(run)
    assert spatial_groups(1) == (None, None)


@pytest.mark.parametrize("network", [nn.Linear(2, 2), nn.Sequential(nn.Conv2d(1, 1, 1))])
def test_other_networks_are_refused(network):
    with pytest.raises(InputError):
        convert_network(network, halo_exchanger())


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_block_is_captured_in_a_cuda_graph(ranks, schedule):
    def run():
        exchanger = world_exchanger("peer_memory")
        heights = even_heights(23, 2)
        whole, sharded = block_pair(exchanger, schedule=schedule, norm=FrozenBatchNorm2d, device="cuda")
        sample = strip_of(block_images("cuda"), heights).clone().requires_grad_()
        graphed = torch.cuda.make_graphed_callables(sharded, (sample,))
        for _ in range(3):
            whole.zero_grad()
            graphed.zero_grad()
            compare_strips(whole, block_images("cuda"), graphed)

    ranks(2).run(run)


@pytest.mark.gpu
def test_resnet_over_nccl_never_makes_the_host_wait():
    def run():
        torch.distributed.init_process_group("nccl")
        for exchanger in REAL_EXCHANGERS:
            for schedule in SCHEDULES:
                compare_network(narrow_resnet(BasicBlock), [70], exchanger, schedule, "cuda")
        network = convert_network(narrow_resnet(BasicBlock).cuda(), world_exchanger("send_recv"))
        images = torch.randn(2, 3, 70, 20, dtype=torch.float64, device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        network(images).sum().backward()
        torch.cuda.set_sync_debug_mode("default")
        destroy_process_group()

    results(run_fresh(run, 2, variables=as_separate_hosts(2)))


@pytest.mark.gpu
def test_a_block_that_trains_its_batch_norm_is_captured_over_nccl():
    def run():
        torch.distributed.init_process_group("nccl")
        for exchanger in REAL_EXCHANGERS:
            whole, sharded = block_pair(world_exchanger(exchanger), device="cuda")
            sample = strip_of(block_images("cuda"), even_heights(23, 2)).clone().requires_grad_()
            graphed = torch.cuda.make_graphed_callables(sharded, (sample,))
            graphed.load_state_dict(whole.state_dict())  # Capturing has moved the running statistics.
            compare_strips(whole, block_images("cuda"), graphed)

    results(run_fresh(run, 2, variables=as_separate_hosts(2)))
