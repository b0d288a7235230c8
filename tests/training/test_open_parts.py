"""A user's optimiser or augmentation keeps the promises of the built-in ones."""

import re
import shlex
import shutil

import numpy as np
import pytest
import torch
import yaml

from commands import ROOT, assert_same_run, equipart
from equipart.errors import InputError
from equipart.storage.records import read_config, read_summary
from equipart.training import compose_settings, train
from equipart_data import ArrayImages, Crop, DataError, Draws, Loader, MultiCrop
from small_runs import assert_same_steps, last_state, logged, small_run, write_patterns

pytestmark = pytest.mark.slow

SHORT = "train.epochs=2", "train.precision=fp64"
PARTS = {
    "rmsprop": ["optim._target_=torch.optim.RMSprop", "+optim.centered=true"],
    "muon": ["optim._target_=torch.optim.Muon"],
    "own": ["optim._target_=custom_parts.Forgetful", "+optim.memory=3", "optim.lr=5"],
    "optimistic": ["optim._target_=custom_parts.Optimistic"],
    "extra state": ["method._target_=custom_parts.WarmingSwAV"],
    "augment": ["augment._target_=custom_parts.Speckle", "+augment.strength=0.1", "optim.name=sgd"],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def at_rest(data):
    small_run(data, data / "at_rest", "train.max_steps=1", "optim.lr=0")
    return data / "at_rest"


@pytest.mark.parametrize("part", PARTS)
def test_a_run_resumes_bit_for_bit_from_its_folder_alone(data, tmp_path, part):
    small_run(data, tmp_path / "whole", *SHORT, *PARTS[part])
    small_run(data, tmp_path / "broken", *SHORT, *PARTS[part], "train.max_steps=3")
    train(compose_settings([f"run_dir={tmp_path / 'broken'}"]))
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_three_ranks_take_the_steps_of_one(ranks, data, tmp_path):
    options = *SHORT, *PARTS["own"], *PARTS["augment"]
    small_run(data, tmp_path / "one", *options)
    small_run(data, tmp_path / "plain", *SHORT, *PARTS["own"])
    ranks(3).run(small_run, data, tmp_path / "three", *options)
    torch.testing.assert_close(last_state(tmp_path / "three"), last_state(tmp_path / "one"), atol=1e-6, rtol=0)
    assert logged(tmp_path / "one") != pytest.approx(logged(tmp_path / "plain"), abs=1e-3)


def test_an_optimiser_may_keep_a_gradient_on_several_ranks_too(ranks, data, tmp_path):
    options = *SHORT, *PARTS["optimistic"], "train.max_steps=4"
    small_run(data, tmp_path / "one", *options)
    ranks(2).run(small_run, data, tmp_path / "two", *options)
    assert_same_steps(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize(("name", "target"), [("adamw", "AdamW"), ("sgd", "SGD")])
def test_torchs_optimiser_takes_the_steps_of_the_built_in_one_and_skips_the_same(data, tmp_path, name, target):
    options = *SHORT, f"optim.name={name}", "method._target_=custom_parts.PoisonedSwAV"
    small_run(data, tmp_path / "built_in", *options)
    summary = small_run(data, tmp_path / "named", *options, f"optim._target_=torch.optim.{target}")
    assert summary["skipped_steps"] == 1
    assert logged(tmp_path / "named") == pytest.approx(logged(tmp_path / "built_in"), abs=1e-6)


def test_torchs_muon_leaves_no_parameter_out(data, at_rest, tmp_path):
    small_run(data, tmp_path / "end", *PARTS["muon"], "optim.weight_decay=0", "train.max_steps=7")
    start, end = last_state(at_rest), last_state(tmp_path / "end")
    weights = [name for name in start if name.startswith("method.") and name.endswith("weight")]
    assert {start[name].ndim for name in weights} == {1, 2, 4}
    assert not any(torch.equal(start[name], end[name]) for name in weights)


def test_a_named_optimiser_does_not_get_the_rate_of_lars(tmp_path):
    optim = compose_settings(["data=folder", f"data.root={tmp_path}", "optim._target_=torch.optim.RMSprop"]).optim
    assert optim.lr == 0.001


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["optim._target_=torch.optim.RMSprop", "+optim.alpah=1"],
            "optim.alpah is not a setting; did you mean optim.alpha",
        ),
        (["optim._target_=torch.optim.RMSprop", "+optim.alpha=-1"], "refuses its settings: Invalid alpha"),
        (["optim._target_=torch.optim.Nope"], "optim._target_: cannot import"),
        (["optim._target_=torch.optim.Rprop"], "has no weight decay"),
        (["+optim.alpha=0.9"], "optim.alpha is not a setting"),
        (["optim.betas=[0.9]"], "optim.betas must be two numbers"),
        (["optim.name=sgd", "optim.betas=[0.9,0.9]"], "sgd has optim.momentum"),
        (["+augment.strength=1"], "augment.strength needs augment._target_"),
        (["augment._target_=custom_parts.Speckle", "+augment.strength=much"], "augment.strength must be a finite"),
    ],
)
def test_bad_settings_are_named(data, tmp_path, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        small_run(data, tmp_path, *overrides)


@pytest.mark.parametrize("section", ["optim", "augment"])
def test_a_stored_name_is_checked_before_it_is_called(at_rest, tmp_path, section):
    shutil.copytree(at_rest, tmp_path / "run")
    config = read_config(tmp_path / "run")
    config[section]["_target_"] = "torch.hub.load"
    (tmp_path / "run/config.yaml").write_text(yaml.safe_dump(config))
    for key in ("run_dir", "init_from"):
        with pytest.raises(InputError, match=r"names torch\.hub\.load"):
            compose_settings([f"{key}={tmp_path / 'run'}"])


def test_draws_follow_the_key_alone_and_have_their_distribution():
    keys = np.arange(200, dtype=np.uint64)
    draws = Draws(keys, torch.device("cpu"))
    first, second, normal = draws.uniform(500), draws.uniform(500), draws.normal(500)
    assert torch.equal(Draws(keys[7:9], torch.device("cpu")).uniform(500), first[7:9])
    assert first.min() > 0 and first.max() < 1
    assert first.flatten().histc(10, 0, 1).tolist() == pytest.approx([10_000] * 10, rel=0.04)
    assert (float(normal.mean()), float(normal.std())) == pytest.approx((0, 1), abs=0.01)
    neighbours = torch.stack([first[1:, 1:], first[:-1, 1:], first[1:, :-1], second[1:, 1:]]).flatten(1)
    torch.testing.assert_close(neighbours.corrcoef(), torch.eye(4), atol=0.02, rtol=0)


def test_an_augmentation_gets_views_from_0_to_1_and_must_keep_their_shape():
    pixels = np.random.default_rng(0).integers(0, 256, (5, 8, 8, 3), dtype=np.uint8)
    with Loader(ArrayImages(pixels), "cpu") as loader:
        (batch,) = loader.load([np.arange(5)])

    def views(augment):
        return MultiCrop([Crop(size=6, count=2)], [0.5] * 3, [0.25] * 3, augment)(batch, seed=0, epoch=0)[0]

    torch.testing.assert_close(views(lambda views, draws: 1 - views), -views(None))
    with pytest.raises(DataError, match="input's shape"):
        views(lambda views, draws: views[:, :1])


@pytest.mark.parametrize("heading", ["Optimisers", "Augmentations"])
def test_the_documented_example(tmp_path, heading):
    section = (ROOT / "docs/extending.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", section, re.DOTALL):
        (tmp_path / name).write_text(code)
    commands = re.findall(r"^equipart (.*)", section, re.MULTILINE)
    assert commands
    for command in commands:
        (ending,) = equipart(*shlex.split(command), cwd=tmp_path)
        assert ending.status == 0, ending.output
        assert read_summary(tmp_path / command.split("run_dir=")[1])["step"] == 2
