"""`lr_multipliers`/`rate_factors` and `ema_update`/`follow`: either name can be overridden, and either called."""

import pytest
import torch

from equipart.methods import DINO, Method, ProPos, Setup, SwAV, Teacher
from equipart.models import Head, Network, build_encoder
from small_runs import logged, small_run, write_patterns

SETUP = Setup(num_images=64, batch_size=16, epochs=10, clusters=3, large_views=2)


def doubled(multipliers):
    return {module: 2 * multiplier for module, multiplier in multipliers.items()}


class DoublesRateFactors(ProPos):
    def rate_factors(self):
        return doubled(super().rate_factors())


class DoublesLrMultipliers(ProPos):
    def lr_multipliers(self):
        return doubled(super().lr_multipliers())


class DoublesUnderBothNames(DoublesLrMultipliers):
    def rate_factors(self):
        return doubled(super().rate_factors())


class DoublingMixin:
    def rate_factors(self):
        return doubled(super().rate_factors())


class DoublesInAMixin(DoublingMixin, ProPos):
    pass


class SlowsTheEncoder(SwAV):
    def rate_factors(self):
        return super().rate_factors() | {self.student.encoder: 0.25}


class HaltsInFollow(Teacher):
    def follow(self, student, progress):
        return super().follow(student, 1.0)


class HaltsInEmaUpdate(Teacher):
    def ema_update(self, student, progress):
        return super().ema_update(student, 1.0)


class DINOWithHaltedTeacher(DINO):
    def __init__(self, encoder, setup, **settings):
        super().__init__(encoder, setup, **settings)
        self.teacher = HaltsInFollow(self.student, self.teacher.momentum)


def tiny_encoder():
    return build_encoder("tiny", size=8, widths=[4], strides=[2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "subclass", "equivalent"),
    [
        ("propos", DoublesRateFactors, "method.predictor_rate_factor=2"),  # The preset has 1.
        ("swav", SlowsTheEncoder, "optim.encoder_lr_factor=0.25"),
        ("dino", DINOWithHaltedTeacher, "method.momentum=1"),
    ],
)
def test_overriding_an_alias_trains_like_the_equivalent_setting(tmp_path, method, subclass, equivalent):
    data = write_patterns(tmp_path)
    runs = {"default": [], "subclass": [f"method._target_={__name__}.{subclass.__name__}"], "setting": [equivalent]}
    losses = {}
    for name, overrides in runs.items():
        small_run(data, tmp_path / name, "train.epochs=2", *overrides, method=method)
        losses[name] = logged(tmp_path / name)
    assert losses["subclass"] == losses["setting"]
    assert losses["subclass"] != losses["default"]


@pytest.mark.parametrize(
    ("subclass", "expected"),
    [
        (ProPos, 10),
        (DoublesRateFactors, 20),
        (DoublesLrMultipliers, 20),
        (DoublesInAMixin, 20),
        (DoublesUnderBothNames, 40),
    ],
)
def test_both_names_give_the_overridden_multipliers(subclass, expected):
    method = subclass(tiny_encoder(), SETUP, hidden_dim=8, dim=4)
    assert method.lr_multipliers() == method.rate_factors() == {method.predictor: expected}


def test_a_direct_subclass_of_method_can_override_rate_factors():
    class FastHead(Method):
        def rate_factors(self):
            return {self.student.head: 3.0}

    method = FastHead(tiny_encoder(), Head([4, 2]), SETUP)
    assert method.lr_multipliers() == {method.student.head: 3.0}
    assert Method(tiny_encoder(), Head([4, 2]), SETUP).rate_factors() == {}


@pytest.mark.parametrize("name", ["ema_update", "follow"])
@pytest.mark.parametrize(("subclass", "weight"), [(Teacher, 0.1), (HaltsInFollow, 0.0), (HaltsInEmaUpdate, 0.0)])
def test_both_names_run_the_overridden_teacher_update(subclass, weight, name):
    student = Network(tiny_encoder(), Head([4, 2]))
    teacher = subclass(student, momentum=0.9)
    start = student.head[0].bias.detach().clone()
    student.head[0].bias.data += 1
    assert getattr(teacher, name)(student, progress=0.0) == pytest.approx(weight)
    torch.testing.assert_close(teacher.network.head[0].bias, start + weight)
