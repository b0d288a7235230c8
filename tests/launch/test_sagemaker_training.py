"""Training with the variables and the arguments that a SageMaker container gives."""

import json
import subprocess
from pathlib import Path

import pytest

from commands import equipart
from equipart.cli.hyperparameters import to_overrides
from equipart.clusters import ClusterModel
from equipart.errors import InputError
from equipart.launch.processes import Hosts
from equipart.storage.records import read_config, read_summary
from equipart.training import compose_settings
from equipart.training.config.compose import compose_request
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


@pytest.mark.parametrize("toolkit", ["with a shell", "without a shell", "without arguments"])
def test_sm_hps_is_read_whatever_became_of_the_command_line(tmp_path, monkeypatch, toolkit):
    given = {
        "+method.names": ["a b", "größe", None, {"k": 1.5}],
        "config-dir": "my conf",
        "data.root": "/my photos/a=b, c",
        "encoder": "tiny",
        "encoder.widths": [4, 8],
        "optim": {"lr": 1e-5, "weight_decay": 0},
        "run_dir": "1.10",
        "train.checkpoint_minutes": None,
        "train.drop_last": False,
        "train.max_steps": "None",
        "~views.small": "",
        "+data.image_root": f"{tmp_path}/*",
    }
    (tmp_path / "expanded").touch()
    words = []
    for key, value in given.items():
        text = ",".join(f"{name}={item}" for name, item in value.items()) if isinstance(value, dict) else str(value)
        words += [f"--{key}", "" if value is None else text]
    if toolkit == "with a shell":
        words = subprocess.check_output(f"printf '%s\\n' {' '.join(words)}", shell=True, text=True).splitlines()
    monkeypatch.setenv("SM_HPS", json.dumps(given))
    flag, *overrides = to_overrides(["method=dino", *(words if toolkit != "without arguments" else []), "seed=3"])
    assert flag == "--config-dir=my conf"
    config = compose_request(overrides).config
    assert config["method"]["names"] == given["+method.names"] and config["encoder"]["widths"] == [4, 8]
    assert (config["data"]["root"], config["data"]["image_root"]) == ("/my photos/a=b, c", f"{tmp_path}/*")
    assert Path(config["run_dir"]).name == "1.10"
    assert [config["train"][key] for key in ("checkpoint_minutes", "drop_last", "max_steps")] == [None, False, None]
    assert (config["optim"]["lr"], config["optim"]["weight_decay"], config["seed"]) == (1e-5, 0, 3)
    assert config["method"]["_target_"] == "equipart.methods.DINO" and "small" not in config["views"]


@pytest.mark.parametrize("text", ["{", "[]"])
def test_a_bad_sm_hps_is_named(monkeypatch, text):
    monkeypatch.setenv("SM_HPS", text)
    with pytest.raises(InputError, match="SM_HPS must be a JSON object"):
        to_overrides([])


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
    given = dict(each.split("=", 1) for each in small_overrides(write_patterns(tmp_path), "", "train.max_steps=2"))
    given |= {"run_dir": str(tmp_path / "on spot"), "train.checkpoint_minutes": None}
    arguments = " ".join(f"--{key} {value or ''}" for key, value in given.items()).split()
    container = {"SM_MODEL_DIR": str(tmp_path / "model"), "SM_HPS": json.dumps(given)}
    (ending,) = equipart("train", *arguments, variables=lambda rank: container)
    assert ending.status == 0, ending.output
    assert len(ClusterModel.load(tmp_path / "model").centroids) == 4
    assert read_config(tmp_path / "model") == read_config(tmp_path / "on spot")
    assert not (tmp_path / "model/checkpoints").exists()
