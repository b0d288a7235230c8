"""Drop-path and dropout are drawn for each image, so neither ranks nor micro-batches change the steps."""

from functools import partial

import pytest
import timm.layers
import torch
from torch import nn
from torchvision.ops import StochasticDepth
from transformers.models.dinov2.modeling_dinov2 import Dinov2DropPath

from equipart.models.drop_path import KEY_LIMIT, draw_per_image, draws
from equipart.training import compose_settings, train
from small_runs import assert_same_steps, logged, small_overrides, small_run, write_patterns

EXACT = "train.precision=fp64", "optim.name=sgd", "optim.lr=1", "train.max_steps=3"
LIBRARIES = f"+encoder._target_={__name__}.Dropping", "method.head_batch_norm=false"
RECOMPUTE = "train.activation_checkpointing=true"


class Block(nn.Module):
    """It calls one layer twice, as transformers' and torchvision's blocks do."""

    def __init__(self, drop):
        super().__init__()
        self.first, self.second, self.drop = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), drop

    def forward(self, values):
        values = values + self.drop(self.first(values).tanh())
        return values + self.drop(self.second(values).tanh())


def layers(rate):
    drop_paths = [timm.layers.DropPath(rate), StochasticDepth(rate, "row"), Dinov2DropPath(rate)]
    return [*drop_paths, nn.Dropout(rate), nn.Dropout2d(rate)]


class Dropping(nn.Sequential):
    def __init__(self, rate=0.3, **_):
        super().__init__(nn.Conv2d(3, 4, 3, 2), *map(Block, layers(rate)), nn.AdaptiveAvgPool2d(2), nn.Flatten())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data"), 27)


@pytest.fixture(scope="module")
def reference(data):
    small_run(data, data / "one", *EXACT, *LIBRARIES, method="dino")
    return data / "one"


@pytest.mark.parametrize(("layer", "independent"), list(zip(layers(0.3), [1, 1, 1, 12, 3], strict=True)))
def test_masks_have_their_rate_and_scale_and_are_independent(layer, independent):
    assert draw_per_image(layer)
    keys = torch.randint(KEY_LIMIT, (5000,), generator=torch.Generator().manual_seed(0))
    with draws.using(keys):
        masks = torch.stack([layer(torch.ones(2 * 5000, 3, 2, 2)) for _ in range(2)])
    assert masks.unique().tolist() == pytest.approx([0, 1 / 0.7])
    distinct = masks.view(4, 5000, 12).transpose(1, 2).flatten(0, 1).unique(dim=0)  # by call, view and element
    assert len(distinct) == 4 * independent
    assert (distinct.mean(dim=1) - 1).abs().max() < 0.04
    assert (distinct.corrcoef() - torch.eye(len(distinct))).abs().max() < 0.06
    with draws.using(keys):
        assert layer.eval()(torch.ones(5000, 3, 2, 2)).eq(1).all()


@pytest.mark.slow
def test_the_layers_do_drop(data, reference, tmp_path):
    small_run(data, tmp_path, *EXACT, *LIBRARIES, "+encoder.rate=0", method="dino")
    assert logged(tmp_path)[0] != pytest.approx(logged(reference)[0], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["train.micro_batch_size=2", "parallel.shard=true"])
def test_ranks_pieces_and_recomputation_take_the_steps_of_one_process(ranks, data, reference, tmp_path, option):
    ranks(3).run(small_run, data, tmp_path, *EXACT, *LIBRARIES, RECOMPUTE, option, method="dino")
    assert_same_steps(tmp_path, reference)


@pytest.mark.slow
def test_vit_small_takes_the_same_steps_on_three_ranks(ranks, data, tmp_path):
    shrunk = [f"+encoder.{option}" for option in ("img_size=8", "patch_size=2", "embed_dim=12", "depth=3")]

    def run(name):
        overrides = [each for each in small_overrides(data, tmp_path / name, method="dinov2") if "encoder" not in each]
        train(compose_settings([*overrides, "encoder=vit_small", *shrunk, *EXACT]))

    run("one")
    ranks(3).run(run, "three")
    assert_same_steps(tmp_path / "three", tmp_path / "one")


@pytest.mark.slow
def test_recomputed_blocks_compile_into_one_graph_with_the_same_masks(data, reference, tmp_path, monkeypatch):
    from torch._dynamo.utils import counters

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # Inductor takes a minute.
    torch.compiler.reset()
    counters.clear()
    small_run(data, tmp_path, *EXACT, *LIBRARIES, RECOMPUTE, "train.compile=true", method="dino")
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (2, {})  # student and teacher
    assert_same_steps(tmp_path, reference)
