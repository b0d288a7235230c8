"""`logger=`: the real clients of wandb, offline, and of MLflow, on a local store; and trackers of a user's own."""

import json
import re
import shlex
import socket
import sys
import threading
import warnings
from pathlib import Path

import pytest
import yaml

from commands import ROOT, equipart
from equipart import cli
from equipart.errors import InputError
from equipart.storage.records import read_config
from equipart.training import Tracker, compose_settings, train
from equipart.training.logging import trackers as background
from equipart.training.step import Trainer
from small_runs import logged, small_overrides, small_run, write_patterns

NO_REPORTING = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB__DISABLE_STATS": "true",
    "WANDB__DISABLE_META": "true",
    "WANDB__DISABLE_MACHINE_INFO": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
CALLS = []
RELEASE = threading.Event()


class Recorder(Tracker):
    def __init__(self, fails_in: str = "", hangs_in: str = ""):
        self.fails_in = fails_in
        self.hangs_in = hangs_in

    def record(self, method, *arguments):
        if method == self.hangs_in:
            RELEASE.wait()
        if method == self.fails_in:
            raise ConnectionError(f"refused after {len(CALLS)} calls, at {arguments}")
        CALLS.append((method, *arguments))

    def start(self, run_dir, config, run_id):
        self.record("start", run_id)
        return run_id or "first"

    def log_metrics(self, step, values):
        self.record("log_metrics", step, values)

    def log_image(self, step, name, pixels):
        self.record("log_image", name, pixels.dtype.name, pixels.shape[2])

    def finish(self, status):
        self.record("finish", status)


RECORDER = f"logger._target_={__name__}.Recorder"


def calls_of(method):
    return [call[1:] for call in CALLS if call[0] == method]


def resume(run, *overrides):
    return train(compose_settings([f"run_dir={run}", *overrides]))


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """The clients see no account and no settings of whoever runs the tests."""
    CALLS.clear()
    RELEASE.clear()
    monkeypatch.chdir(tmp_path)
    folders = dict.fromkeys(["HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], str(tmp_path))
    for name, value in (NO_REPORTING | folders | {"NETRC": str(tmp_path / "netrc")}).items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_MODE", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)
    yield write_patterns(tmp_path)
    RELEASE.set()
    for thread in threading.enumerate():
        if thread.name == "tracker":
            thread.join(30)


@pytest.fixture
def wandb():
    """Its server is a socket of this test's, to which nothing may connect."""
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        client = pytest.importorskip("wandb")
        yield client
        client.teardown()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def wandb_records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, in which each piece of a record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    position = 7
    pieces = b""
    while position + 7 <= len(content):
        if (left := -position % 2**15) < 7:
            position += left
        length = int.from_bytes(content[position + 4 : position + 6], "little")
        is_last_piece = content[position + 6] in (1, 4)
        pieces += content[position + 7 : position + 7 + length]
        position += 7 + length
        if is_last_piece:
            yield Record.FromString(pieces)
            pieces = b""


@pytest.mark.slow
def test_wandb_gets_every_step_under_one_id(data, wandb, capsys):
    run = data / "run"
    small_run(data, run, "logger=wandb", "logger.mode=offline", "logger.project=cells", "train.max_steps=2")
    resume(run, "train.max_steps=4")
    assert "WandbTracker" not in capsys.readouterr().err
    wandb.teardown()

    records = [record for path in sorted(run.glob("wandb/offline-run-*/*.wandb")) for record in wandb_records(path)]
    starts = [record.run for record in records if record.HasField("run")]
    run_id = json.loads((run / "logger_ids.json").read_text())["ids"]["WandbTracker"]
    assert {(start.run_id, start.project, start.display_name) for start in starts} == {(run_id, "cells", "run")}
    config = {item.key: json.loads(item.value_json) for item in starts[0].config.update}
    assert config["train"]["batch_size"] == 13
    histories = [record.history.item for record in records if record.HasField("history")]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in histories]
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == list(enumerate(logged(run), 1))
    assert [row["step"] for row in rows if "scores_train/acc" in row] == [2, 4]
    assert list(run.glob("wandb/offline-run-*/files/media/images/views*.png"))


@pytest.mark.slow
def test_wandb_without_a_key_asks_for_none(data, wandb, capsys):
    assert small_run(data, data / "run", "logger=wandb", "train.max_steps=1")["step"] == 1
    assert "run `wandb login`, or add logger.mode=offline" in capsys.readouterr().err


@pytest.mark.slow
def test_mlflow_gets_every_step_in_one_run_until_that_is_deleted(data, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{data}/mlflow.db")
    mlflow = pytest.importorskip("mlflow")
    with warnings.catch_warnings(action="ignore"):
        client = mlflow.MlflowClient()
    run = data / "run"
    small_run(data, run, "logger=mlflow", "logger.experiment=cells", "train.epochs=1", "train.max_steps=2")
    resume(run, "train.max_steps=4", "train.log_every=2")
    assert "Mlflow" not in capsys.readouterr().err

    experiments = [client.get_experiment_by_name("cells").experiment_id]
    (found,) = client.search_runs(experiments)
    assert (found.info.run_name, found.info.status, found.data.params["train.batch_size"]) == ("run", "KILLED", "13")
    history = sorted((each.step, each.value) for each in client.get_metric_history(found.info.run_id, "loss"))
    assert history == list(zip([1, 2, 4], logged(run), strict=True))
    assert found.data.metrics["scores_train/acc"] == logged(run, "scores_train/acc")[-1]
    assert list(data.glob("mlruns/**/views_0.png"))

    client.delete_run(found.info.run_id)
    resume(run)
    assert "so a new one begins" in capsys.readouterr().err
    assert [each.info.status for each in client.search_runs(experiments)] == ["FINISHED"]


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_client_gets_its_command_before_the_run_begins(data, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=f"pip install {name}"):
        small_run(data, data / "run", f"logger={name}")
    assert not (data / "run/config.yaml").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["logger=wandb", "logger.projct=x"], "did you mean logger.project"),
        (["logger=wandb", "logger.mode=ofline"], "logger.mode must be one of online, offline"),
        (["logger=comet"], "not one of: mlflow, tensorboard, wandb"),
        (["logger._target_=torch.nn.Tanh"], "must give an equipart.training.Tracker, not a Tanh"),
    ],
)
def test_a_bad_setting_is_named(data, overrides, message):
    with pytest.raises(InputError, match=message):
        small_run(data, data / "run", *overrides)


@pytest.mark.slow
def test_a_resume_may_add_keep_and_drop_a_logger_with_the_same_result(data):
    small_run(data, data / "plain", "train.epochs=1")
    run = data / "run"
    small_run(data, run, "train.epochs=1", "train.max_steps=1")
    config = read_config(run)
    del config["logger"]
    (run / "config.yaml").write_text(yaml.safe_dump(config))

    resume(run, RECORDER, "+logger.fails_in=nothing", "train.max_steps=2")
    resume(run, "train.max_steps=3")
    assert calls_of("start") == [(None,), ("first",)]
    assert calls_of("finish") == [("stopped",)] * 2
    assert calls_of("log_image") == [("clusters/nearest", "uint8", 3)] * 2
    assert [values["loss"] for _, values in calls_of("log_metrics") if "loss" in values] == logged(run)[1:]
    assert compose_settings([f"run_dir={run}", "logger=mlflow"]).logger.keywords == {"experiment": None, "name": None}
    assert compose_settings([f"init_from={run}"]).logger is None

    CALLS.clear()
    assert "changes" not in small_run(data, run, "train.epochs=1", "logger=tensorboard")
    assert not CALLS
    assert logged(run) == logged(data / "plain")
    assert (run / "clusters.csv").read_bytes() == (data / "plain/clusters.csv").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("fails_in=start", "Recorder did not start, and training goes on without it: ConnectionError"),
        ("fails_in=log_metrics", "Recorder failed, and training goes on: ConnectionError"),
        ("hangs_in=start", "Recorder is too far behind"),
        ("hangs_in=finish", "Recorder has not finished in time"),
    ],
)
def test_a_failing_tracker_costs_one_warning(data, monkeypatch, capsys, fault, warning):
    if fault.startswith("hangs"):
        monkeypatch.setattr(background, "_SILENT_WAIT_SECONDS", 0)
        monkeypatch.setattr(background, "_WAIT_SECONDS", 0.1)
        monkeypatch.setattr(background, "_MAX_WAITING_CALLS", 2)
    assert small_run(data, data / "run", RECORDER, f"+logger.{fault}", "train.epochs=1")["status"] == "done"
    assert len(logged(data / "run")) == 5
    assert capsys.readouterr().err.count(warning) == 1


def test_the_tracker_learns_that_a_run_has_failed(data, monkeypatch):
    monkeypatch.setattr(Trainer, "train_step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        small_run(data, data / "run", RECORDER)
    assert calls_of("finish") == [("failed",)]


@pytest.mark.slow
def test_a_stored_logger_is_checked_and_eval_needs_none(data):
    run = data / "run"
    small_run(data, run, "train.max_steps=1")
    for planted, words in [
        ({"_target_": "equipart.storage.files.write_text", "path": str(data / "marker")}, "neither a Tracker class"),
        ({"_target_": "torch.utils.tensorboard.SummaryWriter", "log_dir": str(data / "marker")}, "EQUIPART_TRUST"),
    ]:
        (run / "config.yaml").write_text(yaml.safe_dump(read_config(run) | {"logger": planted}))
        with pytest.raises(InputError, match=words):
            resume(run)
    cli.app(["eval", str(run)], standalone_mode=False)
    assert (run / "eval.json").exists() and not (data / "marker").exists()


@pytest.mark.slow
def test_the_documented_logger_gets_each_step_once_from_two_ranks(data):
    section = (ROOT / "docs/extending.md").read_text().split("\n## Loggers\n")[1]
    name, code = re.search(r"```python\n# (\S+)\n(.*?)```", section, re.DOTALL).groups()
    Path(name).write_text(code)
    command = shlex.split(re.search(r"^equipart (.*)", section, re.MULTILINE)[1])
    small = [override for override in small_overrides(data, "noted") if not override.startswith("run_dir=")]
    for ending in equipart(*command, *small, ranks=2, cwd=data):
        assert ending.status == 0, ending.output
    lines = [line for line in Path("losses.txt").read_text().splitlines() if "'loss'" in line]
    assert [line.split(",")[0] for line in lines] == [
        f"{step} {{'loss': {loss}" for step, loss in enumerate(logged("noted"), 1)
    ]
