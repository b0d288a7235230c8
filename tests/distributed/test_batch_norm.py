import copy
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch import nn

from equipart.distributed import RankFailure, all_reduce, barrier, convert_batch_norm, get_rank, new_group
from equipart.distributed.batch_norm import layers
from equipart.distributed.batch_norm.eager import CudaBatchNorm
from simulated_device.operators import CUDA_ONLY

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def close(actual, expected, tolerance):
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


def compare_with_one_process(
    sizes, shape, *, device="cpu", dtype=torch.float64, layout=None, group=None, backend=None, **options
):
    """Two training steps and one in eval mode, against torch's layer on the whole batch in float64."""
    torch.manual_seed(0)
    kind = {1: nn.BatchNorm1d, 2: nn.BatchNorm1d, 3: nn.BatchNorm2d, 4: nn.BatchNorm3d}[len(shape)]
    whole = kind(shape[0], **options).to(device, torch.float64)
    for parameter in whole.parameters():
        nn.init.normal_(parameter)
    ours = copy.deepcopy(whole).to(torch.promote_types(dtype, torch.float32))
    ours = copy.deepcopy(convert_batch_norm(ours, group))
    if backend:
        torch.compiler.reset()
        ours.forward = torch.compile(ours.forward, backend=backend, fullgraph=True, dynamic=False)
    tolerance = {torch.float64: 1e-11, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}[dtype]
    rank = get_rank(group)
    rows = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
    for training in (True, True, False):
        batch = (torch.randn(sum(sizes), *shape, device=device) * 2 + 3).to(dtype).double().requires_grad_()
        upstream = torch.randn_like(batch).to(dtype).double()
        local = batch.detach()[rows].to(dtype, memory_format=layout or torch.contiguous_format).requires_grad_()
        expected = whole.train(training)(batch)
        output = ours.train(training)(local)
        expected.backward(upstream)
        output.backward(upstream[rows].to(dtype))
        assert output.dtype == dtype and output.is_contiguous(memory_format=layout or torch.contiguous_format)
        close(output, expected[rows], tolerance)
        close(local.grad, batch.grad[rows], tolerance)
    for parameter, expected in zip(ours.parameters(), whole.parameters(), strict=True):
        all_reduce(parameter.grad, group=group)
        close(parameter.grad, expected.grad, tolerance)
    assert list(ours.state_dict()) == list(whole.state_dict())
    for buffer, expected in zip(ours.buffers(), whole.buffers(), strict=True):
        close(buffer, expected, min(tolerance, 1e-4))


@pytest.mark.slow
@devices
@pytest.mark.parametrize("sizes", [(4,), (3, 2), (3, 1, 0), (0, 1, 1)])
@pytest.mark.parametrize("shape", [(5,), (3, 4), (3, 4, 2), (3, 1, 1), (2, 2, 3, 2)])
def test_equals_one_process(ranks, device, sizes, shape):
    ranks(len(sizes)).run(compare_with_one_process, sizes, shape, device=device)


@devices
@pytest.mark.parametrize("options", [{"affine": False}, {"momentum": None}, {"track_running_stats": False}])
def test_layer_options(ranks, device, options):
    ranks(3).run(compare_with_one_process, (3, 0, 2), (3, 4, 2), device=device, **options)


@pytest.mark.slow
@devices
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("channels_last", [False, True])
def test_types_and_layouts(ranks, device, dtype, channels_last):
    def run(sizes):
        layout = torch.channels_last if channels_last else None
        compare_with_one_process(sizes, (8, 5, 3), device=device, dtype=dtype, layout=layout)
        compare_with_one_process(sizes, (8,), device=device, dtype=dtype)

    ranks(2).run(run, (7, 4))
    ranks(2).run(run, (0, 9))


def test_statistics_too_large_for_shared_memory(ranks):
    ranks(2).run(compare_with_one_process, (3, 2), (10_000,))


def test_the_groups_timeout_holds_in_shared_memory(ranks):
    def run():
        barrier()  # The short timeout also applies to creating the group.
        group = new_group(timeout=timedelta(seconds=1.5))
        layer = convert_batch_norm(nn.BatchNorm1d(2), group)
        layer(torch.ones(2, 2))
        if get_rank() == 0:
            with pytest.raises(RankFailure, match=r"rank 1 did not answer for 1\.5 s"):
                layer(torch.ones(2, 2))
        barrier()

    ranks(2).run(run)


def test_subgroup(ranks):
    def run():
        group = new_group([1, 2])
        if get_rank() > 0:
            compare_with_one_process((1, 3), (3, 2, 2), group=group)

    ranks(3).run(run)


def test_groups_are_consecutive_ranks(ranks):
    def run(size):
        layer = convert_batch_norm(nn.BatchNorm1d(1, momentum=1), layers.batch_norm_group(size))
        layer(torch.full((2, 1), 2.0 * get_rank()))
        return layer.running_mean.item()

    assert [ranks(3).run(run, size) for size in (1, 2, 8)] == [[0, 2, 4], [1, 1, 4], [2, 2, 2]]


def test_a_large_mean_does_not_cancel_the_variance(ranks):
    def run():
        rows = torch.tensor([[10_000.0], [10_002.0]]) + 4 * get_rank()
        return convert_batch_norm(nn.BatchNorm1d(1))(rows).detach()

    close(torch.cat(ranks(2).run(run)).flatten(), torch.tensor([-3, -1, 1, 3]) / 5**0.5, 1e-3)


@devices
@pytest.mark.parametrize("rows", [0, 1])
def test_fewer_than_two_values_leave_the_running_statistics(ranks, device, rows):
    def run():
        layer = convert_batch_norm(nn.BatchNorm1d(2, device=device))
        batch = torch.full((rows if get_rank() else 0, 2), 3.0, device=device, requires_grad=True)
        layer(batch).sum().backward()
        assert batch.grad.isfinite().all() and layer.weight.grad.isfinite().all()
        return layer.running_mean.tolist(), layer.running_var.tolist()

    assert ranks(2).run(run) == [([0, 0], [1, 1])] * 2


def test_autocast(ranks):
    def run():
        torch.manual_seed(0)
        whole = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
        ours = convert_batch_norm(copy.deepcopy(whole))
        images = torch.randn(4, 3, 6, 6)
        with torch.autocast("cpu", torch.bfloat16):
            output = ours(images.chunk(2)[get_rank()])
            expected = whole(images).chunk(2)[get_rank()]
        assert output.dtype == torch.bfloat16 and ours[1].running_var.dtype == torch.float32
        close(output, expected, 2e-2)
        close(ours[1].running_var, whole[1].running_var, 1e-5)

    ranks(2).run(run)


@pytest.mark.slow
@devices
@pytest.mark.parametrize(
    ("sizes", "shape", "options"),
    [
        ((3, 2), (5,), {"affine": False}),
        ((0, 5), (3, 4, 2), {}),
        ((7, 4), (8, 5, 3), {"dtype": torch.bfloat16, "layout": torch.channels_last}),
    ],
)
def test_compiled_equals_one_process(ranks, device, sizes, shape, options):
    backend = "inductor" if device == "cuda" else "aot_eager"
    ranks(2).run(compare_with_one_process, sizes, shape, device=device, backend=backend, **options)


@pytest.mark.slow
def test_compiled_in_a_subgroup(ranks):
    def run():
        group = new_group([1, 2])
        if get_rank() > 0:
            compare_with_one_process((1, 3), (3, 2, 2), group=group, backend="aot_eager")

    ranks(3).run(run)


@pytest.mark.slow
def test_a_compiled_rank_and_an_eager_device_exchange_the_same_values(ranks):
    def run():
        if get_rank() == 0:
            compare_with_one_process((3, 2), (3, 4, 2), backend="aot_eager")
        else:
            with mock.patch.object(layers, "CpuBatchNorm", CudaBatchNorm), mock.patch.multiple(torch, **CUDA_ONLY):
                compare_with_one_process((3, 2), (3, 4, 2))

    ranks(2).run(run)


@pytest.mark.slow
def test_a_subclass_does_not_break_the_graph(ranks):
    timm_layers = pytest.importorskip("timm.layers")

    def run():
        torch.manual_seed(0)
        eager = convert_batch_norm(nn.Sequential(nn.Conv2d(3, 4, 1), timm_layers.BatchNormAct2d(4)))
        compiled = copy.deepcopy(eager)
        compiled.compile(backend="eager", fullgraph=True)
        images = torch.randn(2 + get_rank(), 3, 2, 2)
        close(compiled(images), eager(images), 1e-5)
        close(compiled[1].running_var, eager[1].running_var, 1e-5)

    ranks(2).run(run)


def test_one_process_keeps_torchs_layer():
    assert type(convert_batch_norm(nn.BatchNorm2d(3))) is nn.BatchNorm2d


def test_a_subclass_keeps_its_own_forward_method(ranks):
    class WithActivation(nn.BatchNorm1d):
        def forward(self, rows):
            return super().forward(rows).relu()

    def run():
        torch.manual_seed(0)
        whole = WithActivation(3).double()
        batch = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
        ours = copy.deepcopy(convert_batch_norm(convert_batch_norm(copy.deepcopy(whole))))
        local = batch.detach().chunk(2)[get_rank()].requires_grad_()
        output = ours(local)
        expected = whole(batch)
        for result in (output, expected):
            result.sum().backward()
        assert isinstance(ours, WithActivation)
        close(output, expected.chunk(2)[get_rank()], 1e-12)
        close(local.grad, batch.grad.chunk(2)[get_rank()], 1e-12)
        close(ours.running_var, whole.running_var, 1e-12)

    ranks(2).run(run)
