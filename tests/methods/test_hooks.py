"""Subclasses that override `lr_multipliers` and `ema_update`."""

import pytest

from equipart.errors import InputError
from equipart.methods import DINO, ProPos, SwAV, Teacher
from small_runs import logged, small_run, write_patterns


class FastPredictor(ProPos):
    def lr_multipliers(self):
        return {module: 2 * multiplier for module, multiplier in super().lr_multipliers().items()}


class SlowEncoder(SwAV):
    def lr_multipliers(self):
        return super().lr_multipliers() | {self.student.encoder: 0.25}


class HaltedTeacher(Teacher):
    def ema_update(self, student, progress):
        return super().ema_update(student, 1.0)


class DINOWithHaltedTeacher(DINO):
    def __init__(self, encoder, setup, **settings):
        super().__init__(encoder, setup, **settings)
        self.teacher = HaltedTeacher(self.student, self.teacher.momentum)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "subclass", "equivalent"),
    [
        ("propos", FastPredictor, "method.predictor_rate_factor=2"),  # The preset has 1.
        ("swav", SlowEncoder, "optim.encoder_lr_factor=0.25"),
        ("dino", DINOWithHaltedTeacher, "method.momentum=1"),
    ],
)
def test_overriding_a_hook_trains_like_the_equivalent_setting(tmp_path, method, subclass, equivalent):
    data = write_patterns(tmp_path)
    runs = {"default": [], "subclass": [f"method._target_={__name__}.{subclass.__name__}"], "setting": [equivalent]}
    losses = {}
    for name, overrides in runs.items():
        small_run(data, tmp_path / name, "train.max_steps=5", *overrides, method=method)
        losses[name] = logged(tmp_path / name)
    assert losses["subclass"] == losses["setting"]
    assert losses["subclass"] != losses["default"]


@pytest.mark.parametrize(
    ("base", "old", "new"), [(ProPos, "rate_factors", "lr_multipliers"), (Teacher, "follow", "ema_update")]
)
def test_a_hook_under_its_former_name_is_not_ignored(base, old, new):
    mixin = type("Mixin", (), {old: lambda self: None})
    with pytest.raises(InputError, match=f"Mine.{old} would never be called; rename it to {new}"):
        type("Mine", (mixin, base), {})
