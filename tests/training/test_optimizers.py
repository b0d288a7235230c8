import pytest
import torch

from equipart.training.lars import LARS
from equipart.training.timeline import Timeline


@pytest.mark.parametrize("clip", [False, True])
def test_lars_equals_its_definition(clip):
    torch.manual_seed(0)
    weights = [torch.randn(4, 3).double(), torch.zeros(5).double(), torch.randn(2).double()]
    expected, velocities = [weight.clone() for weight in weights], [torch.zeros_like(weight) for weight in weights]
    groups = [{"params": weights[:2], "weight_decay": 0.1}, {"params": weights[2:], "adapt": False}]
    optimizer = LARS([group | {"lr": 0.01} for group in groups], momentum=0.9, trust=0.02, clip=clip)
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


def test_the_rate_rises_in_a_line_and_falls_along_a_cosine():
    timeline = Timeline(num_images=40, batch_size=10, epochs=11, drop_last=True)
    rates = [timeline.cosine(step, 1.0, 0.2, warmup_epochs=1) for step in range(timeline.steps)]
    assert rates[:5] == [0.25, 0.5, 0.75, 1.0, 1.0]
    assert rates[24] == pytest.approx(0.6)
    assert rates[-1] == pytest.approx(0.2, abs=0.002)


@pytest.mark.parametrize(("images", "drop_last", "steps"), [(10, True, 2), (10, False, 3), (9, False, 2)])
def test_steps_per_epoch(images, drop_last, steps):
    assert Timeline(images, batch_size=4, epochs=1, drop_last=drop_last).steps_per_epoch == steps
