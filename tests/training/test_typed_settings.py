"""Settings mean what was typed: paths stay text, passwords stay secret, and fine-tuning needs trained weights."""

import json
import shutil
import typing
from pathlib import Path

import pytest
import yaml

import equipart
from commands import equipart as command
from equipart.cli import hydra_main
from equipart.errors import InputError
from equipart.launch.sweep.grid import expand
from equipart.storage.records import read_config, read_summary
from equipart.storage.tensor_file import read_header
from equipart.training import Tracker, compose_settings
from equipart.training.config import request
from equipart_data import load_arrays
from shard_samples import samples, write_folder
from small_runs import small_overrides, small_run, write_patterns

NAMES = ["1.10", "2025_06_01", "1e3", "inf", "d${x}", "a${", "größe (2), [b]={c}", "it's", r"a\b"]
SECRET = "s3cr3t"
URL = f"https://ann:{SECRET}@images.invalid/set"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EQUIPART_CREDENTIALS", "")
    return write_patterns(tmp_path)


def succeeds(*arguments, **options):
    (ending,) = command(*arguments, **options)
    assert ending.status == 0, ending.output
    return ending.output


def own_experiment(text):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text(f"# @package _global_\n{text}\n")
    return [f"hydra.searchpath=['file://{Path('mine').absolute()}']", "experiment=own"]


@pytest.mark.parametrize("name", NAMES)
def test_every_path_setting_is_as_typed(name, home):
    (home / name).mkdir()
    keys = ["run_dir", "data.root", "data.image_root", "data.cache", "encoder.weights", "eval.frozen_encoder"]
    config = compose_settings(["data=folder", *(f"{key}={name}" for key in keys)]).config
    paths = [config["run_dir"], *(config[key.split(".")[0]][key.split(".")[1]] for key in keys[1:])]
    assert set(paths) == {str(home / name)}


def test_an_interpolation_of_a_setting_or_a_variable_still_works(home, monkeypatch):
    monkeypatch.setenv("PLACE", "1.10")
    assert compose_settings(["run_dir=${oc.env:PLACE}/s${seed}", "seed=3"]).run_dir == str(home / "1.10/s3")


def test_a_path_that_was_read_as_a_number_or_is_empty_is_refused():
    with pytest.raises(InputError, match=r"run_dir must be a path, and was read as 1\.1: quote it"):
        compose_settings(own_experiment("run_dir: 1.10"))
    with pytest.raises(InputError, match=r"data\.root is empty"):
        compose_settings(["data=folder", "data.root="])


@pytest.mark.parametrize("values", ["1.1,1.10,'a,b',d${x}", "choice(1.1, 1.10, a\\,b, d${x})"])
def test_a_sweep_takes_each_path_as_typed(values, home):
    runs = expand([f"data.cache={values}"]).runs
    configs = [compose_settings(["data.root=.", f"data.cache={run['data.cache']}"]).config for run in runs]
    assert [Path(config["data"]["cache"]).name for config in configs] == ["1.1", "1.10", "a,b", "d${x}"]


@pytest.mark.slow
def test_runs_with_names_like_numbers_are_kept_apart(home):
    small_run(home, "1.1", "train.epochs=1")
    assert "already finished" not in succeeds("train", *small_overrides(home, "1.10", "train.epochs=1", "seed=1"))
    assert [read_config(home / name)["seed"] for name in ("1.1", "1.10")] == [0, 1]
    assert compose_settings(["init_from=1.10"]).seed == 1


@pytest.mark.slow
def test_a_multirun_takes_paths_as_typed_and_a_key_of_its_swept_methods(home):
    write_folder(home / "2025_06_01", samples(8))
    quick = "preset=tiny", "train.epochs=1", "train.workers=0", "data.root=2025_06_01", "run_dir=1.10${x}"
    succeeds("train", "-m", "method=dino,propos", "method.momentum=0.9", *quick)
    assert [read_config(home / "1.10${x}" / job)["method"]["momentum"] for job in "01"] == [0.9, 0.9]
    assert {path.name for path in home.iterdir()} == {"2025_06_01", "1.10${x}", "train.npz"}
    (ending,) = command("train", "-m", "method=dino,propos", "method.momentun=0.9", *quick, "run_dir=typo")
    assert ending.status == 1 and "did you mean method.momentum" in ending.output


@pytest.mark.slow
def test_paths_from_python_are_never_interpolated_even_after_a_resume(home):
    write_folder(home / "d${seed}", samples(8))
    quick = {"preset": "tiny", "train.epochs": 2, "train.workers": 0, "run_dir": Path("r${seed}")}
    equipart.train(quick | {"train.max_steps": 1}, data="d${seed}")
    equipart.train({"run_dir": Path("r${seed}"), "train.workers": 0})
    assert read_summary(home / "r${seed}")["status"] == "done"
    assert read_config(home / "r${seed}")["data"]["root"] == str(home / "d${seed}")


def test_a_root_alone_means_a_folder():
    assert compose_settings(["data.root=."]).config == compose_settings(["data=folder", "data.root=."]).config


def load_listed(root: Path, extra: typing.List):  # noqa: UP006
    return load_arrays(root)


def test_a_bare_list_annotation_takes_any_list():
    chosen = ["data=arrays", "data.root=.", f"data._target_={__name__}.load_listed"]
    assert compose_settings([*chosen, "+data.extra=[1,a]"]).config["data"]["extra"] == [1, "a"]
    with pytest.raises(InputError, match=r"data\.extra must be a list, not 1"):
        compose_settings([*chosen, "+data.extra=1"])


@pytest.mark.parametrize(
    "chosen",
    [
        "experiment=finetune encoder=resnet50",
        "experiment=finetune encoder=convnext_tiny eval.frozen_encoder=null",
        "experiment=finetune_dinov2 encoder=vit_small",
        "preset=finetune encoder=resnet18",
    ],
)
def test_fine_tuning_takes_the_published_weights(chosen):
    settings = compose_settings(["data.root=.", *chosen.split()])
    assert settings.config["encoder"]["pretrained"] and settings.optim.frozen_fraction == 0.5


@pytest.mark.parametrize(
    "chosen",
    [
        "preset=finetune encoder=tiny",
        "preset=finetune encoder=tiny optim.frozen_fraction=0",
        "preset=finetune encoder.pretrained=false",
        "experiment=finetune_dinov2 encoder=vit_mini",
        "experiment=finetune_dinov2 encoder=resnet50 encoder.pretrained=false",
    ],
)
def test_fine_tuning_refuses_random_weights(chosen):
    with pytest.raises(InputError, match=r"has random weights: add encoder\.weights=PATH"):
        compose_settings(["data.root=.", *chosen.split()])


@pytest.mark.parametrize("chosen", ["encoder=wide_colour", "encoder=resnet18 encoder.pretrained=false"])
def test_a_network_from_scratch_beside_a_frozen_one_is_trained_whole(chosen):
    optim = compose_settings(["experiment=finetune", "data.root=.", *chosen.split()]).optim
    assert (optim.frozen_fraction, optim.frozen_batch_norm, optim.encoder_lr_factor) == (0, False, 1)


def load_guarded(url: str):
    """A user's loader, which needs its password."""
    assert url == URL
    return load_arrays(".")


class Refused(Tracker):
    def __init__(self, uri: str):
        assert uri == URL
        self.uri = uri

    def start(self, run_dir, config, run_id):
        (run_dir / "sent.json").write_text(json.dumps(config))
        raise ConnectionError(f"cannot reach {self.uri}")


def guarded(run_dir, *overrides):
    plain = [each for each in small_overrides(".", run_dir, kind="digits") if not each.startswith("data.root=")]
    return [*plain, f"data._target_={__name__}.load_guarded", "train.epochs=1", *overrides]


def files_with_the_secret(folder):
    return [str(path) for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["typed", "file", "variable"])
def test_a_password_reaches_its_users_and_is_neither_stored_nor_printed(way, home):
    urls = {
        "typed": lambda: [f"+data.url={URL}", f"+logger.uri={URL}"],
        "file": lambda: own_experiment(f"data: {{url: '{URL}'}}\nlogger: {{uri: '{URL}'}}"),
        "variable": lambda: [
            f"+{key}=https://ann:${{oc.env:WORD}}@images.invalid/set" for key in ("data.url", "logger.uri")
        ],
    }[way]()
    arguments = guarded("out", f"logger._target_={__name__}.Refused", *urls)
    output = succeeds("train", "-m", *arguments, variables=lambda rank: {"WORD": SECRET})
    assert "cannot reach https://images.invalid/set" in output and SECRET not in output
    assert (home / "out/multirun.yaml").exists() and (home / "out/0/sent.json").exists()
    assert files_with_the_secret(home / "out") == []


@pytest.mark.slow
def test_a_multirun_finds_a_file_that_was_added_to_conf_and_does_not_store_its_password(home):
    conf = shutil.copytree(request.CONFIG_DIR, home / "conf")
    (conf / "experiment/added.yaml").write_text(f"# @package _global_\ndata: {{url: '{URL}'}}", encoding="utf-16")
    (conf / "logger/added.yaml").write_text(f"_target_: {__name__}.Refused\nuri: {URL}", encoding="utf-8-sig")

    def use_the_copy():
        hydra_main.CONFIG_DIR = request.CONFIG_DIR = conf

    output = succeeds("train", "-m", *guarded("out", "experiment=glob(add*)", "logger=added"), before=use_the_copy)
    assert "cannot reach https://images.invalid/set" in output and SECRET not in output
    assert read_config(home / "out/0")["data"]["url"] == "https://images.invalid/set"
    assert (home / "out/multirun.yaml").exists() and files_with_the_secret(home / "out") == []


@pytest.mark.slow
def test_a_sweep_passes_a_password_on_without_storing_it(home):
    (home / "lab.py").write_text(
        "from equipart_data import load_arrays\n\ndef load(url):\n    assert '@' in url\n    return load_arrays('.')\n"
    )
    overrides = [each for each in guarded(None, "data._target_=lab.load") if not each.startswith("run_dir=")]
    output = succeeds("sweep", "out", *overrides, f"+data.url={URL}") + succeeds("status", "out", "--json")
    assert "1 done" in output and SECRET not in output
    assert files_with_the_secret(home / "out") == []


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: compose_settings([f"+data.url=[{URL}"]), "cannot read"),
        (lambda: compose_settings([f"train.epochs={URL}"]), "must be a whole number"),
        (lambda: compose_settings([f"+hydra.sweeper.storage={URL}"]), r"type \$\{oc\.env:NAME\}"),
        (lambda: expand(["slurm=default", f"slurm.setup=['export https_proxy={URL}']"]), "export it before"),
        (lambda: expand(["slurm=default", f"slurm.setup=['curl https://h/a?sig={SECRET}']"]), "export it before"),
    ],
)
def test_a_refusal_does_not_repeat_a_password(attempt, words):
    with pytest.raises(InputError, match=words) as caught:
        attempt()
    assert SECRET not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("is_renewed", [False, True])
def test_a_run_that_stored_a_password_resumes_and_drops_it(is_renewed, home, monkeypatch):
    equipart.train(guarded("run", f"+data.url={URL}", "train.max_steps=2"))
    monkeypatch.setenv("EQUIPART_CREDENTIALS", "")
    config = read_config(home / "run")
    config["data"]["url"] = URL.replace(SECRET, "expired") if is_renewed else URL
    (home / "run/config.yaml").write_text(yaml.safe_dump(config))
    shutil.rmtree(home / "run/.equipart")  # The first release kept no checksums.
    summary = equipart.train(["run_dir=run", *([f"data.url={URL}"] if is_renewed else [])]).summary
    assert summary["status"] == "done" and "changes" not in summary
    assert "@" not in read_header(max(home.glob("run/checkpoints/*")))["config"]
    assert files_with_the_secret(home / "run") == []
