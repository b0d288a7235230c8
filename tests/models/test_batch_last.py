"""The small network's layout for a CPU gives the sums of torch's layers."""

import copy
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from equipart.distributed import all_reduce, convert_batch_norm, get_rank
from equipart.models.tiny import BatchLastNet, TinyNet, use_batch_last
from small_runs import logged, small_run, write_patterns


def compare_with_plain_layers(shards, height, width, **options):
    """Returns whether this rank took the layout."""
    torch.manual_seed(0)
    plain = TinyNet(3, [4, 6], [1, 2], **options).to(torch.float64, memory_format=torch.channels_last)
    ours = convert_batch_norm(copy.deepcopy(plain))
    ours.__class__ = BatchLastNet
    images = torch.randn(sum(shards), 3, height, width, dtype=torch.float64)
    expected = plain(images)
    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    with mock.patch.object(F, "conv3d", wraps=F.conv3d) as conv3d:
        features = ours(images.split(shards)[get_rank()])
    features.backward(upstream.split(shards)[get_rank()])

    torch.testing.assert_close(features, expected.split(shards)[get_rank()], atol=1e-11, rtol=0)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-11, rtol=0)
    for weight, twin in zip(ours.parameters(), plain.parameters(), strict=True):
        if weight.requires_grad:
            gradient = weight.grad.contiguous()
            all_reduce(gradient)
            torch.testing.assert_close(gradient, twin.grad, atol=1e-10, rtol=0)
    return conv3d.called


@pytest.mark.parametrize(("height", "width", "grid"), [(6, 6, 1), (5, 9, 2), (3, 2, 3)])
@pytest.mark.parametrize("fixed_stem", [False, True])
def test_it_equals_the_plain_layers(height, width, grid, fixed_stem):
    assert compare_with_plain_layers([51], height, width, grid=grid, fixed_stem=fixed_stem)


def test_ranks_may_differ_in_their_layout(ranks):
    assert ranks(3).run(compare_with_plain_layers, [32, 37, 0], 5, 5) == [True, False, False]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_network_that_was_changed_or_hooked_keeps_its_layers():
    networks = torch.nn.ModuleList(TinyNet(3) for _ in range(3))
    networks[1][-2] = torch.nn.Identity()
    networks[2][0].register_forward_hook(print)
    with mock.patch.object(torch.backends.cpu, "get_cpu_capability", return_value="AVX512"):
        use_batch_last(networks, torch.device("cpu"), torch.float32)
    assert [type(network) for network in networks] == [BatchLastNet, TinyNet, TinyNet]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_run_takes_it_only_with_avx512_and_learns_the_same(tmp_path):
    write_patterns(tmp_path)
    for name in ("AVX2", "AVX512"):
        with (
            mock.patch.object(torch.backends.cpu, "get_cpu_capability", return_value=name),
            mock.patch.object(F, "conv3d", wraps=F.conv3d) as conv3d,
        ):
            options = "train.batch_size=32", "train.epochs=2", "train.precision=fp32"
            small_run(tmp_path, tmp_path / name, *options, method="byol")
        assert conv3d.called == (name == "AVX512")
    assert logged(tmp_path / "AVX512") == pytest.approx(logged(tmp_path / "AVX2"), abs=1e-3)
