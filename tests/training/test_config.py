import itertools
import os
import shutil

import hydra
import pytest
import yaml
from hydra.core.config_store import ConfigStore

from commands import equipart
from equipart.errors import InputError
from equipart.launch.sweep.grid import expand
from equipart.training import compose_settings, train
from equipart.training.config.request import CONFIG_DIR
from small_runs import compose_quickly, small_overrides, small_run, write_patterns

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.epoch=3", r"train\.epoch is not a setting; did you mean train\.epochs\?"),
        ("+train.epoch=3", r"train\.epoch is not a setting; did you mean train\.epochs\?"),
        ("+method.temperatur=1", r"method\.temperatur is not a setting; did you mean method\.temperature\?"),
        ("method=propos method.momentun=1", r"did you mean method\.momentum\?"),
        ("+sead=1", "sead is not a setting; did you mean seed"),
        ("train.batch_size=0", r"train\.batch_size must be a whole number, 2 or more, not 0"),
        ("train.epochs=1.5", r"train\.epochs must be a whole number"),
        ("train.precision=fp8", r"train\.precision must be one of auto, bf16, fp16, fp32, fp64, not 'fp8'"),
        ("parallel.batch_norm_ranks=0", r"parallel\.batch_norm_ranks"),
        ("train.cuda_graphs=true", r"train\.cuda_graphs needs train\.compile=true"),
        ("optim.lr=nan", r"optim\.lr must be a finite number"),
        ("method.eps=0", r"method\.eps must be a finite number, above 0, not 0"),
        ("clusters=1", "clusters must be a whole number, 2 or more, or null, not 1"),
        ("encoder.widths=[4,0]", r"encoder\.widths must be a list, each item a whole number, 1 or more"),
        ("views.large.flip=2", r"views\.large\.flip must be between 0 and 1"),
        ("views.large.size=big", r"views\.large\.size"),
        ("views.large.count=1 views.small.size=8", "views needs a count of at least 2"),
        ("method=moco", "method=moco is not one of: byol, capi, deepcluster, dino, dinov2, distill, propos, sela, sim"),
        ("logger=null", "logger=null is not one of: mlflow, tensorboard, wandb"),
        ("views=5", "views=5 is not one of: "),
        ("views.large=3", r"views\.large is a group of settings, and cannot be 3"),
        ("+views.size=3", r"views\.size is not a setting; did you mean views\.\w+\.size"),
        ("encoder.name=resnet19", "the encoder 'resnet19' is not"),
        ("method._target_=nowhere.Method", r"method\._target_: cannot import nowhere\.Method"),
        ("data._target_=equipart_data.folder.load_all", r"data\._target_: cannot import equipart_data\.folder"),
        ("data=folder", r"data\.root needs a value"),
        ("data=folder data.root=/no/such/folder", r"data\.root: /no/such/folder does not exist"),
        ("encoder.weights=/no/such/file", r"encoder\.weights: /no/such/file does not exist"),
        ("train=5", "train"),
        ("seed=1,2", "Ambiguous value for argument"),
    ],
)
def test_a_bad_setting_gets_one_line_that_names_it(overrides, message):
    with pytest.raises(InputError, match=message) as caught:
        compose_settings(overrides.split())
    assert "\n" not in str(caught.value)


def choices(group):
    return [f"{group}={path.stem}" for path in sorted((CONFIG_DIR / group).glob("*.yaml"))]


@pytest.mark.parametrize("groups", [["experiment"], ["data", "views", "encoder", "optim"]], ids=" ".join)
def test_every_choice_composes(groups, tmp_path):
    for row in itertools.zip_longest(*map(choices, groups)):
        root = [f"data.root={tmp_path}"] if row[0] and "digits" not in row[0] else []
        assert compose_settings([*filter(None, row), *root]).train.epochs >= 1


@pytest.mark.parametrize(("data", "published", "size"), [("cifar10", "cifar", 32), ("folder", "imagenet", 224)])
def test_data_and_method_alone_give_settings_that_suit_them(tmp_path, data, published, size):
    chosen = [f"data={data}", f"data.root={tmp_path}"]
    swav, propos = compose_settings(chosen), compose_settings([*chosen, "method=propos"])
    assert (swav.config["encoder"]["name"], swav.views[0].size) == ("resnet18", size)
    assert (swav.optim.name, propos.optim.name) == ("muon", "sgd")
    assert compose_settings([*chosen, f"preset={published}"]).optim.name == "lars"


def test_what_is_typed_wins_over_a_recipe(tmp_path):
    typed = ["experiment=imagenet_swav", f"data.root={tmp_path}", "optim=sgd", "encoder=convnext_tiny", "views=two_224"]
    settings = compose_settings(typed)
    assert (settings.optim.name, settings.optim.lr) == ("sgd", 0.05)
    assert (settings.config["encoder"]["name"], len(settings.views)) == ("convnext_tiny", 1)


@pytest.mark.parametrize("name", ["timm:resnet18.a1_in1k", "hf:facebook/dinov2-small"])
def test_a_hub_name_is_an_encoder_choice(name):
    encoder = compose_settings([f"encoder={name}"]).config["encoder"]
    assert (encoder["name"], encoder["pretrained"]) == (name, True)


EXPERIMENT = "# @package _global_\n# Café\ndefaults:\n  - override /method: dino\nseed: 3\n"


def compose_own_experiment(folder, content, name="mine"):
    (folder / "experiment").mkdir(exist_ok=True)
    (folder / "experiment" / f"{name}.yaml").write_bytes(content)
    return compose_settings([f"hydra.searchpath=['file://{folder}']", f"experiment={name}"])


@pytest.mark.parametrize("name", ["2026", "1.10", "true"])
def test_an_options_name_is_text(tmp_path, name):
    assert compose_own_experiment(tmp_path, EXPERIMENT.encode(), name).seed == 3


@pytest.mark.parametrize(
    "content",
    [
        EXPERIMENT.encode("utf-8-sig"),
        EXPERIMENT.replace("\n", "\r\n").encode("utf-16"),
        f"# {'A long title. ' * 50}\n\n{EXPERIMENT}".encode(),
        f"---\n{EXPERIMENT}".encode(),
        f"\ufeff# A title\n{EXPERIMENT}".replace("\n", "\r").encode("utf-16-be"),
    ],
    ids=["byte-order mark", "PowerShell", "title", "document marker", "big-endian, CR"],
)
def test_a_yaml_file_as_people_save_it_gives_the_same_settings(content, tmp_path):
    assert compose_own_experiment(tmp_path, content).config == compose_settings(["method=dino", "seed=3"]).config


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (EXPERIMENT.replace("  -", "\t-").encode(), r"cannot read .*mine\.yaml.*line 4"),
        (EXPERIMENT.encode("cp1252"), r"mine\.yaml: save it as UTF-8"),
        (EXPERIMENT.partition("\n")[2].encode(), "must begin with the line `# @package _global_`"),
        (b"seed: 3", "must begin with the line `# @package _global_`"),
    ],
    ids=["tab", "Windows-1252", "no package, with defaults", "no package"],
)
def test_a_faulty_yaml_file_gets_one_line_that_names_the_cause(content, message, tmp_path):
    with pytest.raises(InputError, match=message) as caught:
        compose_own_experiment(tmp_path, content)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "arguments",
    [
        "--config-dir mine",
        "hydra.searchpath=[file://mine]",
        "hydra.searchpath=[mine]",
        "--config-dir main --config-name main",
        "--config-path {folder}/whole --config-dir mine",
    ],
)
def test_hydras_own_entry_point_reads_such_a_file_too(arguments, tmp_path):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/mine.yaml").write_text(f"---\n{EXPERIMENT}", encoding="utf-16")
    (tmp_path / "main").mkdir()
    main = "defaults: [config, _self_]\nhydra: {searchpath: ['file://mine']}"
    (tmp_path / "main/main.yaml").write_text(main, encoding="utf-16")
    whole = shutil.copytree(CONFIG_DIR, tmp_path / "whole")
    (whole / "config.yaml").write_text((whole / "config.yaml").read_text(), encoding="utf-16")
    (ending,) = equipart(
        "train", *arguments.format(folder=tmp_path).split(), "experiment=mine", "--cfg", "all", cwd=tmp_path
    )
    assert ending.status == 0, ending.output
    config = yaml.safe_load(ending.output)
    assert (config["seed"], config["hydra"]["runtime"]["choices"]["method"]) == (3, "dino")


def test_a_sweep_reads_such_files_too(tmp_path):
    for name, text in {"experiment": f"---\n{EXPERIMENT}", "slurm": "nodes: 4"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.yaml").write_text(text, encoding="utf-16")
    grid = expand(["slurm=mine"], config_dir=tmp_path)
    assert (grid.profile.nodes, compose_settings([*grid.search_path, "experiment=mine"]).seed) == (4, 3)


@pytest.mark.parametrize("initialised", ["before", "after"])
def test_a_host_programs_hydra_is_left_alone(initialised, tmp_path):
    (tmp_path / "part").mkdir()
    (tmp_path / "part/one.yaml").write_text("# Hydra ignores the next line.\n# @package _global_\nvalue: 1")
    (tmp_path / "host.yaml").write_text("defaults: [part: one]")
    if initialised == "after":
        compose_settings(["encoder=convnext_tiny"])
    with hydra.initialize_config_dir(str(tmp_path), "host", version_base="1.2"):
        if initialised == "before":
            compose_settings(["encoder=convnext_tiny"])
        config = hydra.compose("host", return_hydra_config=True)
    assert (config.part.value, config.hydra.job.name, config.hydra.runtime.version_base) == (1, "host", "1.2")
    assert {source.schema for source in config.hydra.runtime.config_sources} == {"pkg", "file", "structured"}
    assert not {"encoder", "views"} & set(ConfigStore.instance().list(""))


def test_the_tests_shortcut_gives_what_hydra_composes(tmp_path):
    for more in (["method.dim=4"], ["~views.small", "++seed=3", "optim=sgd"]):
        overrides = small_overrides(tmp_path, tmp_path / "run", *more, method="dino")
        assert compose_quickly(overrides).request == compose_settings(overrides).request


def test_a_faulty_file_or_a_password_in_a_file_that_is_not_chosen_does_not_count(tmp_path, monkeypatch):
    monkeypatch.setenv("EQUIPART_CREDENTIALS", "")
    (tmp_path / "faulty.yaml").write_text("a: [")
    (tmp_path / "unclosed.yaml").write_text("a: ${b")
    (tmp_path / "guarded.yaml").write_text("url: https://ann:word@images.invalid/set")
    assert compose_own_experiment(tmp_path, EXPERIMENT.encode()).seed == 3
    assert os.environ["EQUIPART_CREDENTIALS"] == ""


@pytest.mark.parametrize("group", ["experiment/parts", "site/rack/deep"])
def test_an_optional_file_counts_at_any_depth_and_whatever_it_holds(group, tmp_path, monkeypatch):
    monkeypatch.setenv("EQUIPART_CREDENTIALS", "")
    extra = tmp_path / group / "extra.yaml"
    extra.parent.mkdir(parents=True)
    extra.write_text("# @package _global_\nclusters: 7\ndata: {root: 'https://ann:word@images.invalid/set.tar'}")
    experiment = f"# @package _global_\ndefaults:\n  - optional /{group}: extra\n  - override /data: folder"
    config = compose_own_experiment(tmp_path, experiment.encode()).config
    assert (config["clusters"], config["data"]["root"]) == (7, "https://images.invalid/set.tar")
    extra.write_text("a: [")
    with pytest.raises(InputError, match=r"cannot read .*extra\.yaml"):
        compose_settings([f"hydra.searchpath=['file://{tmp_path}']", "experiment=mine"])


def test_a_run_that_named_its_loader_by_a_module_that_has_moved_resumes(tmp_path):
    small_run(write_patterns(tmp_path), tmp_path / "run", "train.max_steps=1")
    path = tmp_path / "run/config.yaml"
    path.write_text(path.read_text().replace("equipart_data.load_arrays", "equipart_data.arrays.load_arrays"))
    assert train(compose_settings([f"run_dir={tmp_path / 'run'}", "train.max_steps=2"]))["restarts"] == 1
