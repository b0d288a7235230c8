"""`init_from` starts a new run from an earlier one's settings and networks."""

import shutil

import pytest
import torch

from commands import assert_same_run
from equipart.errors import InputError
from equipart.storage.records import read_config
from equipart.training import compose_settings, train
from shard_samples import samples, write_folder
from small_runs import METHODS, last_state, logged, small_run, write_patterns

pytestmark = pytest.mark.slow

AT_REST = "optim.lr=0", "train.max_steps=1"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def earlier(data, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("earlier")
    small_run(data, run_dir, "train.epochs=2", "train.precision=fp64")
    return run_dir


def train_on(earlier, run_dir, *overrides):
    return train(compose_settings([f"init_from={earlier}", f"run_dir={run_dir}", "train.log_every=1", *overrides]))


@pytest.mark.parametrize("method", METHODS)
def test_all_networks_carry_over_to_other_images(data, tmp_path, method):
    small_run(data, tmp_path / "first", "train.max_steps=3", method=method)
    (tmp_path / "other").mkdir()
    other = write_patterns(tmp_path / "other", count=40)
    still_teacher = ["method.momentum=1"] if method in ("dino", "dinov2", "propos") else []
    train_on(tmp_path / "first", tmp_path / "second", f"data.root={other}", *AT_REST, *still_teacher)

    before, after = last_state(tmp_path / "first"), last_state(tmp_path / "second")
    names = [name for name in before if name.startswith("method.") and name.endswith(("weight", "bias", "prototypes"))]
    if method == "deepcluster":  # Its prototypes are each epoch's centroids.
        names = [name for name in names if "prototypes" not in name]
    assert any("teacher" in name for name in names) == bool(still_teacher)
    torch.testing.assert_close({name: after[name] for name in names}, {name: before[name] for name in names})


def test_typed_settings_win_and_the_others_are_inherited(earlier, tmp_path):
    summary = train_on(earlier, tmp_path, "train.epochs=1", "optim=sgd", "method.temperature=0.3")
    config = read_config(tmp_path)
    assert (summary["status"], summary["step"]) == ("done", 5)
    assert (config["optim"]["name"], config["optim"]["lr"], config["method"]["temperature"]) == ("sgd", 0.05, 0.3)
    assert config["encoder"]["widths"] == [4, 8]
    assert config["data"].items() >= read_config(earlier)["data"].items()


def test_the_cache_stays_with_the_images_though_their_kind_is_typed_again(tmp_path):
    write_folder(tmp_path / "images", samples(8))
    small_run(tmp_path / "images", tmp_path / "run", f"data.cache={tmp_path}/cache", *AT_REST, kind="folder")
    config = compose_settings([f"init_from={tmp_path}/run", "data=folder"]).config
    assert config["data"]["cache"] == f"{tmp_path}/cache"


def test_the_earlier_command_with_init_from_added_goes_on_where_it_ended(data, earlier, tmp_path):
    small_run(data, tmp_path, f"init_from={earlier}", "train.epochs=1")
    assert logged(tmp_path)[0] < logged(earlier)[0] - 0.1


def test_the_new_run_resumes_without_the_earlier_one(earlier, tmp_path):
    copy = shutil.copytree(earlier, tmp_path / "copy")
    train_on(copy, tmp_path / "whole")
    train_on(copy, tmp_path / "broken", "train.max_steps=3")
    shutil.rmtree(copy)
    train_on(copy, tmp_path / "broken")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_two_ranks_take_the_steps_of_one(ranks, earlier, tmp_path):
    train_on(earlier, tmp_path / "one", "train.precision=fp64")
    ranks(2).run(train_on, earlier, tmp_path / "two", "train.precision=fp64")
    assert logged(tmp_path / "two") == pytest.approx(logged(tmp_path / "one"), abs=1e-6)


def test_what_cannot_be_started_from_is_refused(earlier, tmp_path):
    with pytest.raises(
        InputError, match=r"has other networks: its prototypes.weight has the shape \[7, 8\], not \[9, 8\]"
    ):
        train_on(earlier, tmp_path, "method.prototypes=9")
    with pytest.raises(InputError, match="is not a run with a checkpoint"):
        train_on(tmp_path / "nothing", tmp_path)
    with pytest.raises(InputError, match="run_dir must be another folder"):
        train_on(earlier, earlier)
