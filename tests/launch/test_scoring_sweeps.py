"""`equipart eval SWEEP`, what `status` makes of its scores, and `sweep --extend`."""

import csv
import json
import os
import shutil
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt
from PIL import Image
from sweep_cases import column, printed, rows, sweep_overrides

from commands import equipart
from equipart.errors import InputError
from equipart.launch.sweep import evaluate as evaluate_sweep
from equipart.launch.sweep.jobs import Job
from equipart.launch.sweep.local import Runner
from equipart.launch.sweep.worker import work
from equipart.storage.records import read_config, read_summary
from equipart.training.evaluate import evaluate
from equipart.training.scoring import Scorer
from equipart_data import load_folder
from small_runs import small_run, write_kinds, write_patterns

RUNS = {"a0": ("seed=0",), "a1": ("seed=1",), "b0": ("seed=0", "optim.lr=0.001")}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data"), test=20)


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    for name, overrides in RUNS.items():
        small_run(data, folder / name, "train.epochs=1", *overrides)
    return folder


@pytest.fixture
def sweep(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "sweep")


@pytest.fixture
def kinds(tmp_path):
    return write_kinds(tmp_path / "kinds")


def table(folder, *flags):
    return list(csv.DictReader(printed("status", folder, "--csv", *flags).splitlines()))


def evaluated(folder):
    return [list(each) for each in column(folder, "evaluations")]


def test_each_run_gets_the_scores_that_it_would_alone_and_status_averages_them(sweep, kinds, trained, tmp_path):
    assert "scored 3 of 3 runs" in printed("eval", sweep, "--data", kinds)
    assert "scored 3 of 3 runs" in printed("eval", sweep)
    alone = [evaluate(trained / name, data=kinds, out=tmp_path / f"{name}.json")["linear"] for name in RUNS]
    assert [each["kinds/test"]["linear"] for each in column(sweep, "evaluations")] == alone
    assert [each["own/test"]["acc"] for each in column(sweep, "evaluations")] == column(sweep, "acc")

    groups = table(sweep, "--sort", "kinds/linear")
    means = [float(group["kinds/test/linear_mean"]) for group in groups]
    assert means == sorted([statistics.fmean(alone[:2]), alone[2]], reverse=True) and means[0] > means[1]
    (pair,) = (group for group in groups if group["kinds/test/scored"] == "2")
    assert float(pair["kinds/test/linear_std"]) == pytest.approx(statistics.stdev(alone[:2]))
    for flags in ([], ["--markdown"], ["--latex"]):
        output = printed("status", sweep, *flags)
        assert "own/test" in output and f"{statistics.fmean(alone[:2]):.4f}" in output
    header = printed("status", sweep, "--markdown", "--scores", "kinds/nmi,linear").splitlines()[0]
    assert header.split("|")[2:-1] == [
        f" {name} " for name in ("seeds", *(f"kinds/test/{each}" for each in ("seeds", "nmi", "linear")))
    ] + [" own/test/seeds ", " own/test/linear "]
    assert [float(group["kinds/test/linear_mean"]) for group in table(sweep, "--scores", "linear")] == means
    with pytest.raises(InputError, match="may mean kinds/test/linear, own/test/linear"):
        printed("status", sweep, "--sort", "linear")


def test_done_goes_by_content_and_stale_scores_are_not_shown(data, sweep, tmp_path, capsys):
    kinds = tmp_path / "kinds"
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (100, 8, 8), np.uint8)):
        folder = kinds / ("train" if number < 90 else "test") / str(number % 2)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.bmp")
    command = "eval", sweep, "--data", kinds
    printed(*command)
    assert "scored 0 of 3 runs; 3 had" in printed(*command)

    small_run(data, sweep / "a0", "train.epochs=2")
    assert evaluated(sweep) == [[], ["kinds/test"], ["kinds/test"]]
    assert "1 run(s) on kinds/test are not shown" in capsys.readouterr().err
    assert "scored 1 of 3 runs" in printed(*command)
    assert sorted(group["train.epochs"] for group in table(sweep)) == ["1", "1", "1 then 2"]

    os.utime(kinds / "train/0/0.bmp", (0, 0))
    assert "scored 0 of 3 runs" in printed(*command) and evaluated(sweep) == [["kinds/test"]] * 3

    before = evaluate(sweep / "b0", data=kinds)["data"]["fingerprint"]
    images = load_folder(kinds).splits["train"].images
    Image.new("L", (8, 8)).save(images.path(min(set(range(90)) - set(images.sample_indices(64)))))
    assert evaluated(sweep) == [[]] * 3
    assert evaluate(sweep / "b0", data=kinds)["data"]["fingerprint"] == before, "the image must be outside the sample"
    moved = kinds.rename(kinds.with_name("moved"))
    assert evaluated(sweep) == [[], [], ["kinds/test"]]  # One run has seen that the data changed.
    assert "scored 2 of 3 runs" in printed("eval", sweep, "--data", moved)
    assert "scored 3 of 3 runs" in printed("eval", sweep, "--data", moved, "--split", "train")


def test_damaged_and_unfinished_runs_stop_nothing_and_count_for_nothing(sweep, kinds):
    evaluate(sweep / "a1", data=kinds)
    summary = {key: value for key, value in read_summary(sweep / "a1").items() if key != "clusters"}
    (sweep / "a1/summary.json").write_text(json.dumps(summary | {"status": "stopped"}))
    evaluate(sweep / "a1", data=kinds)
    broken = shutil.copytree(sweep / "a0", sweep / "a")
    for path in broken.rglob("*.safetensors"):
        path.write_bytes(b"damaged")
    (shutil.copytree(sweep / "a0", sweep / "a_") / "summary.json").write_text("{")
    (sweep / "b0/eval.json").write_text('{"version": 2, "data": [], "knn": "1"}')
    with pytest.raises(InputError, match=r"^a could not be scored: every checkpoint in .* is damaged"):
        printed("eval", sweep, "--data", kinds)
    assert evaluated(sweep) == [[], ["kinds/test"], ["kinds/test"], [], ["kinds/test"]]
    assert [group["kinds/test/scored"] for group in table(sweep)] == ["1", "1"]


def test_an_interrupted_call_goes_on(sweep, kinds, monkeypatch):
    embed = Scorer.embed

    def interrupt(*arguments):
        if any(sweep.glob("*/eval*.json")):
            raise KeyboardInterrupt
        return embed(*arguments)

    with monkeypatch.context() as patches:
        patches.setattr(Scorer, "embed", interrupt)
        assert "2/3" not in printed("eval", sweep, "--data", kinds)
    assert "scored 2 of 3 runs; 1 had" in printed("eval", sweep, "--data", kinds)


def test_a_misuse_is_one_line_and_writes_nothing(sweep, tmp_path):
    np.save(tmp_path / "plain.npy", np.zeros((9, 8, 8), np.uint8))
    cases = {
        ("--data", tmp_path / "absent"): "a0 and 2 more could not be scored: .*absent",
        ("--data", tmp_path / "plain.npy"): "a0 and 2 more could not be scored: .* has no labels",
        ("--split", "val_x"): "no such split",
        ("--out", tmp_path / "scores.json"): "not for a sweep",
    }
    for flags, words in cases.items():
        with pytest.raises(InputError, match=words):
            printed("eval", sweep, *flags)
    assert not list(tmp_path.rglob("eval*.json"))


def test_other_data_needs_neither_the_runs_loader_nor_its_optimiser(sweep, kinds):
    expected = evaluate(sweep / "a0", data=kinds)["knn"]
    config = read_config(sweep / "a0")
    config["optim"] |= {"_target_": "gone.Optimizer", "damping": 3}
    config |= {"data": {"_target_": "gone.load", "table": "x"}, "augment": {"_target_": "gone.Noise"}}
    (sweep / "a0/config.yaml").write_text(yaml.safe_dump(config))
    assert evaluate(sweep / "a0", data=kinds)["knn"] == expected
    (sweep / "a0/model.safetensors").unlink()
    assert evaluate(sweep / "a0", data=kinds)["knn"] == expected


def test_data_sets_keep_their_names_as_text_and_apart(sweep, tmp_path):
    names = ["=a|b_ & *c*/set", "d/set"]
    for seed, name in enumerate(names):
        evaluate(sweep / "a0", data=write_kinds(tmp_path / name, seed))
    assert {f"'{names[0]}/test/knn_mean", "d/set/test/knn_mean"} <= table(sweep)[0].keys()
    tokens = MarkdownIt().enable("table").parse(printed("status", sweep, "--markdown"))
    cells = [[part.content for part in token.children] for token in tokens if token.type == "inline"]
    assert [f"{names[0]}/test/knn"] in cells
    assert r"=a\textbar{}b\_ \& {*}c{*}/set/test/knn" in printed("status", sweep, "--latex")


@pytest.mark.slow
def test_two_ranks_give_the_scores_of_one_and_both_report_a_failure(sweep, kinds, tmp_path):
    for path in sweep.glob("a1/**/*.safetensors"):
        path.write_bytes(b"damaged")
    for ending in equipart("eval", sweep, "--data", kinds, ranks=2):
        assert ending.status == 1 and "error: a1 could not be scored" in ending.output, ending.output
    together = column(sweep, "evaluations")[2]["kinds/test"]
    alone = evaluate(sweep / "b0", data=kinds)
    assert together == pytest.approx({name: alone[name] for name in together}, abs=1e-6)


@pytest.mark.slow
def test_a_rank_that_fails_alone_ends_the_job(sweep, kinds):
    def fail_on_rank_1():
        def fail(*_):
            raise OSError("this node cannot read")

        evaluate_sweep._AGREEMENT_SECONDS = 1
        if os.environ["RANK"] == "1":
            Scorer.cluster = fail

    first, second = equipart("eval", sweep, "--data", kinds, ranks=2, before=fail_on_rank_1)
    assert (first.status, second.status) == (1, 1) and "error: this node cannot read" in second.output
    assert not list(sweep.rglob("eval*.json"))


def test_a_sweep_is_extended_and_its_first_command_still_resumes_it(data, tmp_path, monkeypatch):
    def run_here(runner, *_, **__):
        assert "queued" in column(folder, "status")
        for run_dir, _job in runner._waiting:
            job = Job.load(run_dir)
            if limits:
                work(run_dir, job.config | {"train": job.config["train"] | {"max_steps": limits.pop(0)}}, job.extend)
            elif limits is None:
                work(run_dir, job.config, job.extend)

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(Runner, "run", run_here)
    folder = tmp_path / "sweep"
    first = "sweep", folder, *sweep_overrides(data, "train.epochs=1", "seed=0,1")
    limits = [5]
    printed(*first)
    assert column(folder, "status") == ["done", "cancelled"]
    limits = [10, 7]
    printed("sweep", folder, "--extend", 2)
    assert [(row["status"], row["step"]) for row in rows(folder)] == [("done", 10), ("stopped", 7)]

    stopped = Path(rows(folder)[1]["run_dir"])
    (stopped / "summary.json").write_text(json.dumps(read_summary(stopped) | {"stopped_by": "SIGTERM"}))
    limits = None
    printed(*first)
    assert [(group["train.epochs"], group["scored"]) for group in table(folder)] == [("1 then 2", "2")]
    assert "nothing to start" in printed(*first) and "nothing to start" in printed("sweep", folder, "--extend", 2)
    with pytest.raises(InputError, match="leave out the overrides"):
        printed(*first, "--extend", 3)

    limits = []  # Neither extension begins, and the finished runs still count.
    printed("sweep", folder, "--extend", 3)
    replace(Job.load(stopped), exit_status=1).save(stopped)
    assert column(folder, "status") == ["done", "failed"] and [group["scored"] for group in table(folder)] == ["2"]

    job = Job.load(stopped)
    job.config["data"] = {"_target_": "os.makedirs"}
    job.save(stopped)
    with pytest.raises(InputError, match="part of Python itself"):
        printed("sweep", folder, "--extend", 3)
