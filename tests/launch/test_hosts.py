"""Jobs on two hosts, which are network namespaces that can reach only each other, and only over their second cards.

The first host resolves its own name to 127.0.1.1, as Debian does. The second resolves its own name, and the first's
name in SLURM, to their first cards.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from commands import ROOT, wait_for
from equipart.storage.records import read_summary
from small_runs import small_overrides, write_patterns

pytestmark = pytest.mark.slow

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
HOSTS_FILES = {
    "head": "127.0.1.1 head node1",
    "other": f"10.76.2.1 other\n10.76.1.1 node1\n{ADDRESSES[0]} head",
}
CHECK = ["-m", "equipart", "check", "--rows=5", "--columns=3", "--device=cpu", "--timeout=120"]


def start_on(host, *command, **variables):
    enter = ["nsenter", f"--target={host}", "--net", "--uts", "--mount", f"--wd={Path.cwd()}"]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | variables
    return subprocess.Popen(
        [*enter, *map(str, command)], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(*processes):
    """The output of all, which must succeed."""
    try:
        output = "".join(process.communicate(timeout=300)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()
    assert not any(process.returncode for process in processes), output
    return output


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """The ids of two processes, whose namespaces last until their input is closed."""
    with ExitStack() as stack:
        pids = []
        try:
            for name, text in HOSTS_FILES.items():
                file = tmp_path_factory.mktemp(name) / "hosts"
                file.write_text(f"127.0.0.1 localhost\n{text}\n")
                script = f"hostname {name} && mount --bind {file} /etc/hosts && ip link set lo up && echo && exec cat"
                command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", script]
                holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
                assert holder.stdout.readline()
                pids.append(holder.pid)
                finish(start_on(holder.pid, "sh", "-c", "ip link add first type veth peer name nowhere"))
            finish(start_on(pids[0], "sh", "-c", f"ip link add second type veth peer name second netns {pids[1]}"))
        except (OSError, AssertionError):
            pytest.skip("needs iproute2, and the right to make network namespaces and veth pairs")
        for number, (pid, address) in enumerate(zip(pids, ADDRESSES, strict=True), 1):
            script = f"ip address add 10.76.{number}.1/24 dev first; ip address add {address}/24 dev second"
            finish(
                start_on(pid, "sh", "-ec", f"{script}; for card in first nowhere second; do ip link set $card up; done")
            )
        yield pids


@pytest.fixture(scope="module")
def slurm(hosts):
    """Runs a command on the first host, with a SLURM whose nodes are on both."""
    if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])):
        pytest.skip("needs slurmctld, slurmd, slurm-client and munge")
    script = ROOT / "scripts/local_slurm.sh"
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Sockets need a short path.
        try:
            finish(start_on(hosts[0], script, "start", folder, hosts[0], ADDRESSES[0], hosts[1], ADDRESSES[1]))
        finally:
            print(Path(folder, "start.log").read_text())
        yield lambda *command: finish(start_on(hosts[0], *command, SLURM_CONF=f"{folder}/slurm.conf"))
        finish(start_on(hosts[0], script, "stop", folder))


@pytest.mark.parametrize(
    "flags",
    [
        "--master-addr=head --node-rank={index}",
        "--rdzv-backend=c10d --rdzv-endpoint=head",
        "--rdzv-backend=c10d --rdzv-endpoint=10.77.0.1 --rdzv-conf=is_host={is_first} --local-addr={address}",
    ],
)
def test_torchrun(hosts, flags):
    agents = []
    for index, host in enumerate(hosts):
        typed = flags.format(index=index, is_first=index == 0, address=ADDRESSES[index])
        agents.append(start_on(host, "torchrun", "--nnodes=2", *typed.split(), *CHECK))
    assert "Passed: 2 x [5, 3]" in finish(*agents)


def test_srun(slurm):
    assert "Passed: 2 x [5, 3]" in slurm("srun", "--nodes=2", sys.executable, *CHECK)


def test_the_sbatch_example(slurm, tmp_path):
    overrides = small_overrides(write_patterns(tmp_path), tmp_path / "run", "train.max_steps=2")
    slurm("sbatch", f"--output={tmp_path}/output", ROOT / "scripts/train.sbatch", *overrides)
    wait_for(lambda: not slurm("squeue", "--noheader"))
    output = (tmp_path / "output").read_text()
    assert "2 x cpu" in output and read_summary(tmp_path / "run")["step"] == 2, output


def test_two_sagemaker_hosts_pass_and_write_success(hosts, tmp_path):
    shared = {"SM_HOSTS": json.dumps(ADDRESSES), "SM_NUM_GPUS": "0", "SM_NUM_CPUS": "1"}
    containers = [
        start_on(host, sys.executable, *CHECK, **shared, SM_CURRENT_HOST=address, SM_MODEL_DIR=str(tmp_path / address))
        for host, address in zip(hosts, ADDRESSES, strict=True)
    ]
    assert "Passed: 2 x [5, 3]" in finish(*containers)
    assert all((tmp_path / address / "success").exists() for address in ADDRESSES)
