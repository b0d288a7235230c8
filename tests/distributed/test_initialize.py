import os
import socket
import time
from functools import partial
from unittest import mock

import pytest
import torch

from equipart import distributed as d
from equipart.distributed.startup.rendezvous import RankInfo, read_rank_info
from equipart.errors import InputError
from equipart.launch.processes import Hosts
from fresh_ranks import results, run_fresh

TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "MASTER_ADDR": "head", "MASTER_PORT": "1234"}
SBATCH = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SRUN = SBATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NODELIST": "gpu[07-09,12],cpu1"}


def rank_info(variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        return read_rank_info()


def test_a_single_process_makes_no_group():
    assert d.initialize(device="cpu") == torch.device("cpu")
    assert (d.is_dist_initialized(), d.get_rank(), d.get_world_size()) == (False, 0, 1)
    assert d.get_global_gloo_group() is d.new_group([0]) is None
    d.destroy_process_group()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "gpu"}, "auto, cpu or cuda"),
        ({"backend": "mpi"}, "gloo or nccl"),
        ({"device": "cpu", "backend": "nccl"}, "needs a GPU"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        d.initialize(**options)


def test_an_existing_group_is_left_alone(ranks):
    def run():
        world = torch.distributed.group.WORLD
        return d.initialize(device="cpu").type, torch.distributed.group.WORLD is world

    assert ranks(2).run(run) == [("cpu", True)] * 2


def test_torchrun_wins_over_the_srun_that_started_it():
    assert rank_info(SRUN | TORCHRUN) == RankInfo(3, 4, 1, "head", 1234)


@pytest.mark.parametrize("variables", [{}, SBATCH, SRUN | {"SLURM_STEP_NUM_TASKS": "1"}])
def test_a_batch_shell_or_a_step_of_one_task_is_a_single_process(variables):
    assert rank_info(variables) is None


def test_srun_meets_at_the_first_host_on_a_port_of_its_own():
    info = rank_info(SRUN | {"SLURM_PROCID": "5", "SLURM_LOCALID": "1"})
    assert (info.rank, info.world_size, info.local_rank, info.address) == (5, 8, 1, "gpu07")
    others = [rank_info(SRUN | change).port for change in ({"SLURM_JOB_ID": "78"}, {"SLURM_STEP_ID": "1"})]
    assert len({info.port, *others}) == 3
    assert rank_info(SRUN | {"SLURM_STEP_NODELIST": "a,b[1-2]"}).address == "a"
    assert rank_info(SRUN | {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "9"}) == RankInfo(0, 8, 0, "10.0.0.1", 9)


@pytest.mark.parametrize(
    "change", [{"RANK": "4"}, {"WORLD_SIZE": "two"}, {"MASTER_ADDR": ""}, {"MASTER_PORT": "70000"}]
)
def test_a_bad_variable_is_named(change):
    with pytest.raises(InputError, match=next(iter(change))):
        rank_info(TORCHRUN | change)


def test_initializing_again_gives_working_groups():
    def run():
        totals = []
        for attempt in range(3):
            if int(os.environ["RANK"]) == attempt % 2:
                time.sleep(0.2)
            d.initialize(device="cpu", timeout=60)
            total = torch.tensor(attempt)
            d.all_reduce(total, group=d.get_global_gloo_group())
            totals.append(d.on_rank0(total.item))
            d.destroy_process_group()
        return totals

    assert results(run_fresh(run, 2)) == [[0, 2, 4]] * 2


def test_a_world_without_gloo_gets_a_new_side_group_each_time(tmp_path):
    def run():
        groups = []
        for attempt in range(2):
            torch.distributed.init_process_group(
                "cpu:gloo", f"file://{tmp_path}/{attempt}", world_size=2, rank=int(os.environ["RANK"])
            )
            groups.append(d.get_global_gloo_group())
            assert groups[-1] is d.get_global_gloo_group() is not torch.distributed.group.WORLD
            assert d.generalized_all_gather(d.get_rank()) == [0, 1]
            torch.distributed.destroy_process_group()
        return groups[0] is not groups[1]

    assert results(run_fresh(run, 2)) == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_starts_is_named(absent):
    for ending in run_fresh(lambda: d.initialize(device="cpu", timeout=2), 3, absent=[absent]).values():
        assert ending.status == 1 and f"RankFailure: rank {absent} did not arrive" in ending.output


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        hosts = Hosts(1, 1, 0, *taken.getsockname())
        ending = run_fresh(lambda: d.initialize(device="cpu", timeout=3), 1, variables=hosts.variables)[0]
    assert f"rank 0 cannot listen on 127.0.0.1:{hosts.port}" in ending.output


@pytest.mark.slow
def test_a_restart_on_torchruns_store_ignores_what_the_dead_ranks_left_whichever_comes_back_late():
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    hosts = Hosts(2, 1, 0, "127.0.0.1", store.port)

    def run(attempt, late):
        time.sleep(0.5 * (os.environ["RANK"] == late))
        d.initialize(device="cpu", timeout=120)
        return d.generalized_all_gather(attempt)

    def variables(rank):
        return hosts.variables(rank) | {"TORCHELASTIC_USE_AGENT_STORE": "True"}

    for attempt, late in enumerate([None, "1", "0"]):
        assert results(run_fresh(partial(run, attempt, late), 2, variables=variables)) == [[attempt] * 2] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("extra", [0, 1])
def test_nccl_is_chosen_only_if_every_rank_has_its_own_gpu(extra):
    def run():
        device = d.initialize()
        total = torch.ones(1, device=device)
        d.all_reduce(total)
        return device.type, torch.distributed.get_backend(), total.item()

    size = torch.cuda.device_count() + extra
    assert results(run_fresh(run, size)) == [("cuda", "gloo" if extra else "nccl", size)] * size
