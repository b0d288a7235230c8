"""Sweeps whose files are damaged or edited, and whose jobs or scheduler do not answer."""

import copy
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from sweep_cases import printed, rows, sweep_overrides

from equipart.errors import InputError
from equipart.launch.sweep import slurm
from equipart.launch.sweep.grid import expand
from equipart.launch.sweep.jobs import Job
from equipart.launch.sweep.local import Runner
from equipart.launch.sweep.start import place_jobs
from equipart.launch.sweep.status import find_runs, survey
from equipart.launch.sweep.status_tables import print_json, print_tables
from equipart.storage.records import read_summary
from small_runs import small_run, write_patterns

ABSENT = object()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A sweep of two runs that stopped after a step."""
    data = write_patterns(tmp_path_factory.mktemp("original"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "run", lambda *_, **__: None)
        printed("sweep", data / "sweep", *sweep_overrides(data, "seed=0,1", "train.max_steps=1"))
    shutil.rmtree(data / "sweep/code")
    for seed, run_dir in enumerate(sorted(data.glob("sweep/seed-*"))):
        small_run(data, run_dir, f"seed={seed}", "train.max_steps=1")
    return data


@pytest.fixture
def run_dir(original, tmp_path):
    return min(shutil.copytree(original / "sweep", tmp_path / "sweep").glob("seed-*"))


@pytest.fixture
def sweep_again(original, run_dir, monkeypatch):
    monkeypatch.setattr(Runner, "run", lambda *_, **__: None)
    return lambda: printed("sweep", run_dir.parent, *sweep_overrides(original, "seed=0,1", "train.max_steps=2"))


def damaged_versions(record, inner):
    """`record` with each field, and each field of `record[inner]`, absent or of another type."""
    for parent, key in [*((None, key) for key in record), *((inner, key) for key in record[inner])]:
        for value in (ABSENT, None, "text", -99, float("nan"), {"a": [1]}):
            damaged = copy.deepcopy(record)
            node = damaged[parent] if parent else damaged
            node[key] = value
            if value is ABSENT:
                del node[key]
            yield json.dumps(damaged)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "inner"), [("summary.json", "health"), ("job.json", "config")])
def test_no_damaged_field_hides_the_other_runs(run_dir, name, inner):
    for path in run_dir.parent.glob("*/config.yaml"):
        path.unlink()  # Parsing it would take most of the time.
    job = Job.load(run_dir)
    for text in damaged_versions(json.loads((run_dir / name).read_text()), inner):
        (run_dir / name).write_text(text)
        states = survey(find_runs(run_dir.parent))
        assert states[1].status == "stopped"
        print_json(states, None)
        print_tables(run_dir.parent, states)
        if name == "job.json":
            with suppress(InputError):
                place_jobs(run_dir.parent, [copy.deepcopy(job)], {run_dir: Job.load(run_dir)})


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("summary.json", '{"version": 1, "status": "done", "acc": "high"}', "damaged: acc cannot be 'high'"),
        ("summary.json", '{"version": 1}', "damaged: it has no status"),
        ("job.json", "", "job.json is damaged"),
        ("config.yaml", "[", "config.yaml is damaged"),
        ("summary.json", None, "Is a directory"),
    ],
)
def test_status_names_a_damaged_file(run_dir, name, content, words):
    (run_dir / name).unlink()
    if content is None:
        (run_dir / name).mkdir()
    else:
        (run_dir / name).write_text(content)
    damaged, whole = rows(run_dir.parent)
    assert (damaged["status"], whole["status"]) == ("failed", "stopped") and words in damaged["reason"]


def test_odd_metrics_lines_stop_neither_status_nor_a_resume(original, run_dir):
    with (run_dir / "metrics.jsonl").open("ab") as file:
        file.write(b'{"note": "mine"}\n[1]\n{"step": null}\n{"step": "one"}\n\xff\x00\n\n')
    assert rows(run_dir)[0]["status"] == "stopped"
    assert small_run(original, run_dir, "train.max_steps=2")["step"] == 2
    assert b'{"note": "mine"}' in (run_dir / "metrics.kept-1.jsonl").read_bytes()


@pytest.mark.parametrize("edit", [lambda text: text[:100], lambda text: text.replace("{", '{"note": "mine",', 1)])
def test_a_job_file_that_was_changed_is_kept(run_dir, sweep_again, capsys, edit):
    changed = edit((run_dir / "job.json").read_text())
    (run_dir / "job.json").write_text(changed)
    sweep_again()
    assert (run_dir / "job.kept-1.json").read_text() == changed and "kept as job.kept-1.json" in capsys.readouterr().err
    assert Job.load(run_dir).config["train"]["max_steps"] == 2 and read_summary(run_dir)["step"] == 1


def test_a_job_file_from_before_there_were_records_is_replaced(run_dir, sweep_again):
    shutil.rmtree(run_dir / ".equipart")
    sweep_again()
    assert Job.load(run_dir).config["train"]["max_steps"] == 2 and not list(run_dir.parent.rglob("*.kept-*"))


def test_a_sweep_from_a_newer_release_is_left_alone(run_dir, sweep_again):
    (run_dir / "job.json").write_text('{"version": 99}')
    with pytest.raises(InputError, match="newer equipart"):
        sweep_again()


def test_a_job_that_ignores_the_request_to_stop_is_killed(run_dir, monkeypatch, capsys):
    def start_frozen(runner, *_):
        process = subprocess.Popen(["sleep", "600"], start_new_session=True)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        (runner.folder / "cancel").touch()
        return process

    monkeypatch.setattr(Runner, "_start", start_frozen)
    job = Job.load(run_dir)
    job.config["train"]["timeout_minutes"] = 0.001
    with Runner(run_dir.parent, run_dir, 1) as runner:
        runner.add(run_dir, job)
        runner.run([{}], on_end=print)
    assert "has not stopped within train.timeout_minutes" in capsys.readouterr().err
    assert "signal 9" in rows(run_dir)[0]["reason"]


@pytest.fixture
def fake_slurm(tmp_path, monkeypatch):
    """Puts shell scripts in the place of SLURM's commands."""

    def install(**scripts):
        for name, script in {"srun": "", "scontrol": "", "sinfo": "echo 'gpu*|1|8|gpu:2|infinite'", **scripts}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return install


def test_a_scheduler_that_does_not_answer_is_named(run_dir, fake_slurm, monkeypatch, capsys):
    fake_slurm(squeue="exec sleep 600", sbatch="exec sleep 600")
    profile = slurm.fit_to_cluster(expand(["slurm=default"]).profile)
    monkeypatch.setattr(slurm, "_QUERY_SECONDS", 0.1)
    monkeypatch.setattr(slurm, "_SUBMIT_SECONDS", 1)
    job = Job.load(run_dir)
    with pytest.raises(InputError, match="sbatch did not answer within 1 s"):
        slurm.submit(run_dir.parent, {run_dir: job}, run_dir, profile)
    job.slurm_job = "7_0"
    job.slurm_name = "sweep"
    job.save(run_dir)
    assert len(rows(run_dir.parent)) == 2 and "squeue did not answer" in capsys.readouterr().err


@pytest.mark.parametrize(("override", "device"), [("seed=0", "cuda"), ("slurm.gpus_per_node=0", "auto")])
def test_a_job_that_is_given_gpus_must_use_them(tmp_path, fake_slurm, override, device):
    fake_slurm(sbatch="echo Submitted batch job 7")
    printed("sweep", tmp_path / "sweep", "slurm=default", override)
    (submitted,) = (tmp_path / "sweep").rglob("*_submitted.pkl")
    assert pickle.loads(submitted.read_bytes()).args[1]["train"]["device"] == device


def test_no_flag_of_the_users_is_followed_by_one_of_ours(tmp_path, fake_slurm):
    fake_slurm(sbatch=f'cp "$1" {tmp_path}/script; echo Submitted batch job 7')
    flags = "{gres:'scratch:9,gpu:2',cpus_per_task:3,requeue:false,mem:9G,open-mode:truncate}"
    printed("sweep", tmp_path / "sweep", "slurm=default", f"slurm.sbatch={flags}")
    script = (tmp_path / "script").read_text()
    assert set(re.findall(r"--((?:g|cpus|mem|open|no-|requeue|ntasks)\S*)", script)) == {
        *("gres=scratch:9,gpu:2", "cpus-per-task=3", "no-requeue", "mem=9G", "open-mode=truncate", "ntasks-per-node=2")
    }


@pytest.mark.parametrize(("override", "minutes"), [("slurm.minutes=30", 30), ("seed=0", 26 * 60)])
def test_sbatchs_variables_count_where_the_profile_is_silent(tmp_path, fake_slurm, monkeypatch, override, minutes):
    fake_slurm(sbatch=f'env | cat - "$1" >{tmp_path}/asked; echo Submitted batch job 7')
    variables = {"TIMELIMIT": "1-2", "MEM_PER_NODE": "1G", "ARRAY_INX": "0-9", "GRES": "scratch:9,gpu:1", "QOS": "low"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    printed("sweep", tmp_path / "sweep", "slurm=default", "slurm.memory_gb=2", "slurm.gpus_per_node=2", override)
    asked = set(re.findall(r"(?:SBATCH_|--(?=time|mem|gres|gpus))(\S+)", (tmp_path / "asked").read_text()))
    assert asked == {f"time={minutes}", "mem=2048M", "gres=scratch:9,gpu:2", "QOS=low"}


def test_slurms_logs_are_listed_once_for_all_runs(tmp_path, fake_slurm, monkeypatch):
    fake_slurm(sbatch="echo Submitted batch job 7", squeue="")
    printed("sweep", tmp_path / "sweep", "slurm=default", "seed=range(3)")
    (launch,) = (tmp_path / "sweep/slurm").iterdir()
    (launch / "7_1_0_log.out").write_text("srun: error: no such node\n")
    listed = []
    monkeypatch.setattr(slurm, "list_logs", lambda path, real=slurm.list_logs: listed.append(path) or real(path))
    assert [row["reason"] for row in rows(tmp_path / "sweep")] == [None, "no such node", None]
    assert len(listed) == 1


def test_arrays_share_the_limit_and_those_that_slurm_took_are_not_submitted_again(tmp_path, fake_slurm):
    fake_slurm(
        scontrol="echo 'MaxArraySize = 1001'; echo 'SchedulerParameters = defer,max_array_tasks=2'",
        squeue='for job in 1 2 3; do echo "${job}_0|PENDING|None"; echo "${job}_1|PENDING|None"; done',
        sbatch=f"""cd {tmp_path}; echo $(grep -oE '(array|dependency)=.*' "$1") >>calls; number=$(wc -l <calls)
            [ $number = 4 ] && echo 'too many jobs' >&2 && exit 1; echo Submitted batch job $number""",
    )
    sweep = ["sweep", tmp_path / "sweep", "slurm=default", "slurm.at_once=3", "slurm.sbatch.dependency='afterok:9'"]
    with pytest.raises(InputError, match=r"only 6 of 7 runs were submitted.*too many jobs"):
        printed(*sweep, "seed=range(7)")
    assert (tmp_path / "calls").read_text().splitlines() == [
        "array=0-1%1 dependency=afterok:9",
        "array=0-1%2 dependency=afterok:9",
        "array=0-1%1 dependency=afterany:1,afterok:9",
        "dependency=afterany:2,afterok:9",
    ]
    assert "(6 queued, 1 new), of which 1 to start" in printed(*sweep, "seed=range(7)")
