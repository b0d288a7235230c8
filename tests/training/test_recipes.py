"""With only data, and perhaps an encoder and a method, a run gets settings that suit them. What is typed wins."""

import csv

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from commands import equipart
from equipart import cli
from equipart.common.nested import flatten
from equipart.launch.sweep.jobs import Job
from equipart.launch.sweep.local import Runner
from equipart.storage.records import read_config
from equipart.training import compose_settings, train
from equipart.training.config.compose import to_settings
from equipart.training.config.fit_to_data import fit_to_data
from equipart.training.optim.optimizer import ScheduledOptimizer
from equipart.training.optim.schedules import Schedule
from equipart_data import ArrayImages, Source, Split
from small_runs import compose_quickly, write_patterns

pytestmark = pytest.mark.slow


def fitted(*overrides, side=64, count=8000):
    settings = compose_quickly(["data.root=.", *overrides])
    pixels = np.broadcast_to(np.zeros((1, side, side + 9, 3), np.uint8), (count, side, side + 9, 3))
    source = Source({"train": Split(ArrayImages(pixels))})
    return flatten(fit_to_data(settings, source, torch.device("cpu"), is_resumed=False).config)


def own_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return f"hydra.searchpath=['file://{folder}']"


@pytest.mark.parametrize(
    ("overrides", "side", "sizes"),
    [
        ("data=folder", 64, (64, 24)),
        ("data=folder", 20, (32, 16)),
        ("data=folder", 600, (224, 96)),
        ("data=folder views.large.size=128", 64, (128, 64)),
        ("data=folder views.small.size=40", 64, (64, 40)),
        ("data=folder views=multicrop_224", 64, (224, 96)),
        ("data=folder encoder=vit_small", 64, (112, 48)),
        ("data=arrays", 64, (64, None)),
        ("data=folder encoder=alexnet", 32, (224, 96)),  # It cannot take less than 63 pixels.
    ],
)
def test_views_fit_the_images(overrides, side, sizes):
    config = fitted(*overrides.split(), side=side)
    assert (config["views.large.size"], config.get("views.small.size")) == sizes


@pytest.mark.parametrize(
    ("overrides", "count", "expected"),
    [
        ("", 100_000, (256, 3000)),
        ("", 2000, (64, 200)),
        ("clusters=30", 100, (32, 30)),
        ("train.batch_size=256 method.prototypes=3000", 2000, (256, 3000)),
    ],
)
def test_the_batch_and_the_prototypes_fit_the_number_of_images(overrides, count, expected):
    config = fitted("data=folder", *overrides.split(), side=224, count=count)
    assert (config["train.batch_size"], config["method.prototypes"]) == expected


def test_a_budget_gives_fewer_images_more_epochs_and_longer_phases():
    many, few = (fitted("experiment=cpu", "data=arrays", count=count) for count in (50_000, 50_000 // 32))
    for key in ("train.epochs", "optim.warmup_epochs", "method.neighbour_start_epoch"):
        assert few[key] == pytest.approx(4 * many[key])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("experiment=imagenet_swav", ("lars", 0.3, None)),
        ("experiment=imagenet_swav method=dino", ("adamw", 0.0005, 0.4)),
        ("experiment=cifar10_fast method=dino", ("lars", 0.3, None)),
        ("data=folder method=dino optim=adamw", ("adamw", 0.001, None)),
        ("data=folder optim.name=adamw", ("adamw", 0.001, None)),
        ("data=folder optim.name=sgd optim.lr=0.2", ("sgd", 0.2, None)),
        ("data=folder optim.lr=0.2", ("muon", 0.2, None)),
        ("experiment=cifar10_swav", ("lars", 0.6, None)),
        ("data=folder encoder=vit_small method=sela", ("adamw", 0.001, None)),
    ],
)
def test_an_optimiser_and_its_rates_are_chosen_together(overrides, expected):
    optim = compose_settings(["data.root=.", *overrides.split()]).optim
    assert (optim.name, optim.lr, optim.final_weight_decay) == expected


@pytest.mark.parametrize("encoder", ["encoder=hf:facebook/dinov2-small", "encoder.pretrained=true"])
def test_pretrained_weights_get_the_fine_tuning_recipe(encoder):
    plain = compose_settings(["data=folder", "data.root=.", encoder])
    recipe = compose_settings(["experiment=finetune", "data.root=.", encoder])
    assert (plain.optim, plain.train, plain.views) == (recipe.optim, recipe.train, recipe.views)
    assert plain.config["method"] == recipe.config["method"]
    assert plain.optim.name == "adamw" and plain.optim.lr * plain.optim.encoder_lr_factor < 1e-4


@pytest.mark.parametrize("data", [["data=digits"], ["data=folder", "data.root=."]])
def test_a_variant_of_a_method_is_tuned_like_it_but_for_what_it_sets(data, tmp_path):
    search = own_files(tmp_path, {"method/variant.yaml": "defaults: [swav, _self_]\ntemperature: 0.1\neps: 0.03\n"})
    variant = compose_settings([search, *data, "method=variant"]).config
    typed = compose_settings([*data, "method.temperature=0.1", "method.eps=0.03"]).config
    assert variant == typed


@pytest.mark.parametrize("name", ["convnext_tiny", "timm:resnet18.a1_in1k", "hf:microsoft/resnet-18"])
def test_an_experiment_may_choose_any_encoder(name, tmp_path):
    own_files(tmp_path, {"experiment/own.yaml": f"# @package _global_\ndefaults:\n  - override /encoder: {name}\n"})
    (ending,) = equipart("train", "--config-dir", tmp_path, "experiment=own", "--cfg", "job")
    assert yaml.safe_load(ending.output)["encoder"]["name"] == name


def test_cfg_job_prints_the_settings_with_the_recipe_applied():
    (ending,) = equipart("train", "method=dino", "--cfg", "job", "--package", "method")
    assert yaml.safe_load(ending.output) == compose_settings(["method=dino"]).config["method"]


def test_a_stated_role_does_not_depend_on_the_size():
    views = compose_settings(["views=multicrop_32", "views.small.size=40"]).views
    assert [(crop.role, crop.size) for crop in views] == [("global", 32), ("local", 40)]


def test_a_run_says_and_stores_what_it_resolved(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(40):
        (tmp_path / f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (40, 50, 3), np.uint8)).save(
            tmp_path / f"photos/{number % 2}/{number}.png"
        )
    overrides = "data=folder", "data.root=photos", "encoder=tiny", "train.precision=fp32", "train.device=cpu"
    output = equipart("train", *overrides, "run_dir=run", "train.max_steps=1", ranks=2, cwd=tmp_path)[0].output
    for words in (
        "train 40 images",
        "2 global of 40 px",
        "6 local of 16 px",
        "muon, peak rate 0.000375",
        "fp32",
        "gloo",
    ):
        assert words in output.partition("writing to")[0]
    assert "40 images are too few to learn from scratch" in output
    config = read_config(tmp_path / "run")
    assert (config["views"]["large"]["size"], config["train"]["batch_size"], "fit" in config) == (40, 32, False)


def test_status_shows_every_setting_in_which_rows_differ(tmp_path, monkeypatch, capsys):
    def train_here(*_, **__):  # A job's own process would take seconds to start.
        for path in tmp_path.glob("sweep/*/job.json"):
            train(to_settings(Job.load(path.parent).config | {"run_dir": str(path.parent)}))

    monkeypatch.setattr(Runner, "run", train_here)
    monkeypatch.chdir(write_patterns(tmp_path))
    common = "data=arrays", "data.root=.", "preset=tiny", "train.max_steps=1", "train.device=cpu"
    cli.app(["sweep", "sweep", *common, "method=swav,propos"], standalone_mode=False)
    output = capsys.readouterr().out
    table = [line.split() for line in output.partition("also differ in:")[2].splitlines()]
    assert any(row[:1] == ["optim.weight_decay"] and set(row[1:]) == {"0.2", "0.05"} for row in table), output
    cli.app(["status", "sweep", "--csv"], standalone_mode=False)
    assert {row["train.epochs"] for row in csv.DictReader(capsys.readouterr().out.splitlines())} == {"90", "60"}


@pytest.mark.parametrize("data", ["folder", "cifar10"])
def test_the_plain_command_has_the_loss_and_optimiser_of_the_tuned_recipe(data):
    plain, tuned = (compose_settings([choice, "data.root=."]).config for choice in (f"data={data}", "experiment=cpu"))
    for key in ("method.code_weight", "method.contrastive_weight", "optim.name", "eval.cluster_method"):
        assert flatten(plain)[key] == flatten(tuned)[key]


def test_the_published_recipes_have_the_official_rates_and_crops(tmp_path):
    def rates(experiment):
        settings = compose_settings([f"experiment={experiment}", f"data.root={tmp_path}"])
        schedule = Schedule(1_281_167, settings.train.batch_size, settings.train.epochs, True)
        optimizer = ScheduledOptimizer.__new__(ScheduledOptimizer)
        optimizer.settings = settings.optim
        optimizer.schedule = schedule
        return [optimizer.lr(step) for step in (0, 10 * schedule.steps_per_epoch, schedule.steps)]

    assert rates("imagenet_swav") == rates("imagenet_deepcluster") == pytest.approx([0.3, 4.8, 0.0048], rel=0.01)
    assert rates("imagenet_dino")[1:] == pytest.approx([0.002, 1e-6])
    propos = compose_settings(["experiment=cifar10_propos", f"data.root={tmp_path}"])
    assert tuple(propos.views[0].scale) == (0.08, 1.0)
