"""The number of ranks, the size of the pieces and an interruption do not change the result."""

import csv
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from clusters.cluster_cases import assert_same_table
from equipart.clusters import predict
from small_runs import METHODS, assert_same_steps, last_state, logged, small_run, write_patterns

pytestmark = pytest.mark.slow

EXACT = "train.precision=fp64", "train.epochs=3"
# Adam and LARS would hide a gradient that is wrong by a constant factor.
PLAIN_SGD = "optim.name=sgd", "optim.lr=1"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data"), test=11)


@pytest.fixture(scope="module")
def reference(data, tmp_path_factory):
    """The folder of one process's unbroken run."""
    root = tmp_path_factory.mktemp("reference")

    def folder(method):
        if not (root / method).exists():
            small_run(data, root / method, *EXACT, *PLAIN_SGD, method=method)
        return root / method

    return folder


def clusters(run_dir):
    with (run_dir / "clusters.csv").open() as file:
        return [(row["id"], row["cluster"]) for row in csv.DictReader(file)]


def assert_same_run(actual, expected):
    assert_same_steps(actual, expected)
    assert clusters(actual) == clusters(expected)


@pytest.mark.parametrize("method", METHODS)
def test_two_ranks_and_then_three_take_the_steps_of_one_process(ranks, data, reference, tmp_path, method):
    ranks(2).run(small_run, data, tmp_path, *EXACT, *PLAIN_SGD, "train.max_steps=7", method=method)
    summaries = ranks(3).run(small_run, data, tmp_path, *EXACT, *PLAIN_SGD, method=method)
    assert len(logged(tmp_path)) == 15
    assert_same_run(tmp_path, reference(method))
    assert summaries[0] == summaries[-1]
    assert summaries[0]["knn"] == logged(reference(method), "scores_test/knn")[-1]


@pytest.mark.parametrize("optimizer", [PLAIN_SGD, ("optim.name=muon",)], ids=["sgd", "muon"])
def test_the_parts_for_short_runs_take_the_same_steps_on_other_ranks(ranks, data, tmp_path, optimizer):
    terms = "method.contrastive_weight=1", "method.neighbour_weight=1", "method.neighbour_count=3"
    options = *EXACT, *optimizer, *terms, "+encoder.fixed_stem=true", "optim.frozen_fraction=0.4"
    options += ("train.epochs=2",)
    small_run(data, tmp_path / "one", *options)
    ranks(2).run(small_run, data, tmp_path / "many", *options, "train.max_steps=3")
    ranks(3).run(small_run, data, tmp_path / "many", *options)
    assert_same_run(tmp_path / "many", tmp_path / "one")


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("method", METHODS)
def test_a_run_stopped_mid_epoch_continues_bit_for_bit(ranks, data, tmp_path, method, size):
    options = ["train.epochs=3", *(["optim.name=lars", "optim.lr=5"] if method == "swav" else [])]
    ranks(size).run(small_run, data, tmp_path / "whole", *options, method=method)
    stopped = ranks(size).run(small_run, data, tmp_path / "parts", *options, "train.max_steps=7", method=method)[0]
    ranks(size).run(small_run, data, tmp_path / "parts", *options, method=method)
    assert (stopped["status"], stopped["step"]) == ("stopped", 7)
    assert logged(tmp_path / "parts") == logged(tmp_path / "whole")
    torch.testing.assert_close(last_state(tmp_path / "parts"), last_state(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("method", "images", "size", "options"),
    [
        ("swav", 9, 2, ["train.batch_size=8", "train.drop_last=false"]),  # a last batch of one image
        ("deepcluster", 9, 2, ["train.batch_size=8", "train.drop_last=false"]),
        ("swav", 2, 3, []),  # a rank without rows
        ("dino", 2, 3, ["method.targets=centre"]),
        ("propos", 2, 3, []),
        ("sela", 2, 3, []),
        ("dino", 30, 3, ["train.micro_batch_size=2"]),  # empty shares of pieces, with batch norm
    ],
)
def test_awkward_batches(ranks, tmp_path, method, images, size, options):
    data, options = write_patterns(tmp_path, images), [*EXACT, "clusters=2", "optim.name=sgd", *options]
    small_run(data, tmp_path / "one", *options, method=method)
    ranks(size).run(small_run, data, tmp_path / "many", *options, method=method)
    assert_same_run(tmp_path / "many", tmp_path / "one")
    assert len(clusters(tmp_path / "many")) == images


@pytest.mark.parametrize("method", ["swav", "deepcluster"])
def test_unreadable_files_shrink_their_batch_and_are_listed(ranks, tmp_path, method):
    folder, rng = tmp_path / "images", np.random.default_rng(0)
    folder.mkdir()
    for number in range(20):
        Image.fromarray(rng.integers(0, 256, (9 + number, 14, 3), np.uint8)).save(folder / f"{number}.png")
    for name in ("3.png", "4.png", "15.png"):
        (folder / name).write_bytes((folder / name).read_bytes()[:80])
    options = [*EXACT, "train.batch_size=5", "train.epochs=2"]
    small_run(folder, tmp_path / "one", *options, method=method, kind="folder")
    ranks(3).run(small_run, folder, tmp_path / "many", *options, method=method, kind="folder")
    assert_same_run(tmp_path / "many", tmp_path / "one")
    with (tmp_path / "many/skipped.csv").open() as file:
        assert {row["id"] for row in csv.DictReader(file)} == {"3.png", "4.png", "15.png"}
    assert len(clusters(tmp_path / "many")) == 17


@pytest.mark.parametrize(("method", "size", "spatial"), [("swav", 2, 2), ("dino", 2, 2), ("deepcluster", 4, 2)])
def test_strips_of_images_take_the_steps_of_whole_images(ranks, data, reference, tmp_path, method, size, spatial):
    options = [*EXACT, *PLAIN_SGD]
    ranks(size).run(
        small_run, data, tmp_path, *options, f"parallel.spatial={spatial}", "train.max_steps=7", method=method
    )
    small_run(data, tmp_path, *options, method=method)  # The checkpoint loads without strips.
    assert_same_run(tmp_path, reference(method))


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")
def test_ranks_compile_one_graph_for_all_views_and_take_the_steps_of_one_process(ranks, data, reference, tmp_path):
    def count_graphs():
        from torch._dynamo.utils import counters

        torch.compiler.reset()
        counters.clear()
        small_run(data, tmp_path, *EXACT, *PLAIN_SGD, "train.compile=true")
        return counters["stats"]["unique_graphs"], dict(counters["graph_break"])

    assert ranks(2).run(count_graphs) == [(1, {})] * 2
    assert_same_run(tmp_path, reference("swav"))


def test_batch_norm_in_groups_keeps_one_model_and_resumes_on_other_ranks(ranks, data, reference, tmp_path):
    options = *EXACT, *PLAIN_SGD, "parallel.batch_norm_ranks=2"
    ranks(2).run(small_run, data, tmp_path, *options, "train.max_steps=7")
    ranks(3).run(small_run, data, tmp_path, *options)
    is_same = np.isclose(logged(tmp_path), logged(reference("swav")), rtol=1e-9)
    assert is_same[:8].tolist() == [True] * 7 + [False]

    # Each rank has embedded a part of the images, but only rank 0's statistics are stored.
    predict(tmp_path, data, tmp_path / "predicted.csv", device="cpu")
    assert_same_table(tmp_path / "predicted.csv", tmp_path / "clusters.csv")


def test_groups_of_one_rank_may_have_no_images(ranks, tmp_path):
    options = "clusters=2", "parallel.batch_norm_ranks=1"
    ranks(3).run(small_run, write_patterns(tmp_path, 2), tmp_path / "run", *options, method="propos")
    assert all(tensor.isfinite().all() for tensor in last_state(tmp_path / "run").values())
    assert np.isfinite(logged(tmp_path / "run")).all()


def test_bf16_on_two_ranks_follows_fp32_on_one(ranks, data, tmp_path):
    options = "train.max_steps=3", "optim.name=muon", "method.contrastive_weight=1"
    small_run(data, tmp_path / "exact", "train.precision=fp32", *options)
    ranks(2).run(small_run, data, tmp_path / "fast", "train.precision=bf16", *options)
    assert logged(tmp_path / "fast") != logged(tmp_path / "exact")
    assert logged(tmp_path / "fast") == pytest.approx(logged(tmp_path / "exact"), rel=0.05)
