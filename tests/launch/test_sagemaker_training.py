"""Training with the variables and the arguments that a SageMaker container gives."""

import pytest

from commands import equipart
from equipart.cli.hydra_main import to_overrides
from equipart.clusters import ClusterModel
from equipart.errors import InputError
from equipart.launch.processes import Hosts
from equipart.storage.records import read_config, read_summary
from equipart.training import compose_settings
from small_runs import small_overrides, write_patterns


def hyperparameters(overrides):
    pairs = sorted(override.split("=", 1) for override in overrides)
    return [word for key, value in pairs for word in (f"--{key}", value)]


def test_values_arrive_as_python_prints_them(tmp_path):
    folder = tmp_path / "it's a=b, (c)"
    typed = ["--encoder.widths", "[4, 8]", "--optim.lr", "1e-05", "--train.drop_last", "False", "seed=3"]
    typed += ["--train.checkpoint_minutes", "", "--run_dir", str(folder), "--method=dino"]
    config = compose_settings(to_overrides(typed)).config
    assert (config["encoder"]["widths"], config["optim"]["lr"], config["seed"]) == ([4, 8], 1e-5, 3)
    assert (config["train"]["drop_last"], config["train"]["checkpoint_minutes"]) == (False, None)
    assert (config["run_dir"], config["method"]["_target_"]) == (str(folder), "equipart.methods.DINO")


def test_hydras_flags_stay_and_a_missing_value_is_named():
    assert to_overrides(["--clusters", "3", "--config-dir", "mine", "--seed", "1"]) == [
        *("--config-dir", "mine", "clusters=3", "seed=1")
    ]
    with pytest.raises(InputError, match="--seed needs a value"):
        to_overrides(["--seed", "--clusters", "3"])


@pytest.mark.slow
def test_the_run_of_a_containers_two_ranks_is_in_the_model_folder(tmp_path):
    overrides = small_overrides(write_patterns(tmp_path), "", "train.max_steps=2")
    overrides.remove("run_dir=")
    hosts = Hosts.alone(2)
    container = {"SM_HOSTS": '["algo-1"]', "SM_MODEL_DIR": str(tmp_path / "model")}
    arguments = ["train", *hyperparameters(overrides)]
    for ending in equipart(*arguments, ranks=2, cwd=tmp_path, variables=lambda rank: hosts.variables(rank) | container):
        assert ending.status == 0, ending.output
    assert read_summary(tmp_path / "model")["step"] == 2 and (tmp_path / "model/clusters.csv").exists()
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_the_results_of_a_run_elsewhere_are_copied_to_the_model_folder(tmp_path):
    arguments = hyperparameters(small_overrides(write_patterns(tmp_path), tmp_path / "spot", "train.max_steps=2"))
    (ending,) = equipart("train", *arguments, variables=lambda rank: {"SM_MODEL_DIR": str(tmp_path / "model")})
    assert ending.status == 0, ending.output
    assert len(ClusterModel.load(tmp_path / "model").centroids) == 4
    assert read_config(tmp_path / "model") == read_config(tmp_path / "spot")
    assert not (tmp_path / "model/checkpoints").exists()
