"""What a user's method or encoder has put in evaluation mode stays there."""

import pytest
import torch
from torch import nn

from equipart.methods import SwAV
from small_runs import last_state, logged, small_run, write_patterns

pytestmark = pytest.mark.slow


def frozen_network():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0.5)).requires_grad_(False).eval()


class WithFrozenNetwork(SwAV):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.frozen_network = frozen_network()

    def forward(self, views):
        assert self.student.training and not any(layer.training for layer in self.frozen_network.modules())
        self.frozen_network(views[0].flatten(0, 1))
        return super().forward(views)


class WithFrozenStem(nn.Sequential):
    def __init__(self, **_):
        super().__init__(frozen_network(), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(2), nn.Flatten())


def test_frozen_networks_keep_their_statistics_through_evaluations_and_a_resume(tmp_path):
    parts = f"method._target_={__name__}.WithFrozenNetwork", f"+encoder._target_={__name__}.WithFrozenStem"
    arguments = write_patterns(tmp_path, 26), tmp_path / "run", *parts, "eval.every=1"
    small_run(*arguments, "train.max_steps=3")
    assert small_run(*arguments)["step"] == 8
    assert len(logged(tmp_path / "run", "scores_train/knn")) > 3
    state = last_state(tmp_path / "run")
    for layer in ("method.frozen_network.1", "method.student.encoder.backbone.0.1"):
        assert torch.equal(state[f"{layer}.running_mean"], torch.zeros(4))
    assert state["method.student.encoder.backbone.2.num_batches_tracked"] == 2 * 8
