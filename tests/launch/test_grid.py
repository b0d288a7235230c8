"""From what is typed to each run's overrides and to a SLURM profile."""

import pytest

from equipart.errors import InputError
from equipart.launch.sweep import slurm
from equipart.launch.sweep.grid import expand
from equipart.launch.sweep.local import allocate_slots


def test_lists_ranges_and_globs_give_every_combination():
    grid = expand(["method=glob(s*)", "seed=range(3)", "encoder.widths=[4,8]", "+tag='a,b',c"])
    assert grid.swept == ["method", "seed", "+tag"]
    assert {run["encoder.widths"] for run in grid.runs} == {"[4,8]"}
    assert [(run["method"], run["seed"], run["+tag"]) for run in grid.runs] == [
        (method, seed, tag) for method in ("sela", "simclr", "swav") for seed in "012" for tag in ("'a,b'", "c")
    ]


def test_samples_repeat_grow_and_get_every_seed():
    typed = ["optim.lr=tag(log,interval(1e-5,1e-1))", "method=swav,dino", "seed=0,1"]
    few, many = expand(typed, samples=3).runs, expand(typed, samples=200).runs
    assert many[:6] == few and [run["seed"] for run in few] == ["0", "1"] * 3
    rates = [float(run["optim.lr"]) for run in many[::2]]
    assert len(rates) == 200 and min(rates) >= 1e-5 and max(rates) <= 0.1
    assert 70 < sum(rate < 1e-3 for rate in rates) < 130


@pytest.mark.parametrize(
    ("typed", "samples", "found"),
    [
        ("method=swav,dino", 10**6, 2),
        ("method=swav,dino", 10**12, 2),
        ("seed=0", 5, 1),
        ("x=interval(1.0,2.0)", 9000, 101),
    ],
)
def test_more_samples_than_settings_gives_them_all_with_a_warning(capsys, typed, samples, found):
    assert len(expand([typed], samples=samples).runs) == found
    assert f"--samples {samples} is more than the {found} distinct settings" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("optim.lr=interval(0,1)", "add --samples"),
        ("optim.lr=tag(log,interval(0,1))", "above 0"),
        ("seed=range(200) clusters=range(200)", "more than 10,000 runs"),
        ("seed=range(0)", "has no values"),
        ("seed=0,,1", "cannot read seed=0,,1"),
        ("data.root=a-0.tar data.root=a-1.tar", "the shell has expanded a range"),
        ("+data.root=a-0.tar +data.root=a-1.tar", "the shell has expanded a range"),
        ("run_dir=here", "leave out run_dir"),
        ("hydra/launcher=submitit_slurm", "a sweep takes slurm=NAME"),
        ("slurm=mine", "slurm=mine is not one of: default"),
        ("slurm.nodes=2", "add slurm=default"),
        ("slurm=default slurm.node=2", "did you mean slurm.nodes"),
        ("slurm=default slurm.nodes=1,2", "share one value"),
        ("slurm=default slurm.minutes=2", "4 or more"),
        ("slurm=default slurm.sbatch.output=log", "cannot set output"),
        ("slurm=default slurm.sbatch.gpus-per-n=2", "cut short"),
        ("slurm=default slurm.partition='a\nb'", "one line"),
    ],
)
def test_what_cannot_be_swept_is_named(typed, words):
    with pytest.raises(InputError, match=words):
        expand(typed.split(" "))


def test_a_users_profile_lists_only_what_it_changes(tmp_path):
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm/mine.yaml").write_text("nodes: 4\nat_once: 2\nsetup: ['cd ${HOME}']")
    profile = expand(["slurm=mine", "slurm.at_once=3", "slurm.sbatch.exclusive=true"], config_dir=tmp_path).profile
    assert (profile.nodes, profile.at_once, profile.setup, profile.qos) == (4, 3, ["cd ${HOME}"], None)
    assert profile.flags == {"exclusive": True}


def test_a_profile_is_fitted_to_a_partition_with_gpus(monkeypatch):
    listing = "cpu|9|48|(null)|infinite\ngpu*|2|24|gpu:a100:4(S:0-1),shard:32|2-00:00:00\nshort|1|128+|gpu:8|30:00\n"
    monkeypatch.setattr(slurm, "_run_command", lambda *_: listing)
    monkeypatch.delenv("SBATCH_PARTITION", raising=False)

    def fitted(*overrides):
        profile = slurm.fit_to_cluster(expand(["slurm=default", *overrides]).profile)
        return profile.gpus_per_node, profile.cpus_per_rank, profile.minutes

    assert fitted() == (1, 6, 1440)
    assert fitted("slurm.partition=cpu") == (0, 8, 1440)
    assert fitted("slurm.partition=short", "slurm.gpus_per_node=8") == (8, 8, 30)
    assert fitted("slurm.sbatch.partition=short", "slurm.sbatch.gres=gpu", "slurm.sbatch.cpus-per-task=3") == (1, 3, 30)
    assert fitted("slurm.sbatch.gpus='a100:8'", "slurm.nodes=2", "slurm.gpu_type=a100") == (4, 6, 1440)
    for override, words in [
        ("slurm.gpu_type=v100", "not among those of gpu: a100"),
        ("slurm.gpu_type=a100 slurm.gpus_per_node=0", "above 0"),
        ("slurm.sbatch.gpus-per-node='a100:5'", "more than any node of gpu has of a100"),
        ("slurm.sbatch.gres='gpu:2' slurm.gpus_per_node=4", "gres=gpu:2 contradicts slurm.gpus_per_node=4"),
        ("slurm.sbatch.gpus-per-node='a100:1,v100:1'", "contradicts slurm.gpu_type=a100"),
        ("slurm.sbatch.gpus=3 slurm.nodes=2", "shared evenly"),
        ("slurm.sbatch.qos=low slurm.qos=high", "contradicts slurm.qos"),
        ("slurm.sbatch.mem=8G slurm.memory_gb=4", "keep one"),
        ("slurm.sbatch.cpus-per-task=many", "whole number"),
        ("slurm.partition=long", "one of: cpu, gpu, short"),
        ("slurm.gpus_per_node=5", "more than any node of gpu"),
        ("slurm.minutes=3000", "limit of 2880"),
    ]:
        with pytest.raises(InputError, match=words):
            fitted(*override.split())
    monkeypatch.setenv("SBATCH_GRES", "gpu:a100:3")
    assert (fitted()[0], fitted("slurm.gpus_per_node=2")[0], fitted("slurm.sbatch.gpus=4")[0]) == (3, 2, 4)


@pytest.mark.parametrize(
    ("ranks", "at_once", "expected"),
    [(1, None, ["4", "5", "6", "7"]), (2, None, ["4,5", "6,7"]), (1, 5, ["4", "5", "6", "7", "4"])],
)
def test_gpus_are_shared_out(ranks, at_once, expected):
    slots = allocate_slots(["4", "5", "6", "7"], 16, ranks, at_once, jobs=9)
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots] == expected
