from unittest import mock

import pytest
import torch

from equipart.training.optim import muon
from equipart.training.optim.lars import LARS
from equipart.training.optim.local_weights import LocalWeights
from equipart.training.optim.muon import Muon, orthogonalize
from equipart.training.optim.schedules import Schedule
from small_runs import small_run, write_patterns


@pytest.mark.parametrize("clip", [False, True])
def test_lars_equals_its_definition(clip):
    torch.manual_seed(0)
    weights = [torch.randn(4, 3).double(), torch.zeros(5).double(), torch.randn(2).double()]
    expected, velocities = [weight.clone() for weight in weights], [torch.zeros_like(weight) for weight in weights]
    groups = [{"params": weights[:2], "weight_decay": 0.1}, {"params": weights[2:], "adapt": False}]
    optimizer = LARS([group | {"lr": 0.01} for group in groups], LocalWeights([]), momentum=0.9, trust=0.02, clip=clip)
    for scale in (0.1, 10, 1):
        for number, (weight, plain, velocity) in enumerate(zip(weights, expected, velocities, strict=True)):
            weight.grad = scale * torch.randn_like(weight)
            gradient = weight.grad.clone()
            if number < 2 and plain.norm() > 0:
                ratio = 0.02 * plain.norm() / (gradient.norm() + 0.1 * plain.norm() + 1e-8)
                gradient = (gradient + 0.1 * plain) * (min(ratio / 0.01, 1) if clip else ratio)
            plain -= 0.01 * velocity.mul_(0.9).add_(gradient)
        optimizer.step()
    torch.testing.assert_close(weights, expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_orthogonalizing_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    matrix = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalize(1000 * matrix[None])[0] @ right.T
    torch.testing.assert_close(values, values.diagonal().diag())
    assert values.diagonal().min() > 0.65 and values.diagonal().max() < 1.25


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-12), (torch.bfloat16, 1e-3)])
def test_muon_equals_its_definition_leaves_the_rest_to_adamw_and_can_skip(monkeypatch, dtype, tolerance):
    """Three weights have one shape as matrices, in two layouts, and only two of them fit a batch."""
    monkeypatch.setattr(muon, "_BATCH_ELEMENTS", 100)
    torch.manual_seed(0)
    weights = [torch.randn(shape).double() for shape in [(4, 3, 2, 2), (9, 2), (4, 12), (4, 3, 2, 2)]]
    weights[0] = weights[0].to(memory_format=torch.channels_last)
    expected, velocities = [weight.clone() for weight in weights], [torch.zeros_like(weight) for weight in weights]
    bias = torch.randn(4).double()
    twin = bias.clone()
    options = {"lr": 0.01, "weight_decay": 0.1}
    groups = [{"params": weights, "matrix": True} | options, {"params": [bias]} | options]
    optimizer = Muon(groups, LocalWeights([]), momentum=0.9, dtype=dtype)
    adamw = torch.optim.AdamW([twin], **options)
    for is_finite in (False, True, True, False, True):
        for weight in [*weights, bias]:
            weight.grad = torch.randn_like(weight) * (1 if is_finite else torch.nan)
        if is_finite:
            twin.grad = bias.grad.clone()
            adamw.step()
            for weight, plain, velocity in zip(weights, expected, velocities, strict=True):
                velocity.mul_(0.9).add_(0.1 * weight.grad)
                matrix = (0.1 * weight.grad + 0.9 * velocity).flatten(1)
                direction = orthogonalize(matrix[None]).view(plain.shape)
                plain.mul_(1 - 0.01 * 0.1).sub_(0.01 * 0.2 * max(matrix.shape) ** 0.5 * direction)
        optimizer.found_inf = torch.tensor(float(not is_finite))
        optimizer.step()
    torch.testing.assert_close(weights, expected, atol=tolerance, rtol=0)
    torch.testing.assert_close([optimizer.state[weight]["momentum_buffer"] for weight in weights], velocities)
    torch.testing.assert_close(bias, twin)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float32)])
def test_muon_multiplies_in_bf16_only_where_the_run_does(tmp_path, precision, dtype):
    options = "optim.name=muon", f"train.precision={precision}", "train.epochs=1"
    with mock.patch.object(torch, "baddbmm", wraps=torch.baddbmm) as baddbmm:
        small_run(write_patterns(tmp_path, 26), tmp_path / "run", *options)
    assert {call.args[0].dtype for call in baddbmm.call_args_list} == {dtype}


def test_the_rate_rises_in_a_line_and_falls_along_a_cosine():
    schedule = Schedule(num_images=40, batch_size=10, epochs=11, drop_last=True)
    rates = [schedule.value(step, 1.0, 0.2, warmup_epochs=1) for step in range(schedule.steps)]
    assert rates[:5] == [0.25, 0.5, 0.75, 1.0, 1.0]
    assert rates[24] == pytest.approx(0.6)
    assert rates[-1] == pytest.approx(0.2, abs=0.002)


@pytest.mark.parametrize(("images", "drop_last", "steps"), [(10, True, 2), (10, False, 3), (9, False, 2)])
def test_steps_per_epoch(images, drop_last, steps):
    assert Schedule(images, batch_size=4, epochs=1, drop_last=drop_last).steps_per_epoch == steps
