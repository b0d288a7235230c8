"""`equipart status`, on copies of one real run whose files are then changed."""

import csv
import dataclasses
import json
import shutil

import pytest
import yaml
from markdown_it import MarkdownIt
from sweep_cases import column, printed, rows
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from werkzeug.test import Client

from equipart.errors import InputError
from equipart.launch.sweep.jobs import Job, mark_attempt
from equipart.launch.sweep.slurm import list_logs
from equipart.launch.sweep.status import find_first_error
from equipart.storage.files import lock_folder, write_json
from equipart.storage.records import read_config, read_summary
from small_runs import small_run, write_patterns


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    small_run(write_patterns(folder), folder / "run")
    return folder / "run"


@pytest.fixture
def add_run(finished, tmp_path):
    def add(name, *, seed=0, tag="plain", without=(), **summary):
        run_dir = shutil.copytree(finished, tmp_path / name)
        (run_dir / "config.yaml").write_text(yaml.safe_dump(read_config(finished) | {"seed": seed, "tag": tag}))
        fields = read_summary(finished) | summary
        write_json(run_dir / "summary.json", {key: value for key, value in fields.items() if key not in without})
        return run_dir

    return add


def comparison(folder):
    return list(csv.DictReader(printed("status", folder, "--csv").splitlines()))


def test_a_run_is_described_from_its_files(finished):
    (row,), summary = rows(finished), read_summary(finished)
    assert (row["run_dir"], row["status"], row["step"], row["restarts"]) == (str(finished), "done", 20, 0)
    assert (row["acc"], row["health"]) == (summary["acc"], summary["health"]["verdict"])
    assert f"{summary['acc']:.4f}" in printed("status", finished)


def test_seeds_are_averaged_the_best_comes_first_and_text_stays_text(add_run, tmp_path):
    for seed, accuracy in enumerate([0.5, 0.6, 0.7]):
        add_run(f"a{seed}", seed=seed, tag="[bold]", acc=accuracy)
    add_run("cut_short", seed=3, tag="[bold]", acc=0.1, status="stopped", step=5)
    add_run("b", tag="=1+1", acc=0.9)
    best, other = comparison(tmp_path)
    assert (best["tag"], best["acc_mean"], best["acc_std"]) == ("'=1+1", "0.9", "")
    assert (other["runs"], other["scored"]) == ("4", "3")
    assert (float(other["acc_mean"]), float(other["acc_std"])) == pytest.approx((0.6, 0.1))
    assert printed("status", tmp_path).splitlines()[-1].split()[:5] == ["[bold]", "3/4", "0.6000", "±", "0.1000"]


def test_without_labels_runs_are_ranked_by_effective_rank_with_collapsed_ones_last(add_run, tmp_path):
    for tag, rank, verdict in [("low", 3.0, "learning"), ("noise", 9.0, "collapsed"), ("high", 7.0, "learning")]:
        add_run(tag, tag=tag, without=("acc", "nmi", "ari", "knn"), health={"verdict": verdict, "rank": rank})
    assert [row["tag"] for row in comparison(tmp_path)] == ["high", "low", "noise"]
    assert "effective rank" in printed("status", tmp_path)


def test_live_killed_and_damaged_runs_are_told_apart(add_run, tmp_path):
    (add_run("damaged") / "summary.json").write_text("{")
    add_run("killed", status="running")
    add_run("newer", version=99)
    with lock_folder(add_run("running", status="running")):
        assert column(tmp_path, "status") == ["failed", "failed", "failed", "running"]
        reasons = column(tmp_path, "reason")
    assert "is damaged" in reasons[0] and "killed" in reasons[1] and "newer equipart" in reasons[2]


def test_tensorboard_compares_runs_of_two_methods_with_the_columns_of_both(add_run, tmp_path):
    add_run("swav")
    small_run(write_patterns(tmp_path), tmp_path / "dino", "train.max_steps=1", method="dino")
    events = EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    pages = HParamsPlugin(TBContext(data_provider=MultiplexerDataProvider(events, str(tmp_path)))).get_plugin_apps()
    experiment = Client(pages["/experiment"]).post(json={}).json
    request = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 10}
    groups = Client(pages["/session_groups"]).post(json=request).json["sessionGroups"]
    assert sorted(group["hparams"]["method"] for group in groups) == ["DINO", "SwAV"]
    assert {"method.queue_length", "method.teacher_warmup_epochs"} <= {
        each["name"] for each in experiment["hparamInfos"]
    }
    assert "scores_train/acc" in {each["name"]["tag"] for each in experiment["metricInfos"]}


def test_a_folder_without_runs(tmp_path):
    assert json.loads(printed("status", tmp_path, "--json")) == []
    with pytest.raises(InputError, match="no runs under"):
        printed("status", tmp_path)
    with pytest.raises(InputError, match="is not a folder"):
        printed("status", tmp_path / "absent")


TRACEBACK = "[rank0]: Traceback (most recent call last):\n[rank0]:   File 'a.py'\n[rank0]: KeyError: 'x'\n"
SRUN = "srun: error: node2: task 1: Exited with exit code 1\n"


@pytest.mark.parametrize(
    ("log", "slurm_log", "expected"),
    [
        (TRACEBACK + "error: rank 1 died\n", SRUN, "KeyError: 'x'"),
        (
            "error: rank 1 died\n",
            "slurmstepd: error: Detected 1 oom-kill event(s)\n",
            "Detected 1 oom-kill event(s); raise slurm.memory_gb",
        ),
        ("", SRUN, "node2: task 1: Exited with exit code 1"),
        ("", "slurmstepd: error: *** JOB 7 ON node1 CANCELLED AT 2030-01-01T00:00:00 ***\n" + SRUN, None),
        ("step 3/20\n", "", None),
    ],
)
def test_the_first_error_is_the_cause_and_belongs_to_the_last_attempt(tmp_path, log, slurm_log, expected):
    run_dir = tmp_path / "run"
    for text in ("error: an earlier one\n", log):
        mark_attempt(run_dir, "started")
        with (run_dir / "log.txt").open("a") as file:
            file.write(text)
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm/7_0_0_log.out").write_text(slurm_log)
    (tmp_path / "slurm/7_10_0_log.out").write_text("error: another job's oom-kill\n")
    assert find_first_error(run_dir, Job({}, {}, [], slurm_job="7_0"), list_logs(tmp_path)["7_0"]) == expected


def test_sort_ranks_by_a_figure_and_every_form_names_the_split(add_run, tmp_path):
    add_run("a", tag="a", acc=0.9, knn=0.5, split="val")
    add_run("b", tag="b", acc=0.6, knn=0.8, split="val")
    assert "best first by accuracy on the val split" in printed("status", tmp_path)
    assert "best first by knn on the val split" in printed("status", tmp_path, "--sort", "knn")
    table = csv.DictReader(printed("status", tmp_path, "--csv", "--sort", "knn").splitlines())
    assert [(row["tag"], row["split"]) for row in table] == [("b", "val"), ("a", "val")]
    runs = json.loads(printed("status", tmp_path, "--json", "--sort", "knn"))
    assert [(run["knn"], run["split"]) for run in runs] == [(0.8, "val"), (0.5, "val")]
    with pytest.raises(InputError, match="--sort linear: these runs have acc, nmi"):
        printed("status", tmp_path, "--sort", "linear")


def test_markdown_and_latex_keep_text_as_text(add_run, tmp_path):
    tag = r"[a|b](c) *50%* _x_ & \input{y}<i>"
    for seed in (0, 1):
        add_run(f"odd{seed}", seed=seed, tag=tag, acc=0.8 + seed / 10)
    add_run("plain", acc=0.1)
    tokens = MarkdownIt().enable("table").parse(printed("status", tmp_path, "--markdown"))
    parts = [part for token in tokens if token.type == "inline" for part in token.children]
    assert {part.type for part in parts} == {"text"}
    cells = [part.content for part in parts]
    assert cells[cells.index("split") + 1 :][:3] == [tag, "2/2", "0.8500 ± 0.0707"]

    row = printed("status", tmp_path, "--latex").splitlines()[4]
    escaped = r"{[}a\textbar{}b](c) {*}50\%{*} \_x\_ \& \textbackslash{}input\{y\}\textless{}i\textgreater{}"
    assert row.startswith(rf"{escaped} & 2/2 & 0.8500 $\pm$ 0.0707 & ") and row.endswith(r"& train \\")


def test_runs_of_one_seed_count_as_one(add_run, tmp_path):
    add_run("a", acc=0.4)
    add_run("again", acc=0.6)
    assert "| 1/1 | 0.5000 |" in printed("status", tmp_path, "--markdown")
    add_run("b", seed=1, acc=0.8)
    (row,) = comparison(tmp_path)
    assert (row["runs"], row["scored"], float(row["acc_mean"])) == ("2", "2", pytest.approx(0.65))


@pytest.mark.parametrize("cause", ["snapshot", "method", "equipart", "resume", "images"])
def test_other_code_or_images_get_a_row_of_their_own_in_every_format(cause, add_run, finished, tmp_path):
    summary = read_summary(finished)
    other = {
        "snapshot": {},
        "method": {"code": summary["code"] | {"method": "edited"}},
        "equipart": {"code": summary["code"] | {"equipart": "upgraded"}},
        "resume": {"changes": [{"step": 3, "key": "method.code", "was": "first", "now": summary["code"]["method"]}]},
        "images": {"data": summary["data"] | {"fingerprint": "other"}},
    }[cause]
    for code, run_dir in {"one": add_run("a", acc=0.25), "two": add_run("b", seed=1, acc=0.75, **other)}.items():
        if cause == "snapshot":
            Job(read_config(run_dir), {}, [], code=code).save(run_dir)
    best, worst = comparison(tmp_path)
    title = "images" if cause == "images" else "code"
    assert (best["acc_mean"], worst["acc_mean"]) == ("0.75", "0.25") and best[title] != worst[title]
    for flags in ([], ["--markdown"], ["--latex"]):
        assert printed("status", tmp_path, *flags).count(" 1/1 ") == 2


def test_runs_are_sorted_by_ami(add_run, tmp_path):
    add_run("a", tag="a", acc=0.9, ami=0.1)
    add_run("b", tag="b", acc=0.1, ami=0.9)
    assert printed("status", tmp_path, "--sort", "ami", "--csv").splitlines()[1].startswith("b,")


def test_a_password_that_a_release_stored_is_not_shown(add_run, tmp_path, monkeypatch):
    monkeypatch.setenv("EQUIPART_CREDENTIALS", "")
    for name in "ab":
        run_dir = add_run(name, tag=f"https://ann:s3cr3t@{name}.invalid/set")
    config = yaml.safe_load((run_dir / "config.yaml").read_text())
    job = Job(config, {"tag": r"https\://ann\:s3cr3t@b.invalid/set"}, ["tag"])
    write_json(run_dir / "job.json", {"version": 1} | dataclasses.asdict(job))
    for flags in ([], ["--csv"], ["--json"]):
        output = printed("status", tmp_path, *flags)
        assert "https://b.invalid/set" in output and "s3cr3t" not in output
