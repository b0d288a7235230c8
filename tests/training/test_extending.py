"""A larger `train.epochs` extends a finished run."""

import shutil
from pathlib import Path

import pytest
import torch

from commands import assert_same_run, equipart
from equipart.errors import InputError
from equipart.storage.records import read_config, read_summary
from equipart.training import train
from equipart.training.evaluate import evaluate
from small_runs import assert_same_steps, compose_quickly, last_state, logged, small_run, write_patterns

LONG = "train.epochs=6"
RECIPE = "optim.warmup_epochs=1.8", "train.precision=fp64", "train.checkpoint_every=5"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("finished")
    small_run(data, run_dir, "train.epochs=2", *RECIPE, method="dino")
    clusters = range(read_summary(run_dir)["clusters"])
    (run_dir / "names.csv").write_text("cluster,name\n" + "".join(f"{each},kind {each}\n" for each in clusters))
    with (run_dir / "clusters.csv").open("a") as file:
        file.write("mine,0,1\n")
    evaluate(run_dir)
    return run_dir


@pytest.fixture(scope="module")
def extended(finished, tmp_path_factory):
    run_dir = shutil.copytree(finished, tmp_path_factory.mktemp("extended") / "run")
    resume(run_dir, LONG)
    return run_dir


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def resume(run_dir, *overrides):
    return train(compose_quickly([f"run_dir={run_dir}", "train.device=cpu", "train.workers=0", *overrides]))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != ".lock"}


def test_all_that_the_finished_run_stored_is_kept_as_a_run(finished, extended):
    kept = extended / "epochs_2"
    assert files(kept) == files(finished)
    torch.testing.assert_close(last_state(kept), last_state(finished), atol=0, rtol=0)
    assert resume(kept) == read_summary(finished)

    summary = read_summary(extended)
    assert (summary["status"], summary["step"], summary["extended_from"]) == ("done", 30, [2])
    assert logged(extended, "step") == list(range(1, 31)) and logged(extended)[:10] == logged(finished)
    assert files(extended)["encoder.safetensors"] != files(kept)["encoder.safetensors"]
    assert ",kind " in (extended / "names.csv").read_text()


def test_the_rate_warms_up_to_that_of_a_run_of_the_new_length(data, extended, tmp_path):
    small_run(data, tmp_path, LONG, *RECIPE, method="dino")
    rates, planned = logged(extended, "lr"), logged(tmp_path, "lr")
    assert rates[16:] == planned[16:]  # The warm-up is 0.3 of the run, and so 6 of the 20 added steps.
    shares = [(rate - rates[9]) / (goal - rates[9]) for rate, goal in zip(rates[10:16], planned[10:16], strict=True)]
    assert shares == pytest.approx([step / 6 for step in range(1, 7)])


def test_the_teacher_follows_again_and_the_optimiser_goes_on(finished, extended):
    before, after = last_state(finished), last_state(extended)
    name = next(name for name in before if name.startswith("method.teacher") and name.endswith("weight"))
    assert not torch.equal(before[name], after[name])
    assert max(int(value) for name, value in after.items() if name.startswith("optimizer.step.")) == 30


def test_an_extension_resumes_exactly_even_if_its_config_and_summary_are_lost(run, extended):
    resume(run, LONG, "train.max_steps=10")
    for name in ("config.yaml", "summary.json"):
        (run / name).unlink()
    resume(run, "train.max_steps=13")
    resume(run, LONG)
    assert_same_run(extended, run)
    assert [path.name for path in run.glob("epochs_*")] == ["epochs_2"]


@pytest.mark.parametrize("name", ["config.yaml", "summary.json"])
def test_a_kill_while_the_extension_begins_loses_nothing(run, extended, monkeypatch, name):
    replace = Path.replace

    def die(path, target):
        if target == run / name:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(Path, "replace", die)
        resume(run, LONG)
    resume(run, LONG)
    assert_same_run(extended, run)


@pytest.mark.slow
def test_three_ranks_take_the_steps_of_one(ranks, run, extended):
    ranks(3).run(resume, run, LONG)
    assert_same_steps(run, extended)


def test_it_can_be_extended_again_by_its_whole_command(data, extended, tmp_path):
    run = shutil.copytree(extended, tmp_path / "run")
    summary = small_run(data, run, "train.epochs=7", *RECIPE, method="dino")
    assert (summary["step"], summary["extended_from"]) == (35, [2, 6])
    assert [read_config(run / name)["train"]["epochs"] for name in ("epochs_2", "epochs_6", ".")] == [2, 6, 7]


def test_what_is_no_extension_is_refused_and_changes_nothing(run):
    before = files(run)
    for overrides, words in {("train.epochs=1",): "was 2 and is now 1", (LONG, "optim.lr=1"): "optim.lr was"}.items():
        with pytest.raises(InputError, match=words):
            resume(run, *overrides)
    for words in ("lost its checkpoint of step 10", "no checkpoint to go on from"):
        max(run.glob("checkpoints/step_*")).unlink()
        with pytest.raises(InputError, match=words):
            resume(run, LONG)
    assert files(run) == before and not list(run.glob("epochs_*"))


def test_the_copy_has_its_own_length_if_an_edit_extends_the_run(run):
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("  epochs: 2\n", "  epochs: 3\n"))
    assert resume(run)["extended_from"] == [2]
    assert read_config(run / "epochs_2")["train"]["epochs"] == 2
    assert "extended_from" not in resume(run / "epochs_2")


@pytest.mark.slow
def test_a_multirun_does_not_extend_the_run_that_has_its_jobs_number(finished, tmp_path):
    shutil.copytree(finished, tmp_path / "many/0")
    (ending,) = equipart("train", "-m", f"run_dir={tmp_path / 'many'}", "train.epochs=3,4")
    assert ending.status == 1 and "is a run of 2 epochs, not 3" in ending.output
    assert not (tmp_path / "many/0/epochs_2").exists()
