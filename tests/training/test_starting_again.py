"""What a run keeps between its attempts: its settings before the first checkpoint, and which code it had."""

import importlib
import shutil
import sys

import pytest

import equipart
from commands import equipart as command
from equipart.errors import InputError
from equipart.launch.sweep.jobs import Job
from equipart.storage.records import read_config, read_summary
from equipart.storage.result_folder import ResultFolder
from equipart.training import compose_settings, loop, train
from equipart.training.step import Trainer
from equipart_data import load_arrays
from small_runs import logged, small_overrides, small_run, write_patterns

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_patterns(tmp_path)


def kill(*arguments, at=(Trainer, "train_step")):
    owner, name = at

    def plant():
        import os
        import signal

        setattr(owner, name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))

    (ending,) = command("train", *arguments, before=plant)
    assert ending.status == -9, ending.output


@pytest.mark.parametrize("at", [(Trainer, "train_step"), (loop, "load_source")], ids=["training", "opening the data"])
def test_its_folder_alone_starts_a_killed_run_again(at, home):
    chosen = "train.epochs=1", "preset=small", "encoder=tiny", "views=digits"
    small_run(home, "unbroken", *chosen, method="dino")
    kill(*small_overrides(home, "run", *chosen, method="dino"), at=at)
    (ending,) = command("train", "run_dir=run", "train.device=cpu", "train.workers=0")
    assert ending.status == 0, ending.output
    assert read_config(home / "run") | {"run_dir": None} == read_config(home / "unbroken") | {"run_dir": None}
    assert read_summary(home / "run")["choices"] == read_summary(home / "unbroken")["choices"]
    assert logged(home / "run") == pytest.approx(logged(home / "unbroken"), rel=1e-3)


def test_before_the_first_checkpoint_settings_may_change_but_are_never_dropped(home):
    kill(*small_overrides(home, "run", "seed=5"))
    smaller = compose_settings(["run_dir=run", "train.batch_size=7"])
    assert (smaller.train.batch_size, smaller.seed, smaller.config["data"]["root"]) == (7, 5, str(home))
    with pytest.raises(InputError, match="type the whole command, with data="):
        compose_settings(["run_dir=run", "method=dino"])
    whole = small_overrides(home, "run", method="dino")
    assert compose_settings(whole).config == compose_settings([*whole, "run_dir=null"]).config | {
        "run_dir": str(home / "run")
    }


def test_after_an_error_the_whole_command_may_drop_the_setting_at_fault(home, monkeypatch):
    with pytest.raises(InputError, match="clusters=500 is more"):
        small_run(home, "run", "clusters=500")
    assert compose_settings(["run_dir=run"]).clusters is None
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "train_step", lambda *_: 1 / 0)
        small_run(home, "run", "clusters=5")
    assert compose_settings(["run_dir=run"]).clusters == 5
    assert compose_settings(small_overrides(home, "run")).clusters is None


def test_data_from_python_starts_again_with_its_settings(home):
    source = load_arrays(home)
    equipart.train(
        [each for each in small_overrides(home, "run", "train.max_steps=1") if "data" not in each[:4]], source
    )
    config = read_config(home / "run")
    shutil.rmtree(home / "run/checkpoints")
    for name in ("summary.json", "encoder.safetensors"):
        (home / "run" / name).unlink()
    equipart.train("run_dir=run train.max_steps=1 train.device=cpu train.workers=0", source)
    assert read_config(home / "run") == config


def test_a_sweeps_run_that_never_started_has_its_settings(home):
    settings = compose_settings(small_overrides(home, "null", "seed=4"))
    Job(settings.config, {}, [], choices=settings.request.choices).save(home / "run")
    again = compose_settings(["run_dir=run", "train.device=cpu", "train.workers=0"])
    assert (again.seed, again.train, again.config["data"]["root"]) == (4, settings.train, str(home))


def test_more_epochs_extend_a_finished_run(home):
    small_run(home, "run", "train.epochs=1")
    assert train(compose_settings(["run_dir=run", "train.epochs=2"]))["extended_from"] == [1]


METHOD = """
from equipart.methods import SwAV
from lab_numbers import SCALE

class Scaled(SwAV):
    scale = SCALE
"""


def test_a_change_in_a_methods_source_is_recorded_but_not_one_in_a_comment(home, monkeypatch, capsys):
    monkeypatch.syspath_prepend(home)

    def resume(steps, method, numbers):
        (home / "lab_method.py").write_text(method)
        (home / "lab_numbers.py").write_text(numbers)
        importlib.invalidate_caches()
        try:
            summary = small_run(home, "run", "method._target_=lab_method.Scaled", f"train.max_steps={steps}")
        finally:
            del sys.modules["lab_method"], sys.modules["lab_numbers"]
        return [(change["step"], change["key"]) for change in summary.get("changes", [])]

    assert resume(1, METHOD, "SCALE = 1") == []
    assert resume(2, f'"""Mine."""\n{METHOD}# A comment', "SCALE = 1") == []
    assert resume(3, METHOD, "SCALE = 20") == [(2, "method.code")]
    assert resume(4, METHOD.replace("= SCALE", "= -SCALE"), "SCALE = 20") == [(2, "method.code"), (3, "method.code")]
    assert "from step 3, method.code is" in capsys.readouterr().out


def test_an_upgrade_alone_is_no_change(home):
    summary = small_run(home, "run", "train.max_steps=1")
    ResultFolder(home / "run").write_json("summary.json", summary | {"code": summary["code"] | {"equipart": "earlier"}})
    summary = small_run(home, "run", "train.max_steps=2")
    assert "changes" not in summary
    del summary["code"]  # The releases stored none.
    ResultFolder(home / "run").write_json("summary.json", summary)
    assert "changes" not in small_run(home, "run", "train.max_steps=3")
