"""Sweeps on this machine, with `equipart sweep` and with Hydra's multirun."""

import pickle
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sweep_cases import column, printed, rows, sweep_overrides

from commands import equipart, wait_for
from equipart.errors import InputError
from equipart.launch.sweep.jobs import Job
from equipart.launch.sweep.local import Runner
from equipart.storage.records import read_config, read_summary
from scripted import cue, scripted
from small_runs import logged, small_overrides, write_patterns

pytestmark = pytest.mark.slow


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # A sweep adds the working folder.
    return write_patterns(tmp_path)


def test_runs_fail_are_cancelled_and_resume_on_other_ranks(data, tmp_path):
    folder, cues = tmp_path / "my sweep", tmp_path / "cues"
    command = ["sweep", folder, *sweep_overrides(data, *scripted(cues))]
    cue(cues, "raise", step=3, seed=0)
    waiting = cue(cues, "await_signal", step=7, seed=1)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(equipart, *command, "seed=0,1", "--at-once=2")
        try:
            wait_for(lambda: first.done() or (waiting.exists() and column(folder, "status") == ["failed", "running"]))
            assert "skip   running" in printed(*command, "seed=0,1", "--dry-run")
        finally:
            assert "cancelled 1 of 2 runs" in printed("sweep", folder, "--cancel")
    (ending,) = first.result()
    assert ending.status == 1 and "LookupError: no such batch" in ending.output
    assert (column(folder, "status"), column(folder, "step")[1]) == (["failed", "cancelled"], 7)

    (ending,) = equipart(*command, "seed=1", "--ranks=2")
    assert ending.status == 0, ending.output
    assert (column(folder, "status"), column(folder, "restarts")) == (["failed", "done"], [0, 1])
    resumed = Path(rows(folder)[1]["run_dir"])
    assert "2 x cpu" in (resumed / "log.txt").read_text() and logged(resumed, "step") == list(range(1, 21))
    plan = [line.split()[:2] for line in printed(*command, "seed=0,1,2", "--dry-run").splitlines()[:3]]
    assert plan == [["start", "failed"], ["skip", "done"], ["start", "new"]]
    assert "nothing to start" in printed(*command, "seed=1", "train.log_every=5")


def test_a_bad_fifth_run_of_six_starts_nothing(data, tmp_path):
    with pytest.raises(InputError, match=r"run 5 of 6 \(optim.lr=-1\): optim.lr must be .* Nothing was started"):
        printed("sweep", tmp_path / "sweep", *sweep_overrides(data, "optim.lr=1,2,3,4,-1,6"))
    assert "2 to start" in printed("sweep", tmp_path / "sweep", *sweep_overrides(data, "seed=0,1"), "--dry-run")
    assert not (tmp_path / "sweep").exists()


def test_unusual_values_arrive_unchanged_in_short_distinct_folders(data, tmp_path, monkeypatch):
    values = ["a b", "a=b", "a/b", "c/b", "$(touch x); =1,2", "x" * 300 + "1", "x" * 300 + "2"]
    typed = ",".join(f"'{value}'" for value in values)
    monkeypatch.setattr(Runner, "run", lambda *_, **__: None)
    command = ["sweep", tmp_path / "sweep", *sweep_overrides(data, scripted("")[0], f"+method.cues={typed},[1,2]")]
    printed(*command)
    folders = list(map(Path, column(tmp_path / "sweep", "run_dir")))
    assert all(len(folder.name) < 64 and shlex.quote(folder.name) == folder.name for folder in folders)
    arrived = [Job.load(folder).config["method"]["cues"] for folder in folders]
    assert sorted(arrived, key=str) == sorted([*values, [1, 2]], key=str)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["seed=0,1"], "folder comes first"),
        (["100%"], "cannot contain '%'"),
        (["train.npz"], "train.npz is not a folder"),
        ([".", "--cancel"], "holds no sweep"),
        (["new", "slurm=default", "--ranks=2"], "are for this machine"),
        (["new", "parallel.spatial=2"], "does not divide"),
    ],
)
def test_a_misuse_is_named(data, monkeypatch, arguments, words):
    monkeypatch.chdir(data)
    with pytest.raises(InputError, match=words):
        printed("sweep", *arguments)


def test_a_multirun_returns_each_runs_score_to_the_sweeper(data, tmp_path):
    keep_results = "+hydra.callbacks.keep._target_=hydra.experimental.callbacks.PickleJobInfoCallback"
    overrides = small_overrides(data, tmp_path / "runs", "seed=3,4", keep_results, "hydra.output_subdir=.hydra")
    (ending,) = equipart("train", "-m", *overrides, cwd=tmp_path)
    assert ending.status == 0, ending.output
    for job, seed in enumerate([3, 4]):
        run_dir = tmp_path / "runs" / str(job)
        result = pickle.loads((run_dir / ".hydra/job_return.pickle").read_bytes())
        assert (read_config(run_dir)["seed"], result.return_value) == (seed, read_summary(run_dir)["acc"])
    assert column(tmp_path / "runs", "status") == ["done", "done"]
