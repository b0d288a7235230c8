"""The command lines that made the archives, typed again. `make.py` has them."""

import json

import pytest
import yaml

from commands import equipart
from equipart.common import precision as precision_module
from equipart.storage.records import read_config, read_summary
from small_runs import METHODS, logged, small_overrides

pytestmark = pytest.mark.slow
first_release_only = pytest.mark.parametrize("stored", ["version_1"], indirect=True)


@pytest.fixture
def home(stored):
    """The archive, as if it had been made in the folder where it lies."""
    for path in [*stored.rglob("*.yaml"), *stored.rglob("*.json")]:
        path.write_text(path.read_text().replace("/moved", str(stored)))
    return stored


def typed(home, *arguments, **options):
    (ending,) = equipart(*arguments, cwd=home, **options)
    assert ending.status == 0, ending.output
    return ending.output


def pretend_bf16():
    precision_module.has_fast_bf16 = lambda device: True


def unbroken_losses(run_dir):
    return [json.loads(line)["loss"] for line in run_dir.with_suffix(".jsonl").read_text().splitlines()]


@pytest.mark.parametrize("method", METHODS)
def test_a_run_resumes(home, method):
    overrides = small_overrides(".", f"runs/{method}", "train.precision=fp64", "train.max_steps=9", method=method)
    assert "from step 7" in typed(home, "train", *overrides)
    assert logged(home / "runs" / method) == pytest.approx(unbroken_losses(home / "runs" / method), rel=1e-6)


@pytest.mark.parametrize("stored", ["version_1.1"], indirect=True)
def test_a_run_from_weights_resumes_and_is_compared_with_its_start(home):
    run_dir = home / "runs/from_weights"
    start = read_summary(run_dir)["initial"]
    assert "from step 7" in typed(home, "train", "run_dir=runs/from_weights", "train.max_steps=9")
    assert logged(run_dir) == pytest.approx(unbroken_losses(run_dir), rel=1e-6)
    assert f"knn from {start['knn']:.3f}" in read_summary(run_dir)["gain"]["words"]


@first_release_only
def test_its_folder_alone_resumes_a_run_whose_config_lacks_keys(home):
    run_dir = home / "runs/dino"
    config = read_config(run_dir)
    del config["clusters"], config["parallel"], config["optim"]["final_lr_fraction"], config["eval"]["knn_k"]
    del config["method"]["centre_momentum"], config["views"]["large"]["solarize"], config["encoder"]["grid"]
    (run_dir / "config.yaml").write_text(yaml.safe_dump(config))
    assert "step 7" in typed(home, "eval", "runs/dino")
    typed(home, "train", "run_dir=runs/dino", "train.max_steps=9", "method.centre_momentum=0.9")
    assert logged(run_dir) == pytest.approx(unbroken_losses(run_dir), rel=1e-6)


def test_another_method_is_refused_though_the_run_recorded_no_choices(home):
    (ending,) = equipart("train", *small_overrides(".", "runs/deepcluster", method="sela"), cwd=home)
    assert ending.status == 1 and "holds a run with other settings" in ending.output


@first_release_only
def test_a_run_that_stored_auto_goes_on_in_fp32(home):
    run_dir = next(home.glob("sweep/seed-0*"))
    summary = read_summary(run_dir) | {"status": "stopped"}
    (run_dir / "summary.json").write_text(json.dumps(summary))
    assert read_config(run_dir)["train"]["precision"] == "auto"
    assert "precision fp32" in typed(home, "train", f"run_dir={run_dir}", "train.device=cpu", before=pretend_bf16)
    assert read_config(run_dir)["train"]["precision"] == "fp32"


def test_a_sweep_has_nothing_to_do(home):
    overrides = small_overrides(None, None, "train.epochs=1", "train.batch_size=512", kind="digits")
    overrides = [each for each in overrides if not each.endswith("=None")]
    assert "2 runs (2 done), of which 0 to start" in typed(home, "sweep", "sweep", *overrides, "seed=0,1")


@pytest.mark.parametrize("encoder", [["--encoder", "runs/swav"], []], ids=["same", "left out"])
def test_clusters_keep_their_embeddings_on_hardware_with_bf16(home, encoder):
    command = "cluster", "train.npz", "--k", 4, "--out", "clusters", "--method", "neighbours", "--device", "cpu"
    output = typed(home, *command, *encoder, before=pretend_bf16)
    assert "70 images, 70 of them embedded already" in output and "in fp32" in output
