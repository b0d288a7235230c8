"""Jobs on a real SLURM with four nodes: the one that `scripts/local_slurm.sh` runs, and never a user's own cluster."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from sweep_cases import column, printed, rows, sweep_overrides

from commands import ROOT, assert_same_run, equipart, wait_for
from equipart.errors import InputError
from equipart.storage.records import read_summary
from equipart.training.checkpoints import Checkpoints
from scripted import ANNOUNCEMENT, cue, scripted
from small_runs import small_overrides, write_patterns

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "scripts/local_slurm.sh"


@pytest.fixture(scope="module")
def configuration():
    given = Path(os.environ.get("SLURM_CONF", ""))
    if given.is_file() and "ClusterName=equipart\n" in given.read_text():
        yield given
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Sockets need a short path.
        start = subprocess.run([SCRIPT, "start", folder], capture_output=True, text=True)
        if start.returncode:
            pytest.skip(f"needs a local SLURM: {start.stderr.strip()}")
        yield Path(folder, "slurm.conf")
        subprocess.run([SCRIPT, "stop", folder], check=True)


@pytest.fixture(autouse=True)
def command(configuration, tmp_path, monkeypatch):
    """Runs `equipart` in a user's folder, which holds data and the module `scripted`."""
    variables = {"SLURM_CONF": str(configuration), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(write_patterns(tmp_path))
    shutil.copy(ROOT / "tests/scripted.py", tmp_path)

    def run(*arguments):
        (ending,) = equipart(
            *arguments, cwd=tmp_path, variables=lambda _: variables, before=lambda: sys.path.insert(0, str(tmp_path))
        )
        assert ending.status == 0, ending.output
        return ending.output

    yield run
    for partition in ("normal", "gpus"):
        ask("scancel", f"--partition={partition}")
    wait_until_idle()
    for log in [*tmp_path.rglob("log.txt"), *tmp_path.rglob("*.out")]:
        print(log, log.read_text(), sep="\n")


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def queue():
    return ask("squeue", "--noheader", "--array", "--format=%i").split()


def wait_until_idle():
    wait_for(lambda: not queue())


def wait_for_cue(taken):
    wait_for(lambda: taken.exists() or not queue())
    assert taken.exists(), "the jobs ended first"


def is_requeued(job):
    return bool(
        re.search(r"JobState=(PENDING|RUNNING).* Restarts=1", ask("scontrol", "--oneliner", "show", "job", job))
    )


def test_a_preempted_two_node_job_equals_its_twin_and_later_edits_reach_neither(command, tmp_path):
    folder, cues, recipe = tmp_path / "my sweep", tmp_path / "cues", tmp_path / "conf/experiment/mine.yaml"
    recipe.parent.mkdir(parents=True)
    recipe.write_text("# @package _global_\nclusters: 3")
    swept = "train.keep_checkpoints=1,2"  # It changes no result, so the runs are twins.
    overrides = sweep_overrides(tmp_path, *scripted(cues), swept, "experiment=mine", "--config-dir=conf")
    waiting = cue(cues, "await_signal", step=8)
    assert "2 to start" in command("sweep", folder, *overrides, "slurm=default", "slurm.nodes=2")
    recipe.write_text("# @package _global_\nclusters: 5")
    (tmp_path / "scripted.py").write_text("raise RuntimeError('edited')")

    wait_for_cue(waiting)
    assert column(folder, "status") == ["running", "queued"]
    ask("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
    wait_until_idle()

    assert (column(folder, "status"), column(folder, "restarts")) == (["done"] * 2, [1, 0])
    preempted, twin = run_dirs = list(map(Path, column(folder, "run_dir")))
    log = (preempted / "log.txt").read_text()
    assert "stopped by SIGTERM at step 9" in log and "from step 9" in log
    assert log.count("2 x cpu") == log.count(ANNOUNCEMENT) == 2
    assert [read_summary(run_dir)["clusters"] for run_dir in run_dirs] == [3, 3]
    assert_same_run(twin, preempted)


def test_signals_requeue_a_cancelled_job_stays_cancelled_and_a_failure_is_named(command, tmp_path):
    folder, cues = tmp_path / "sweep", tmp_path / "cues"
    sweep = ["sweep", folder, *sweep_overrides(tmp_path, *scripted(cues), "seed=range(4)"), "slurm=default"]
    cue(cues, "SIGUSR2", step=8, seed=0)
    cue(cues, "SIGTERM", step=8, seed=1)
    waiting = cue(cues, "await_signal", step=8, seed=2)
    cue(cues, "raise", step=3, seed=3)
    command(*sweep)
    jobs = column(folder, "slurm_job")
    assert "nothing to start" in command(*sweep)
    for job in jobs[:2]:
        wait_for(lambda job=job: is_requeued(job) or job not in queue())
        ask("scontrol", "hold", job)
    wait_for_cue(waiting)
    ask("scancel", jobs[2])
    wait_for(lambda: not set(jobs[2:]) & set(queue()))

    assert column(folder, "status") == ["queued", "queued", "cancelled", "failed"]
    assert [Checkpoints(Path(row["run_dir"])).steps() for row in rows(folder)] == [[8], [8], [8], []]
    assert rows(folder)[3]["reason"] == "LookupError: no such batch"
    assert "cancelled 2 of 4" in printed("sweep", folder, "--cancel")
    assert not queue() and column(folder, "status") == ["cancelled"] * 3 + ["failed"]


def test_what_slurm_refuses_is_one_error_and_leaves_no_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(InputError, match="one of: normal, urgent"):
        printed("sweep", "sweep", "slurm=default", "slurm.partition=gpu")
    with pytest.raises(InputError, match=r"slurm\.nodes=3 is more than the 2"):
        printed("sweep", "sweep", "slurm=default", "slurm.nodes=3")
    with pytest.raises(InputError, match="nothing was submitted: sbatch: error: Memory"):
        printed("sweep", "sweep", *sweep_overrides(tmp_path), "slurm=default", "slurm.memory_gb=999")
    assert not queue() and not rows("sweep")


def test_hydras_own_launcher_saves_and_requeues(command, tmp_path):
    cue(tmp_path / "cues", "SIGUSR2", step=8)
    overrides = small_overrides(tmp_path, tmp_path / "runs", *scripted(tmp_path / "cues"), "clusters=3")
    command("train", "-m", "hydra/launcher=submitit_slurm", *overrides)
    assert (column("runs", "status"), column("runs", "restarts")) == (["done"], [1])
    assert read_summary(tmp_path / "runs/0")["clusters"] == 3


def test_the_sbatch_example_saves_and_requeues_before_its_time_limit(tmp_path):
    waiting = cue(tmp_path / "cues", "await_signal", step=8)
    overrides = small_overrides(tmp_path, tmp_path / "run", *scripted(tmp_path / "cues"))
    job = ask("sbatch", "--parsable", ROOT / "scripts/train.sbatch", *overrides)
    wait_for_cue(waiting)
    ask("scancel", "--batch", "--signal=USR1", job)
    wait_for(lambda: is_requeued(job) or not queue())
    assert is_requeued(job) and Checkpoints(tmp_path / "run").steps() == [9]
    output = (tmp_path / f"slurm-{job}.out").read_text()
    assert "2 x cpu" in output and "Traceback" not in output
    assert "stopped by SIGUSR1 at step 9" in output and "SIGTERM" not in output  # A requeue sends SIGTERM.


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ["gpu1 2 0,1", "gpu2 1 0"]),
        ("--gpus-per-node=1", ["gpu1 1 0", "gpu2 1 0"]),
        ("--gpus=3", ["gpu1 2 0,1", "gpu2 1 0"]),
        ("--gpus-per-task=1", ["gpu1 2 0,1", "gpu2 1 0"]),
        ("--nodes=1 --array=0-1", ["gpu1 2 0,1", "gpu2 1 0"]),
        ("--nodes=1 --gres=gpu:a100:2 --ntasks-per-node=2", ["gpu1 2 0,1"]),
    ],
)
def test_the_sbatch_example_starts_a_rank_for_each_gpu_and_gives_it_to_the_step(tmp_path, monkeypatch, flags, expected):
    torchrun = tmp_path / "bin/torchrun"
    torchrun.parent.mkdir()
    torchrun.write_text("""#!/bin/sh
        until [ "$1" = --nproc-per-node ]; do shift; done
        echo "$SLURMD_NODENAME $2 $CUDA_VISIBLE_DEVICES" >>steps
        [ "$SLURM_CPU_BIND_TYPE" = none ] && exit 7""")
    torchrun.chmod(0o755)
    monkeypatch.setenv("PATH", f"{torchrun.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_CPU_BIND", "threads")  # as a cluster's default may be
    job = ask("sbatch", "--parsable", "--partition=gpus", *flags.split(), ROOT / "scripts/train.sbatch")
    wait_until_idle()
    assert sorted((tmp_path / "steps").read_text().splitlines()) == expected
    assert "ExitCode=7:0" in ask("scontrol", "show", "job", job)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this SLURM hides no real GPU from a step")
def test_a_step_without_the_gpus_of_its_job_is_refused():
    step = ["srun", "--partition=gpus", "--exclusive", "equipart", "train"]
    ending = subprocess.run(step, capture_output=True, text=True)
    assert ending.returncode and "this job holds GPUs, but torch" in ending.stderr


@pytest.mark.parametrize(
    ("overrides", "request_", "ranks"),
    [
        (["slurm.gpu_type=v100"], "gpu:v100:1", 1),
        (["slurm.sbatch={gpus-per-node:'a100:2'}"], "gpu:a100:2", 2),
        (["slurm.sbatch.gres='gpu:2'", "slurm.gpu_type=a100"], "gpu:a100:2", 2),
        (["slurm.sbatch.gpus=2", "slurm.nodes=2"], "gpu:1", 2),
    ],
)
def test_a_sweep_asks_for_the_gpus_that_were_typed(command, tmp_path, monkeypatch, overrides, request_, ranks):
    monkeypatch.setenv("SBATCH_PARTITION", "normal")
    flags = ["slurm.sbatch.partition=gpus", "slurm.sbatch.hold=true", "slurm.sbatch.cpus_per_task=1"]
    command("sweep", "sweep", *sweep_overrides(tmp_path), "slurm=default", *overrides, *flags)
    job = ask("scontrol", "show", "job", *column("sweep", "slurm_job"))
    assert re.search(rf"TresPerNode=gres.{request_}\s", job + "\n")
    assert f"NumTasks={ranks} CPUs/Task=1 " in job and "Partition=gpus " in job


@pytest.fixture
def small_arrays(configuration):
    original = configuration.read_text()
    configuration.write_text(f"{original}MaxArraySize=2\n")
    ask("scontrol", "reconfigure")
    yield
    configuration.write_text(original)
    ask("scontrol", "reconfigure")


def test_a_sweep_of_several_arrays_keeps_its_limit_and_is_cancelled_and_resumed(command, small_arrays, tmp_path):
    sweep = ["sweep", "sweep", *sweep_overrides(tmp_path, "seed=range(5)"), "slurm=default", "slurm.at_once=1"]
    command(*sweep, "slurm.sbatch.hold=true")
    jobs = column("sweep", "slurm_job")
    assert len({job.partition("_")[0] for job in jobs}) == 3 and sorted(queue()) == sorted(jobs)
    assert column("sweep", "status") == ["queued"] * 5 and "nothing to start" in command(*sweep)
    assert "cancelled 5 of 5" in printed("sweep", "sweep", "--cancel") and not queue()

    # Two nodes are free, and a job that finds another at work leaves the folder `overlap`.
    job = "mkdir busy || mkdir overlap; sleep 1; echo >>ran; rmdir busy; exit"
    assert "5 to start" in command(*sweep, f"slurm.setup=['{job}']")
    wait_until_idle()
    assert (tmp_path / "ran").read_text() == "\n" * 5 and not (tmp_path / "overlap").exists()
