"""Someone else's run does not run their code, and a user's own code keeps working. Planted code only makes a marker."""

import importlib
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from commands import ROOT, equipart
from equipart import cli
from equipart.common.nested import put
from equipart.common.targets import resolved_names
from equipart.errors import InputError
from equipart.launch.sweep.jobs import Job
from equipart.launch.sweep.local import Runner
from equipart.models import load_encoder
from equipart.storage.records import read_config, read_summary
from equipart.storage.tensor_file import load_tensors, save_tensors, stored_kind
from equipart.training import compose_settings, train
from small_runs import small_overrides, small_run, write_patterns

pytestmark = pytest.mark.slow

PLANTED = """
import pathlib, torch
pathlib.Path({marker!r}).touch()
class Net(torch.nn.Module): ...
"""


def typed(*arguments):
    cli.app(list(map(str, arguments)), standalone_mode=False)


def resume(run_dir):
    return train(compose_settings([f"run_dir={run_dir}", "train.max_steps=3"]))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    small_run(write_patterns(folder), folder / "run", "train.max_steps=2")
    return folder / "run"


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "marker"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The working folder. Modules that a test imports from it are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    resolved_names.clear()  # Each test stands for a new process.
    yield tmp_path
    for name in ("mine", "planted", "theirs", "theirs.planted", "lab", "other"):
        sys.modules.pop(name, None)


@pytest.fixture
def run(original, home, marker):
    run_dir = shutil.copytree(original, home / "theirs")
    (run_dir / "planted.py").write_text(PLANTED.format(marker=str(marker)))
    return run_dir


def edit_config(run_dir, changes):
    config = read_config(run_dir)
    for key, value in changes.items():
        put(config, key, value)
    (run_dir / "config.yaml").write_text(yaml.safe_dump(config))


def edit_architecture(run_dir, name, options):
    for path in [run_dir / "model.safetensors", run_dir / "encoder.safetensors"]:
        tensors, header = load_tensors(path, stored_kind(path))
        del header["version"]
        save_tensors(path, stored_kind(path), tensors, header | {"architecture": {"name": name, "options": options}})


def uses_of_the_model(run_dir, data):
    return [
        ["predict", run_dir, data, "--out", "new.csv"],
        ["export", run_dir, "--out", "exported"],
        ["cluster", data, "--k", 2, "--out", "grouped", "--encoder", run_dir],
        ["cluster", data, "--k", 2, "--out", "bare", "--encoder", run_dir / "encoder.safetensors"],
    ]


@pytest.mark.parametrize(
    ("section", "target", "argument", "words"),
    [
        ("data", "os.makedirs", "name", "part of Python itself"),
        ("data", "torch.os.makedirs", "name", "in the installed package torch"),
        ("data", "torch.optim.optimizer.torch.os.makedirs", "name", "neither a Source class"),
        ("data", "torch.optim.optimizer.torch.hub.set_dir", "d", "neither a Source class"),
        ("data", "numpy.savetxt", "fname", "in the installed package numpy"),
        ("data", "mine.SummaryWriter", "log_dir", "neither a Source class"),
        ("data", "equipart.storage.files.write_text", "path", "neither a Source class"),
        ("data", "equipart.common.targets.resolve_target", "path", "neither a Source class"),
        ("data", "mine.makedirs", "name", "neither a Source class"),
        ("data", "mine.tidy", "path", "neither a Source class"),
        ("data", "numpy.f2py.__main__.main", "name", "not the name of a class"),
        ("data", "${oc.env:HOME}", "name", "not the name of a class"),
        ("data", "theirs.planted.Net", "name", "would run code from that folder"),
        ("method", "theirs.planted:Net", "name", "would run code from that folder"),
        ("method", "mine.SummaryWriter", "log_dir", "neither a Method class"),
        ("encoder", "theirs.planted.Net", "path", "would run code from that folder"),
        ("encoder", "mine.SummaryWriter", "log_dir", "must be a subclass of torch.nn.Module"),
        ("method.activation", "os.makedirs", "name", "part of Python itself"),
        ("encoder.block", "mine.makedirs", "name", "neither a Module class"),
    ],
)
def test_a_stored_config_cannot_call_what_it_likes(run, home, marker, section, target, argument, words):
    imports = "from os import makedirs\nfrom torch.utils.tensorboard import SummaryWriter\n"
    (home / "mine.py").write_text(imports + "def tidy(path) -> None:\n    makedirs(path)")
    node = {"_target_": target, argument: str(marker)}
    edit_config(run, {section: node})
    with pytest.raises(InputError, match=words):
        typed("eval", run)
    with pytest.raises(InputError, match=words):
        resume(run)
    assert not marker.exists()


def test_the_config_in_a_checkpoint_is_checked_too(run, marker):
    (run / "config.yaml").unlink()
    (path,) = run.glob("checkpoints/step_*.safetensors")
    state, header = load_tensors(path, "checkpoint")
    del header["version"]
    config = yaml.safe_load(header["config"]) | {"data": {"_target_": "os.makedirs", "name": str(marker)}}
    save_tensors(path, "checkpoint", state, header | {"config": yaml.safe_dump(config)})
    for use in (lambda: typed("eval", run), lambda: resume(run)):
        with pytest.raises(InputError, match="part of Python itself"):
            use()
    assert not marker.exists()


def test_a_name_that_only_starts_like_ours_is_checked_too(run, marker, monkeypatch):
    (run / "planted.py").rename(run / "equipart_extra.py")
    edit_config(run, {"data._target_": "equipart_extra.Net"})
    monkeypatch.chdir(run)
    with pytest.raises(InputError, match="would run code from that folder"):
        typed("eval", ".")
    assert not marker.exists()


def test_an_interpolation_in_a_stored_config_stays_text(run):
    edit_config(run, {"data.root": "${oc.env:HOME}"})
    for use in (lambda: typed("eval", run), lambda: resume(run)):
        with pytest.raises(InputError, match=re.escape("${oc.env:HOME} does not exist")):
            use()


@pytest.mark.parametrize("is_on_path", [False, True], ids=["equipart", "python -m equipart"])
@pytest.mark.parametrize(("start", "name"), [("theirs", "planted.Net"), (".", "theirs.planted.Net")])
def test_an_encoder_in_the_runs_folder_is_not_imported(original, run, marker, monkeypatch, start, name, is_on_path):
    edit_architecture(run, f"class:{name}", {})
    monkeypatch.chdir(start)
    if is_on_path:
        monkeypatch.syspath_prepend(Path.cwd())
    for command in uses_of_the_model(run, original.parent / "train.npz"):
        with pytest.raises(InputError, match=f"would run code from that folder.*set EQUIPART_TRUST={name}"):
            typed(*command)
    assert not marker.exists()


def test_a_checkpoint_cannot_name_an_encoder_in_its_folder(run, marker):
    edit_config(run, {"encoder.weights": str(run / "encoder.safetensors")})
    unfinished = {key: value for key, value in read_summary(run).items() if key != "clusters"}
    (run / "summary.json").write_text(json.dumps(unfinished))  # Only then does eval read the checkpoint.
    (path,) = run.glob("checkpoints/step_*.safetensors")
    state, header = load_tensors(path, "checkpoint")
    del header["version"]
    header["encoder"]["architecture"] = {"name": "class:theirs.planted.Net", "options": {}}
    save_tensors(path, "checkpoint", state, header)
    for use in (lambda: typed("eval", run), lambda: resume(run)):
        with pytest.raises(InputError, match="would run code from that folder"):
            use()
    assert not marker.exists()


@pytest.mark.parametrize(
    ("name", "options", "key"),
    [
        ("hf:theirs", {"trust_remote_code": True}, "trust_remote_code"),
        ("hf:theirs", {"config": {"model_type": "vit", "attn_implementation": "a/b"}}, "attn_implementation"),
        ("timm:test_resnet", {"checkpoint_path": "theirs/planted.py"}, "checkpoint_path"),
        ("class:custom_parts.Wide", {"loader": {"weights_only": False}}, "weights_only"),
    ],
)
def test_a_stored_option_cannot_ask_for_code(run, name, options, key):
    edit_architecture(run, name, options)
    edit_config(run, {"encoder": {"name": name, **options}})
    for command in (["export", run], ["eval", run]):
        with pytest.raises(InputError, match=f"names {key}, which is set to"):
            typed(*command)


def test_resuming_from_inside_a_run_loads_none_of_its_plugins(run, marker):
    (run / "hydra_plugins").mkdir()
    shutil.copy(run / "planted.py", run / "hydra_plugins")
    (ending,) = equipart("train", "run_dir=.", "train.max_steps=3", cwd=run)
    assert ending.status == 0, ending.output
    assert read_summary(run)["step"] == 3 and not marker.exists()


@pytest.mark.parametrize(("variable", "value"), [("EQUIPART_TRUST", "a,planted.Net"), ("PYTHONPATH", "{run}")])
def test_the_user_may_ask_for_the_code_in_a_run(run, marker, monkeypatch, variable, value):
    with (run / "planted.py").open("a") as file:
        file.write("from equipart.models.tiny import TinyNet as Net")
    _, header = load_tensors(run / "encoder.safetensors", "encoder")
    edit_architecture(run, "class:planted.Net", header["architecture"]["options"])
    monkeypatch.chdir(run)
    monkeypatch.setenv(variable, value.format(run=run))
    typed("cluster", read_config(run)["data"]["root"], "--k", 2, "--out", run.parent / "grouped", "--encoder", ".")
    assert marker.exists() and read_summary(run.parent / "grouped")["encoder"] == "class:planted.Net"


def name_a_function_in(folder, run, marker):
    """Make the run's data that of `lab.images`, a function without annotations, whose import makes the marker."""
    folder.mkdir(exist_ok=True)
    function = "from equipart_data import load_arrays\ndef images(root):\n    return load_arrays(root)"
    (folder / "lab.py").write_text(PLANTED.format(marker=str(marker)) + function)
    edit_config(run, {"data": {"_target_": "lab.images", "root": read_config(run)["data"]["root"]}})


def test_a_users_function_needs_no_annotation(run, home, marker):
    name_a_function_in(home, run, marker)
    typed("eval", run)
    assert json.loads((run / "eval.json").read_text())["step"] == 2


@pytest.mark.parametrize("way", ["typed", "allowed"])
def test_an_installed_package_is_imported_only_if_typed_or_allowed(run, home, marker, monkeypatch, way):
    name_a_function_in(home / "site-packages", run, marker)
    monkeypatch.syspath_prepend(home / "site-packages")
    with pytest.raises(InputError, match=r"in the installed package lab\. .* set EQUIPART_TRUST=lab\.images"):
        resume(run)
    assert not marker.exists()
    monkeypatch.setenv("EQUIPART_TRUST", "lab.images" if way == "allowed" else "")
    compose_settings([f"run_dir={run}", *["data._target_=lab.images"] * (way == "typed")])
    assert marker.exists()


def test_a_typed_encoder_of_an_installed_package_opens_again_in_that_process(original, home, monkeypatch):
    (home / "site-packages").mkdir()
    (home / "site-packages/lab.py").write_text("from custom_parts import Wide as Net")
    monkeypatch.syspath_prepend(home / "site-packages")
    small_run(original.parent, home / "run", "encoder.name='class:lab.Net'", "train.max_steps=1")
    assert load_encoder(home / "run").name == "class:lab.Net"
    resolved_names.clear()
    with pytest.raises(InputError, match="in the installed package lab"):
        load_encoder(home / "run")


def test_a_typed_encoder_resumes_with_its_stored_options_which_are_still_checked(run, home, monkeypatch):
    (home / "site-packages").mkdir()
    (home / "site-packages/lab.py").write_text("from equipart.models.tiny import TinyNet as Net")
    monkeypatch.syspath_prepend(home / "site-packages")
    overrides = [f"run_dir={run}", "encoder.name='class:lab.Net'"]
    edit_config(run, {"encoder": {"name": "class:lab.Net", "channels": 1, "grid": 3}})
    assert compose_settings(overrides).config["encoder"]["grid"] == 3
    edit_config(run, {"encoder.trust_remote_code": True})
    with pytest.raises(InputError, match="names trust_remote_code"):
        compose_settings(overrides)


def test_a_missing_module_is_named_with_the_remedy(run):
    edit_config(run, {"data._target_": "mine.noise"})
    with pytest.raises(InputError, match=r"needs mine\.noise, .* start from the folder that has it"):
        typed("eval", run)


def test_the_documented_parts_in_the_working_folder_serve_every_command(home):
    page = (ROOT / "docs/extending.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    labelled = "Split(ArrayImages(images), np.arange(count) % 2)}, ['even', 'odd'])"
    (home / "mine.py").write_text(code.replace("Split(ArrayImages(images))})", labelled))
    for name, text in re.findall(r"```yaml\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text(text)
    training = re.search(r"```sh\nequipart (.*?)\n```", page)[1].split()
    commands = [[*training, "train.max_steps=1"], ["train", "run_dir=out"], ["eval", "out"]]
    for command in [*commands, *uses_of_the_model(Path("out"), write_patterns(home) / "train.npz")]:
        (ending,) = equipart(*command, cwd=home)
        assert ending.status == 0, ending.output
    assert len((home / "new.csv").read_text().splitlines()) == 1 + 70
    assert (home / "exported/model.pt2").exists() and (home / "out/eval.json").exists()


@pytest.fixture
def sweep(original, home, monkeypatch):
    """The command of a sweep that has been queued once. Its jobs never start."""
    monkeypatch.setattr(Runner, "run", lambda *_, **__: None)
    command = ["sweep", home / "theirs", "train.epochs=1"]
    typed(*command)
    return command


def test_a_sweep_does_not_inherit_a_planted_target(sweep, home, marker):
    (run_dir,) = home.glob("theirs/run_*")
    record = json.loads((run_dir / "job.json").read_text())
    record["config"]["data"] = {"_target_": "os.makedirs", "name": str(marker)}
    (run_dir / "job.json").write_text(json.dumps(record))
    typed("status", "theirs")
    typed("sweep", "theirs", "--cancel")
    with pytest.raises(InputError, match="part of Python itself"):
        typed(*sweep)
    assert not marker.exists()


def test_a_sweeps_run_cannot_name_code_from_the_sweep(run, home, marker):
    run_dir = shutil.copytree(run, home / "copy").rename(run / "seed-0")
    Job(read_config(run_dir), {}, []).save(run_dir)
    edit_config(run_dir, {"data._target_": "theirs.planted.Net"})
    with pytest.raises(InputError, match="would run code from that folder"):
        typed("eval", run_dir)
    assert not marker.exists()


@pytest.mark.parametrize("name", ["sitecustomize.py", "equipart/errors.py"])
def test_a_changed_snapshot_is_kept_and_not_run(sweep, home, capsys, name):
    (code,) = home.glob("theirs/code/*")
    (code / name).write_text("changed")
    typed(*sweep)
    job = Job.load(next(home.glob("theirs/run_*")))
    assert job.code == f"{code.name}-2" and "was changed after it was written" in capsys.readouterr().err
    assert (code / name).read_text() == "changed" and not (code.with_name(job.code) / "sitecustomize.py").exists()


def test_a_whole_snapshot_is_used_again_without_its_bytecode(sweep, home):
    (code,) = home.glob("theirs/code/*")
    compiled = Path(importlib.util.cache_from_source(code / "equipart/errors.py"))
    compiled.parent.mkdir()
    compiled.write_text("changed")
    typed(*sweep)
    assert list(home.glob("theirs/code/*")) == [code] and not compiled.exists()


@pytest.mark.parametrize("change", [{"runner": "../.."}, {"slurm_job": "--user=me"}, {"config": 3}, {"swept": "a"}])
def test_a_job_file_cannot_point_elsewhere(sweep, home, capsys, change):
    (path,) = home.glob("theirs/*/job.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    typed("status", "theirs")
    assert f"job.json is damaged: {next(iter(change))}" in capsys.readouterr().out


def test_a_sweep_freezes_a_class_from_the_working_folder(original, home, monkeypatch):
    monkeypatch.setattr(Runner, "run", lambda *_, **__: None)
    (home / "mine.py").write_text("from custom_parts import Wide")
    overrides = small_overrides(original.parent, None, "encoder.name='class:mine.Wide'")
    typed("sweep", "sweep", *(each for each in overrides if not each.startswith("run_dir")))
    assert len(list(home.glob("sweep/code/*/mine.py"))) == 1
