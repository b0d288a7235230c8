import functools
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch
import typer
from typer.testing import CliRunner

from commands import equipart
from equipart.cli.launch import check
from equipart.errors import InputError
from equipart.launch.check import verify
from equipart.launch.check.verify import OPERATIONS, Trial, run_check
from equipart.launch.processes import Hosts, run_ranks
from equipart.launch.sagemaker import sagemaker_hosts, start_sagemaker_ranks
from fresh_ranks import results, run_fresh

pytestmark = pytest.mark.slow

CHECK = [sys.executable, "-m", "equipart", "check", "--rows=5", "--columns=3"]
small_check = functools.partial(
    run_check, rows=5, columns=3, backend=None, device="cpu", timeout=60, collectives_only=False
)


def sagemaker(hosts, current, **more):
    return {"SM_HOSTS": json.dumps(hosts), "SM_CURRENT_HOST": current, "SM_NUM_GPUS": "0", "SM_NUM_CPUS": "1"} | more


def table_rows(text):
    return {cells[0]: cells[1:] for line in text.splitlines() if (cells := re.split(r"\s{2,}", line.strip()))}


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_healthy_job_passes_every_operation(size):
    endings = run_fresh(small_check, size)
    assert results(endings) == [True] * size
    rows = table_rows(endings[0].output)
    skipped = ["send/recv", "halo exchange"] if size == 1 else []
    assert [name for name in OPERATIONS if rows[name][0] != "ok"] == skipped
    assert all(rows[str(rank)][1] == "cpu" and torch.__version__ in rows[str(rank)] for rank in range(size))


def test_a_wrong_value_in_any_operation_names_the_rank_and_the_operation():
    def corrupted(operation):
        def prepare(case):
            trial = operation(case)
            return Trial(lambda: [part + (case.rank == 0) for part in trial.run()], trial.expected)

        return prepare

    def run():
        verify.OPERATIONS = {name: corrupted(operation) for name, operation in OPERATIONS.items()}
        return small_check()

    endings = run_fresh(run, 2)
    assert results(endings) == [False, False]
    assert all(f"error: in {name}, rank 0 got 1 of 1 values wrong" in endings[0].output for name in OPERATIONS)
    assert "rank 1 got" not in endings[0].output


@pytest.mark.parametrize(
    ("mishap", "words"), [(lambda: os._exit(9), "died or froze"), (lambda: time.sleep(1000), "kept the others waiting")]
)
def test_a_dead_or_late_rank_is_named_with_the_operation(mishap, words):
    def gather(case):
        if case.rank == 1:
            mishap()
        return OPERATIONS["gather"](case)

    def run():
        verify.OPERATIONS = {"reduce": OPERATIONS["reduce"], "gather": gather}
        sys.exit(not small_check(timeout=6))

    endings = run_fresh(run, 3, stuck=[1])
    for rank in (0, 2):
        assert endings[rank].status == 1
        assert re.search(rf"error: rank 1 \(on .*\) {words} during gather", endings[rank].output), endings[rank].output


def test_ranks_with_different_sizes_are_refused():
    for ending in run_fresh(lambda: small_check(rows=1 + int(os.environ["RANK"])), 2).values():
        assert ending.status == 1 and "differ between rank 0 and rank 1" in ending.output


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_command_starts_its_own_ranks(device, capfd):
    app = typer.Typer()
    app.command()(check)
    assert CliRunner().invoke(app, ["--nproc=2", "--rows=5", "--columns=3", f"--device={device}"]).exit_code == 0
    assert "Passed: 2 x [5, 3]" in capfd.readouterr().out


def test_the_command_is_light_to_import():
    code = "import sys, equipart.cli.launch; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_failed_rank_gives_the_status_and_the_rest_are_ended(capfd):
    code = "import os, time; os.environ['RANK'] == '1' and os.kill(os.getpid(), 9); time.sleep(1000)"
    assert run_ranks([sys.executable, "-c", code], Hosts.alone(3), grace=0.2) == 128 + 9
    assert "rank 1 was ended by signal 9" in capfd.readouterr().err


def test_signals_reach_the_ranks_and_a_clean_stop_is_a_success():
    code = """if True:
        import os, signal, sys, time
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
        os.kill(os.getppid(), signal.SIGUSR1)
        time.sleep(60)
        sys.exit(1)"""
    before = signal.getsignal(signal.SIGUSR1)
    assert run_ranks([sys.executable, "-c", code], Hosts.alone(1), grace=1) == 0
    assert signal.getsignal(signal.SIGUSR1) == before


@pytest.fixture
def container(monkeypatch):
    def enter(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return enter


@pytest.mark.parametrize(("gpus", "processes"), [("4", 4), ("0", 32)])
def test_sagemaker_runs_a_rank_per_gpu_or_else_per_cpu(container, gpus, processes):
    container(sagemaker(["algo-1", "algo-2", "algo-3"], "algo-2", SM_NUM_GPUS=gpus, SM_NUM_CPUS="32"))
    variables = sagemaker_hosts().variables(1)
    assert (variables["RANK"], variables["WORLD_SIZE"]) == (str(processes + 1), str(3 * processes))
    assert (variables["LOCAL_RANK"], variables["MASTER_ADDR"]) == ("1", "algo-1")
    container(variables)
    assert start_sagemaker_ranks() is None


@pytest.mark.parametrize(
    "change", [{"SM_HOSTS": "algo-1"}, {"SM_HOSTS": "[]"}, {"SM_CURRENT_HOST": "other"}, {"SM_NUM_CPUS": "0"}]
)
def test_a_bad_sagemaker_variable_is_named(container, change):
    container(sagemaker(["algo-1"], "algo-1") | change)
    with pytest.raises(InputError, match=next(iter(change))):
        start_sagemaker_ranks()


def test_a_missing_sagemaker_host_leaves_no_success_file(tmp_path):
    (tmp_path / "success").touch()
    port = str(Hosts.alone(1).port)
    variables = sagemaker(["127.0.0.1", "algo-2"], "127.0.0.1", SM_MODEL_DIR=str(tmp_path), MASTER_PORT=port)
    command = [*CHECK, "--timeout=1"]
    (host,) = equipart(*command[3:], variables=lambda _: variables, before=lambda: setattr(sys, "orig_argv", command))
    assert host.status == 1 and "error: rank 1 did not arrive" in host.output
    assert not (tmp_path / "success").exists()
