"""Signals, kills and damage, in forked processes. `test_interruption_torchrun.py` has the real launcher."""

import json
import os
import resource
import shutil
import signal
import sys
import time

import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from commands import ROOT, assert_same_run, equipart, started
from equipart.clusters.fit import fitter
from equipart.errors import InputError
from equipart.storage.files import is_locked, lock_folder
from equipart.storage.records import read_summary
from equipart.storage.tensor_file import load_tensors
from equipart.training import run
from equipart.training.checkpoints import Checkpoints
from scripted import cue, scripted
from small_runs import logged, small_overrides, small_run, write_patterns

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("unbroken")
    small_run(data, run_dir)
    return run_dir


@pytest.fixture(scope="module")
def stopped_at_14(data, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("stopped")
    small_run(data, run_dir, "train.max_steps=14", "train.checkpoint_every=10")
    return run_dir


@pytest.fixture
def stopped(stopped_at_14, tmp_path):
    """A run with checkpoints of steps 10 and 14."""
    return shutil.copytree(stopped_at_14, tmp_path / "run")


@pytest.fixture
def train(data, tmp_path):
    def command(*overrides, run_dir=tmp_path / "run", **options):
        arguments = small_overrides(data, run_dir, *scripted(tmp_path / "cues"), *overrides)
        return equipart("train", *arguments, cwd=tmp_path, **options)

    return command


def checkpoints(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_each_signal_to_one_rank_stops_both_after_the_next_step(train, tmp_path):
    for step, name, rank in [(3, "SIGTERM", 1), (5, "SIGINT", 0), (8, "SIGUSR1", 1), (12, "SIGUSR2", 1)]:
        cue(tmp_path / "cues", f"{name} {name}", step=step - 1, rank=rank)
        endings = train(ranks=2)
        assert [ending.status for ending in endings] == [0, 0], endings
        assert f"stopped by {name} at step {step}" in endings[0].output
        summary = read_summary(tmp_path / "run")
        assert (summary["status"], summary["stopped_by"], summary["step"]) == ("stopped", name, step)
    assert checkpoints(tmp_path / "run") == ["step_00000008.safetensors", "step_00000012.safetensors"]
    train(ranks=2)
    train(ranks=2, run_dir=tmp_path / "twin")
    assert read_summary(tmp_path / "run")["restarts"] == 4
    assert_same_run(tmp_path / "twin", tmp_path / "run")


def test_a_second_signal_during_the_save_changes_nothing(train, tmp_path):
    def signal_while_saving():
        write = Checkpoints._write
        Checkpoints._write = lambda *arguments: (os.kill(os.getpid(), signal.SIGTERM), write(*arguments))

    cue(tmp_path / "cues", "SIGTERM", step=7)
    (ending,) = train(before=signal_while_saving)
    assert ending.status == 0, ending.output
    assert checkpoints(tmp_path / "run") == ["step_00000007.safetensors"]
    assert load_tensors(tmp_path / "run/checkpoints/step_00000007.safetensors", "checkpoint")[1]["step"] == 7


def signal_in_kmeans():
    kmeans = fitter.spherical_kmeans
    fitter.spherical_kmeans = lambda *given, **named: (signal.raise_signal(signal.SIGINT), kmeans(*given, **named))[1]


def test_a_signal_during_kmeans_in_mid_run_leaves_that_step(train, tmp_path):
    endings = train("eval.every=2", ranks=2, before=signal_in_kmeans)
    assert [ending.status for ending in endings] == [0, 0], endings
    assert checkpoints(tmp_path / "run") == ["step_00000010.safetensors"]
    assert logged(tmp_path / "run", "step") == list(range(1, 11))


def test_a_multirun_ends_at_a_signal_however_late_and_is_continued(train, tmp_path):
    def statuses():
        return [read_summary(tmp_path / "run" / str(job)).get("status") for job in range(3)]

    (ending,) = train("seed=0,1,2", "-m", before=signal_in_kmeans)
    assert ending.status == 0, ending.output
    assert statuses()[1:] == [None, None]
    cue(tmp_path / "cues", "SIGINT", step=6, seed=1)
    (ending,) = train("seed=0,1,2", "-m")
    assert (ending.status, statuses()) == (0, ["done", "stopped", None])
    (ending,) = train("seed=0,1,2", "-m")
    assert statuses() == ["done"] * 3
    assert "is already finished" in ending.output and "from step 6" in ending.output
    assert not (tmp_path / "multirun").exists()


def test_a_signal_before_training_ends_it_at_once_and_quietly(train, tmp_path):
    def signal_while_building():
        run.Run._make_method = lambda *_: signal.raise_signal(signal.SIGINT)

    (ending,) = train(before=signal_while_building)
    assert (ending.status, ending.output) == (130, "")
    assert not read_summary(tmp_path / "run") and not is_locked(tmp_path / "run")


def test_time_limits_save_and_stop(data, tmp_path):
    small_run(data, tmp_path / "saves", "train.checkpoint_minutes=1e-9", "train.keep_checkpoints=3", "train.epochs=2")
    assert Checkpoints(tmp_path / "saves").steps() == [10, 9, 8]
    summary = small_run(data, tmp_path / "stops", "train.max_minutes=1e-9")
    assert (summary["status"], summary["stopped_by"]) == ("stopped", "train.max_minutes")
    assert Checkpoints(tmp_path / "stops").steps() == [summary["step"]] == [1]


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("SIGKILL", "died or froze during step 7"),
        ("raise", "LookupError: no such batch"),
        ("hang", "kept the others waiting"),
    ],
)
def test_a_dead_failed_or_hung_rank_is_named(train, tmp_path, action, words):
    cue(tmp_path / "cues", action, step=7, rank=1)
    patience = ["train.timeout_minutes=0.1"] * (action == "hang")
    first, _ = train("train.checkpoint_every=5", *patience, ranks=2)
    summary = read_summary(tmp_path / "run")
    assert (first.status, summary["status"]) == (1, "failed")
    assert summary["error"].startswith("rank 1 ") and words in summary["error"]
    assert f"error: {summary['error']}" in first.output and "Traceback" not in first.output
    assert Checkpoints(tmp_path / "run").steps() == [5]


def test_a_halved_checkpoint_gives_way_and_each_step_is_logged_once(data, stopped, unbroken, capsys):
    halve(stopped / "checkpoints/step_00000014.safetensors")
    with (stopped / "metrics.jsonl").open("a") as metrics:
        metrics.write('\0\0\0}\n{"step": 15, "lo')
    small_run(data, stopped)
    output = capsys.readouterr()
    assert "step_00000014.safetensors is damaged" in output.err and "from step 10" in output.out
    assert_same_run(unbroken, stopped)
    assert Checkpoints(stopped).steps() == [20, 10]
    events = EventAccumulator(str(stopped / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("train/loss")] == list(range(1, 21))


def test_a_run_without_a_good_checkpoint_does_not_start_over(data, stopped):
    before = (stopped / "metrics.jsonl").read_bytes(), read_summary(stopped)
    newer, older = stopped / "checkpoints/step_00000014.safetensors", stopped / "checkpoints/step_00000010.safetensors"
    halve(newer)
    older.write_bytes(older.read_bytes()[:-1] + bytes([older.read_bytes()[-1] ^ 1]))
    with pytest.raises(InputError, match=r"every checkpoint .* is damaged"):
        small_run(data, stopped)
    shutil.rmtree(stopped / "checkpoints")
    with pytest.raises(InputError, match="lost its checkpoint of step 14"):
        small_run(data, stopped)
    assert before == ((stopped / "metrics.jsonl").read_bytes(), read_summary(stopped))


def test_a_kill_before_the_first_checkpoint_is_mentioned(train, tmp_path):
    cue(tmp_path / "cues", "SIGKILL", step=4)
    assert train()[0].status == -signal.SIGKILL
    assert "with no checkpoint, so it starts again" in train()[0].output
    assert logged(tmp_path / "run", "step") == list(range(1, 21))


def test_a_full_disk_keeps_the_earlier_checkpoints(data, stopped, unbroken):
    size = (stopped / "checkpoints/step_00000014.safetensors").stat().st_size

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size - 100, size - 100))

    (ending,) = equipart("train", *small_overrides(data, stopped, "train.checkpoint_every=3"), before=fill_disk)
    assert ending.status == 1 and "Traceback" not in ending.output, ending.output
    assert "warning: a checkpoint was not saved" in ending.output and "error: cannot write" in ending.output
    assert checkpoints(stopped) == ["step_00000010.safetensors", "step_00000014.safetensors"]
    assert read_summary(stopped)["status"] == "failed"
    small_run(data, stopped)
    assert_same_run(unbroken, stopped)


def test_other_settings_or_images_are_refused_with_the_difference(data, stopped, tmp_path):
    before = {name: (stopped / name).read_bytes() for name in ("config.yaml", "summary.json", "metrics.jsonl")}
    with pytest.raises(InputError, match=r"method\.prototypes was 7 and is now 9"):
        small_run(data, stopped, "method.prototypes=9")
    with pytest.raises(InputError, match=r"other images: 70 with .* now there are 71"):
        small_run(write_patterns(tmp_path, 71), stopped)
    assert before == {name: (stopped / name).read_bytes() for name in before}


def test_a_finished_run_does_nothing_and_says_so(data, unbroken, capsys):
    before = {path: path.stat().st_mtime_ns for path in unbroken.rglob("*")}
    assert small_run(data, unbroken)["status"] == "done"
    assert "already finished" in capsys.readouterr().out
    assert before == {path: path.stat().st_mtime_ns for path in unbroken.rglob("*")}


def test_an_occupied_folder_is_refused_on_every_rank(data, stopped):
    with lock_folder(stopped):
        with pytest.raises(InputError, match="in use"):
            small_run(data, stopped)
        for ending in equipart("train", *small_overrides(data, stopped), ranks=2):
            assert ending.status == 1 and "in use by another live job" in ending.output
    assert read_summary(stopped)["restarts"] == 0


def test_runs_of_the_same_second_get_a_folder_each_and_a_late_rank_joins_its_own(train, tmp_path):
    def rank_1_is_late():
        time.strftime = lambda *_: "2030-01-01_00-00-00"
        time.sleep(2 * (os.environ.get("RANK") == "1"))

    for ranks in (2, 1):
        output = train("train.max_steps=2", run_dir="null", ranks=ranks, before=rank_1_is_late)[0].output
    folders = sorted((tmp_path / "runs").iterdir())
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert [read_summary(folder)["step"] for folder in folders] == [2, 2]
    assert f"repeat the command with run_dir={folders[1]}" in output


def test_a_requeued_slurm_job_keeps_its_unnamed_folder(train, tmp_path):
    cue(tmp_path / "cues", "SIGUSR2", step=3)
    for restarts in "01":
        train(run_dir="null", variables=lambda _, count=restarts: {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": count})
    (folder,) = (tmp_path / "runs").iterdir()
    assert (read_summary(folder)["status"], read_summary(folder)["restarts"]) == ("done", 1)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["-m", "seed=0,1"], "type python train.py -m"),
        (["--nproc_per_node=2"], "type it before train.py"),
        (["slurm=default"], "type equipart sweep DIR slurm=default"),
    ],
)
def test_a_misplaced_flag_gets_advice(arguments, advice):
    (ending,) = equipart("train", *arguments, variables=lambda _: {"TORCHELASTIC_RUN_ID": "none"})
    assert ending.status == 1 and advice in ending.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data=folder"], "data.root needs a value: add data.root=..."),
        (["method=dino", "method.teacher_warmup_epoch=1"], "did you mean method.teacher_warmup_epochs?"),
    ],
)
def test_a_bad_setting_is_one_line(arguments, message):
    (ending,) = equipart("train", *arguments)
    (line,) = ending.output.splitlines()
    assert ending.status == 1 and line.startswith("error: ") and line.endswith(message)


def test_a_checkpoint_is_plain_tensors_and_one_that_is_not_finite_is_not_kept(tmp_path):
    store = Checkpoints(tmp_path)
    store.save(1, {"weight": torch.ones(2)})
    store.save(2, {"weight": torch.tensor([1, torch.nan])})
    with pytest.raises(InputError, match="weight is not finite at step 2"):
        store.wait()
    content = (tmp_path / "checkpoints/step_00000001.safetensors").read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    assert store.steps() == [1] and {"version", "checksum", "step"} <= header["__metadata__"].keys()


def test_faults_at_random_moments_lose_nothing(tmp_path):
    with started(sys.executable, ROOT / "scripts/inject_faults.py", "--trials=10", "--ranks=1", cwd=tmp_path) as script:
        assert script.wait(900) == 0
    assert script.output.read_text().count(": 1 ") == 10


def test_kills_at_random_moments_change_nothing(data, tmp_path):
    overrides = small_overrides(data, None, "train.epochs=12", "train.checkpoint_every=1")
    with started(
        sys.executable, ROOT / "scripts/kill_and_continue.py", "--kills=4", *overrides, cwd=tmp_path
    ) as script:
        assert script.wait(900) == 0
    output = script.output.read_text()
    assert "4 kills" in output and "1 in a save" in output and output.count("identical") == 4
