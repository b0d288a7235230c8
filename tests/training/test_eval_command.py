"""`equipart eval` on other data and on bare encoders, and the split that is scored."""

import json
import shutil

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier
from typer.testing import CliRunner

import equipart
from equipart.cli import app
from equipart.errors import InputError
from equipart.storage.records import read_summary
from equipart.training.evaluate import evaluate
from small_runs import small_overrides, small_run, write_kinds, write_patterns

SCORES = "acc", "nmi", "ami", "ari", "knn", "linear"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The validation split's labels are all wrong, so that a score tells which split it is of."""
    folder = write_patterns(tmp_path_factory.mktemp("data"), test=20)
    with np.load(folder / "test.npz") as test:
        np.savez(folder / "val.npz", images=test["images"], labels=(test["labels"] + 1) % 4)
    return folder


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_kinds(tmp_path_factory.mktemp("other"))


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("finished")
    small_run(data, run_dir, "train.epochs=2", method="dino")
    return run_dir


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def command(*arguments):
    CliRunner().invoke(app, ["eval", *map(str, arguments)], catch_exceptions=False)


def scores(record):
    return {name: record[name] for name in SCORES}


def test_a_run_is_scored_on_the_validation_split_and_eval_reports_the_test_split(run):
    summary = read_summary(run)
    assert summary["split"] == "val" and summary["knn"] < 0.2
    command(run)
    command(run, "--split", "val")
    test = json.loads((run / "eval.json").read_text())
    assert test["split"] == "test" and test["knn"] > 0.8
    (validation,) = run.glob("eval_*_val_*.json")
    assert json.loads(validation.read_text())["knn"] == summary["knn"]


@pytest.mark.slow
def test_eval_split_names_the_split(data, other, tmp_path):
    assert small_run(data, tmp_path / "test", "train.max_steps=1", "eval.split=test")["split"] == "test"
    with pytest.raises(
        InputError, match=r"eval\.split=val: the data has no such split with labels; it has train, test"
    ):
        small_run(other, tmp_path / "val", "eval.split=val")
    lone = shutil.copytree(data, tmp_path / "lone", ignore=shutil.ignore_patterns("test.npz"))
    assert small_run(lone, tmp_path / "val", "train.max_steps=1", "eval.split=val")["split"] == "test"


def test_other_data_gets_the_scores_of_scikit_learn_and_a_file_of_its_own(run, data, other):
    command(run)
    before = (run / "eval.json").read_bytes()
    command(run, "--data", other)
    (path,) = run.glob("eval_*.json")
    record = json.loads(path.read_text())
    assert (record["data"]["source"], record["data"]["classes"], record["split"]) == (str(other), 3, "test")

    result = equipart.train(small_overrides(data, run, "train.epochs=2", method="dino"))
    train, test = np.load(other / "train.npz"), np.load(other / "test.npz")
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.1))
    knn.fit(result.embed(train["images"]), train["labels"])
    assert record["knn"] == pytest.approx(knn.score(result.embed(test["images"]), test["labels"]))
    assert 0.4 < record["knn"] < 1

    command(run, "--data-root", other)  # The same data, so it takes the same file.
    assert (run / "eval.json").read_bytes() == before
    assert list(run.glob("eval_*.json")) == [path]


def test_a_run_needs_neither_its_data_nor_its_end(run, data):
    own = evaluate(run)
    assert scores(evaluate(run, data=data)) == pytest.approx(scores(own))
    summary = read_summary(run)
    del summary["clusters"]
    (run / "summary.json").write_text(json.dumps(summary | {"status": "running"}))
    (run / "model.safetensors").unlink()
    config = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(config.replace(str(data), "/gone"))
    assert scores(evaluate(run, data=data)) == pytest.approx(scores(own))


def test_the_checkpoint_stands_in_for_a_damaged_model(run, capsys):
    own = evaluate(run)
    (run / "model.safetensors").write_bytes(b"damaged")
    assert scores(evaluate(run)) == pytest.approx(scores(own))
    assert "the networks are taken from the checkpoint" in "".join(capsys.readouterr())


def test_out_replaces_only_the_same_evaluation(run, data, other, tmp_path):
    out = tmp_path / "scores/other.json"
    for _ in range(2):
        command(run, "--data", other, "--out", out)
    before = out.read_bytes()
    for arguments in ([run, "--data", data], [run / "encoder.safetensors", "--data", other], [run]):
        with pytest.raises(InputError, match="holds something else"):
            command(*arguments, "--out", out)
    assert out.read_bytes() == before
    assert [path.name for path in out.parent.glob("*.json")] == [out.name]


def test_a_bare_encoder_is_scored(run, other, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    transformers.Dinov2Model(transformers.Dinov2Config(**shape)).save_pretrained(tmp_path / "vit")
    transformers.BitImageProcessor().save_pretrained(tmp_path / "vit")
    monkeypatch.chdir(tmp_path)
    command(f"hf:{tmp_path / 'vit'}", "--data", other, "--size", 8)
    command(run / "encoder.safetensors", "--data", other)
    stored, published = (json.loads(path.read_text()) for path in sorted(tmp_path.glob("eval_*.json")))
    assert published["model"].startswith("hf:") and published.keys() >= set(SCORES)
    assert stored["knn"] == evaluate(run, data=other)["knn"]


def test_what_cannot_be_scored_is_named(run, tmp_path):
    np.save(tmp_path / "unlabelled.npy", np.zeros((9, 8, 8), np.uint8))
    with pytest.raises(InputError, match="has no labels to score against"):
        command(run, "--data", tmp_path / "unlabelled.npy")
    with pytest.raises(InputError, match="give --data SOURCE"):
        command("hf:facebook/dinov2-small")


def transfer(run, data):
    return scores(evaluate(run, data=data))


@pytest.mark.slow
def test_three_ranks_give_the_scores_of_one(ranks, run, other):
    assert ranks(3).run(transfer, run, other) == [pytest.approx(transfer(run, other), abs=1e-6)] * 3
