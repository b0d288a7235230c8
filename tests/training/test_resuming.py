"""A run is defined by what it stored: other defaults, changed settings and files that have gone."""

import json
import re
import shutil

import pytest
import torch

from commands import ROOT, assert_same_run, equipart
from equipart import cli
from equipart.common import precision as precision_module
from equipart.errors import InputError
from equipart.launch.sweep.jobs import Job
from equipart.launch.sweep.local import Runner
from equipart.storage.records import read_config, read_summary
from equipart.storage.tensor_file import load_tensors, save_tensors
from equipart.training import compose_settings, train
from equipart.training.config import compose, request
from small_runs import last_state, small_overrides, small_run, write_patterns

pytestmark = pytest.mark.slow


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return write_patterns(tmp_path / "data", test=12)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = write_patterns(tmp_path_factory.mktemp("stopped"))
    small_run(folder, folder / "run", "train.max_steps=1")
    return folder / "run"


def typed(*arguments, **options):
    (ending,) = equipart(*arguments, **options)
    assert ending.status == 0, ending.output
    return ending.output


def in_process(*arguments):
    cli.app(list(map(str, arguments)), standalone_mode=False)


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_runs_and_sweeps_outlive_retuned_defaults(data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Runner, "run", lambda *_, **__: None)  # A queued job has its settings already.
    chosen = [f"data.root={data}", "data=arrays", "preset=tiny", "method=swav", "train.epochs=2", "train.device=cpu"]
    train(compose_settings([*chosen, "run_dir=unbroken", "train.batch_size=20"]))
    train(compose_settings([*chosen, "run_dir=run", "train.batch_size=20", "train.max_steps=2"]))
    in_process("sweep", "sweep", *chosen, "seed=0")

    conf = shutil.copytree(ROOT / "conf", tmp_path / "later")
    replace(conf / "preset/tiny.yaml", "prototypes: 50", "prototypes: 9")
    replace(conf / "preset/tiny.yaml", "name: adamw", "name: sgd")
    replace(conf / "views/digits.yaml", "size: 12", "size: 10")
    replace(conf / "encoder/tiny.yaml", "grid: 2", "grid: 1")
    for module in (compose, request):
        monkeypatch.setattr(module, "CONFIG_DIR", conf)

    train(compose_settings([*chosen, "run_dir=run", "train.batch_size=20"]))
    assert "optim.name is adamw, where a new run would get sgd" in capsys.readouterr().out
    assert read_config(tmp_path / "run") | {"run_dir": None} == read_config(tmp_path / "unbroken") | {"run_dir": None}
    torch.testing.assert_close(last_state(tmp_path / "run"), last_state(tmp_path / "unbroken"))
    in_process("sweep", "sweep", *chosen, "seed=0,1")
    assert re.search(r"2 runs \(1 \w+, 1 new\)", capsys.readouterr().out)
    configs = [Job.load(path.parent).config for path in tmp_path.glob("sweep/*/job.json")]
    assert [config["method"]["prototypes"] for config in configs] == [50, 50]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.epochs=5", "train.epochs was 4 and is now 5"),
        ("views.large.vflip=0.5", "views.large.vflip was 0.0 and is now 0.5"),
        ("~views.small", "views.small.size was 6 and is now None"),
        ("optim=sgd", "optim.name was adamw and is now sgd"),
        ("views=fashion_mnist", "views.large.* was"),
    ],
)
def test_a_typed_contradiction_is_refused(stopped, override, words):
    with pytest.raises(InputError, match=words):
        small_run(stopped.parent, stopped, override)


def test_an_edit_to_ones_own_file_counts_as_typed(data, tmp_path):
    own = tmp_path / "mine/experiment/own.yaml"
    own.parent.mkdir(parents=True)
    own.write_text("# @package _global_\nmethod: {eps: 0.04}\n")
    overrides = f"hydra.searchpath=['file://{tmp_path}/mine']", "experiment=own"
    small_run(data, tmp_path / "run", *overrides, "train.max_steps=1")
    replace(own, "0.04", "0.03")
    with pytest.raises(InputError, match=r"method\.eps was 0\.04 and is now 0\.03"):
        small_run(data, tmp_path / "run", *overrides)


def test_eval_agrees_with_a_run_that_was_resumed_with_other_settings_and_moved_data(data, tmp_path):
    run_dir = tmp_path / "run"
    small_run(data, run_dir, "train.max_steps=3", "clusters=9")
    moved = data.rename(tmp_path / "moved")
    output = typed("train", f"run_dir={run_dir}", f"data.root={moved}", "eval.cluster_on=encoder", "train.device=cpu")
    assert "from step 3, eval.cluster_on is encoder; it was head" in output
    in_process("eval", run_dir, "--device", "cpu")
    scores, summary = json.loads((run_dir / "eval.json").read_text()), read_summary(run_dir)
    assert (summary["status"], summary["step"]) == ("done", 20)
    assert [scores[name] for name in ("acc", "nmi", "knn")] == [summary[name] for name in ("acc", "nmi", "knn")]


def test_a_changed_micro_batch_is_said_recorded_and_kept(data, tmp_path, capsys):
    small_run(data, tmp_path, "train.max_steps=2")
    small_run(data, tmp_path, "train.max_steps=4", "train.micro_batch_size=7")
    assert "from step 2, train.micro_batch_size is 7; it was None" in capsys.readouterr().out
    summary = small_run(data, tmp_path, "train.max_steps=6")
    assert summary["changes"] == [{"step": 2, "key": "train.micro_batch_size", "was": None, "now": 7}]
    assert read_config(tmp_path)["train"]["micro_batch_size"] == 7


def test_a_run_does_without_the_weights_that_it_started_from(stopped, tmp_path):
    data = stopped.parent
    options = f"encoder.weights={shutil.copytree(stopped, tmp_path / 'first')}", "train.epochs=2"
    small_run(data, tmp_path / "unbroken", *options)
    small_run(data, tmp_path / "run", *options, "train.max_steps=7")
    shutil.rmtree(tmp_path / "first")
    (path,) = shutil.copytree(tmp_path / "run", tmp_path / "undescribed").glob("checkpoints/*")
    tensors, header = load_tensors(path, "checkpoint")
    del header["version"]
    save_tensors(path, "checkpoint", tensors, header | {"encoder": None})  # as the first release's are read
    for run_dir in (tmp_path / "run", tmp_path / "undescribed"):
        in_process("eval", run_dir, "--device", "cpu")
        small_run(data, run_dir, *options)
        assert_same_run(tmp_path / "unbroken", run_dir)


def test_auto_precision_is_stored_as_resolved_and_kept_on_other_hardware(data, tmp_path, monkeypatch):
    for has_bf16, steps in ((True, 2), (False, 4)):
        monkeypatch.setattr(precision_module, "has_fast_bf16", lambda device, answer=has_bf16: answer)
        summary = small_run(data, tmp_path, "train.precision=auto", f"train.max_steps={steps}")
        assert (summary["step"], summary["skipped_steps"]) == (steps, 0)
        assert read_config(tmp_path)["train"]["precision"] == "bf16"


def test_settings_composed_before_the_run_began_still_resume_it(data, tmp_path):
    overrides = [each for each in small_overrides(data, tmp_path, "preset=small") if "batch_size" not in each]
    overrides += ["encoder=tiny", "views=digits", "train.max_steps=2"]
    settings = compose_settings(overrides)
    assert train(settings)["restarts"] == 0
    assert train(settings)["restarts"] == 1
    assert (settings.train.batch_size, read_config(tmp_path)["train"]["batch_size"]) == (512, 32)
