import pytest
import torch

from equipart.training.optim.lars import LARS
from equipart.training.optim.local_weights import LocalWeights
from equipart.training.optim.muon import Muon, orthogonalize
from equipart.training.optim.schedules import Schedule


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
    values = left.T @ orthogonalize(1000 * matrix) @ right.T
    torch.testing.assert_close(values, values.diagonal().diag())
    assert values.diagonal().min() > 0.65 and values.diagonal().max() < 1.25


def test_muon_equals_its_definition_leaves_the_rest_to_adamw_and_can_skip():
    torch.manual_seed(0)
    kernel, bias = torch.randn(4, 3, 2, 2).double().to(memory_format=torch.channels_last), torch.randn(4).double()
    expected, velocity, twin = kernel.clone(), torch.zeros_like(kernel), bias.clone()
    options = {"lr": 0.01, "weight_decay": 0.1}
    optimizer = Muon(
        [{"params": [kernel], "matrix": True} | options, {"params": [bias]} | options], LocalWeights([]), momentum=0.9
    )
    adamw = torch.optim.AdamW([twin], **options)
    for is_finite in (False, True, True, False, True):
        gradient = torch.randn_like(kernel) if is_finite else torch.full_like(kernel, torch.nan)
        kernel.grad, bias.grad, twin.grad = gradient.clone(), gradient[:, 0, 0, 0].clone(), gradient[:, 0, 0, 0].clone()
        optimizer.found_inf = torch.tensor(float(not is_finite))
        optimizer.step()
        if is_finite:
            adamw.step()
            velocity = 0.9 * velocity + 0.1 * gradient
            direction = orthogonalize((0.1 * gradient + 0.9 * velocity).reshape(4, 12)).reshape(kernel.shape)
            expected = expected * (1 - 0.01 * 0.1) - 0.01 * 0.2 * 12**0.5 * direction
    torch.testing.assert_close([kernel, bias], [expected, twin])


def test_the_rate_rises_in_a_line_and_falls_along_a_cosine():
    schedule = Schedule(num_images=40, batch_size=10, epochs=11, drop_last=True)
    rates = [schedule.value(step, 1.0, 0.2, warmup_epochs=1) for step in range(schedule.steps)]
    assert rates[:5] == [0.25, 0.5, 0.75, 1.0, 1.0]
    assert rates[24] == pytest.approx(0.6)
    assert rates[-1] == pytest.approx(0.2, abs=0.002)


@pytest.mark.parametrize(("images", "drop_last", "steps"), [(10, True, 2), (10, False, 3), (9, False, 2)])
def test_steps_per_epoch(images, drop_last, steps):
    assert Schedule(images, batch_size=4, epochs=1, drop_last=drop_last).steps_per_epoch == steps
