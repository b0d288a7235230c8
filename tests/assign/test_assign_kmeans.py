import numpy as np
import pytest
import torch
import torch.distributed as dist
from kmeans_cases import assert_equal, normal, planted
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from equipart.assign import nearest_centroid, spherical_kmeans
from equipart.assign.kmeans import plus_plus, unit_rows
from equipart.errors import InputError
from simulated_device import simulated_device

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_iterations_are_lloyds(device):
    feats = normal(5000, 6, dtype=torch.float64).to(device)
    rows = F.normalize(feats)
    centroids = rows[:9]
    for _ in range(4):
        labels = (rows @ centroids.T).argmax(1)
        centroids = F.normalize(torch.stack([rows[labels == cluster].sum(0) for cluster in range(9)]))
    scores, labels = (rows @ centroids.T).max(1)
    assert_close(spherical_kmeans(feats, 9, 4, init=feats[:9]), (centroids, labels, scores))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(3))
def test_finds_planted_centres(device, seed):
    feats, centres = planted([100] * 100, 64, 0.05, seed)
    centroids = spherical_kmeans(feats, 100, seed=seed, device=device)[0].cpu()
    assert ((centres @ centroids.T).amax(1) > 0.97).sum() >= 97


@pytest.mark.parametrize("device", DEVICES)
def test_finds_most_centres_when_a_round_makes_several_picks(device):
    feats, centres = planted([8] * 400, 64, 0.03)
    centroids = spherical_kmeans(feats, 400, device=device)[0].cpu()
    assert ((centres @ centroids.T).amax(1) > 0.97).sum() >= 388


@pytest.mark.parametrize("seed", range(5))
def test_keeps_uneven_groups(seed):
    labels = spherical_kmeans(planted([90, 9, 1], 16, 0.02, seed)[0], 3, seed=seed)[1]
    assert sorted(labels.bincount().tolist()) == [1, 9, 90]


def test_copies_of_one_vector_and_one_other():
    feats = planted([99, 1], 8, 0)[0]
    assert sorted(spherical_kmeans(feats, 2)[1].bincount().tolist()) == [1, 99]
    with pytest.warns(UserWarning, match="only 2 of 3 clusters are occupied"):
        centroids, labels, _ = spherical_kmeans(feats, 3)
    assert len(labels.unique()) == 2
    assert_close(centroids.norm(dim=1), torch.ones(3))


def test_zero_rows_score_zero_and_never_become_centroids():
    feats = torch.cat([torch.zeros(50, 4), torch.eye(4)[:3]])
    for init in None, torch.ones(3, 4):
        centroids, _, scores = spherical_kmeans(feats, 3, init=init)
        assert_close(centroids.sum(0), torch.tensor([1.0, 1, 1, 0]))
        assert_close(scores, feats.sum(1))
    with pytest.warns(UserWarning, match="only 3 of 5"):
        assert_close(spherical_kmeans(feats, 5)[0].norm(dim=1), torch.ones(5))


def test_the_length_of_a_row_does_not_matter():
    feats = planted([20] * 4, 8, 0.1)[0]
    assert_close(spherical_kmeans(feats * torch.logspace(-30, 30, 80)[:, None], 4), spherical_kmeans(feats, 4))


def test_empty_clusters_move_to_the_farthest_rows():
    feats, centres = planted([50, 50, 1, 1], 16, 0.01)
    start = torch.stack([centres[0], centres[0] * 0, centres[1], centres[1] * 0])
    assert sorted(spherical_kmeans(feats, 4, init=start)[1].bincount().tolist()) == [1, 1, 50, 50]


def test_restarts_keep_the_best_and_a_seed_repeats():
    feats, state = normal(300, 5), torch.get_rng_state()
    objectives = [float(spherical_kmeans(feats, 12, restarts=count)[2].mean()) for count in (1, 2, 4, 16)]
    assert objectives == sorted(objectives)
    assert objectives[-1] > objectives[0]
    assert_equal(spherical_kmeans(feats, 12, seed=5), spherical_kmeans(feats, 12, seed=5))
    assert not torch.equal(spherical_kmeans(feats, 12, seed=5)[0], spherical_kmeans(feats, 12, seed=6)[0])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("clusters", [1, 7, 300])
def test_a_row_gets_the_same_result_in_any_batch(device, clusters):
    feats = normal(2500, 45).to(device).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        centroids, labels, scores = spherical_kmeans(feats, clusters, 2)
    for batch in slice(None), slice(0, 1), slice(1023, 1030), slice(7, None, 3), slice(0):
        assert_equal(nearest_centroid(feats[batch], centroids), (labels[batch], scores[batch]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stored", ["<f2", "<f4", ">f4", "i2"])
def test_a_streamed_memory_map_equals_a_tensor(device, stored, tmp_path, monkeypatch):
    feats = (normal(1300, 12) * 100).round()
    expected = spherical_kmeans(feats.to(device), 260, 3)
    np.save(tmp_path / "feats.npy", np.asfortranarray(feats.numpy().astype(stored)))
    monkeypatch.setattr(unit_rows, "_cache_budget", lambda device: 0)
    monkeypatch.setattr(unit_rows, "_CPU_CHUNK_VALUES", 1)
    monkeypatch.setattr(unit_rows, "_GPU_CHUNK_VALUES", 1)
    assert_close(spherical_kmeans(np.load(tmp_path / "feats.npy", mmap_mode="r"), 260, 3, device=device), expected)


def test_rounding_of_the_input_breaks_no_tie():
    for seed in range(30):
        feats = normal(9, 6, seed=seed, dtype=torch.float64)
        nudged = feats * (1 + 3e-16 * normal(9, 6, seed=seed + 50, dtype=torch.float64))
        assert_close(spherical_kmeans(nudged, 5, restarts=3), spherical_kmeans(feats, 5, restarts=3))


class Float64Work(TorchDispatchMode):
    """Counts the float64 values that operations read, and the multiplications in float64 products."""

    values = 0
    multiplications = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        operands = [value for value in args if isinstance(value, torch.Tensor) and value.dtype == torch.float64]
        if not op.is_view:
            self.values += sum(operand.numel() for operand in operands)
        if operands and "mm" in op.__name__:
            self.multiplications += operands[-2].numel() * operands[-1].shape[1]
        return op(*args, **kwargs or {})


def test_a_device_does_its_bulk_work_without_float64():
    feats = normal(6000, 64)

    def float64_work(num_iters):
        with simulated_device(), Float64Work() as work:
            spherical_kmeans(feats, 50, num_iters, init=feats[:50], device="cuda")
        return work

    short, long = float64_work(1), float64_work(4)
    assert 0 < (long.values - short.values) / 3 < feats.numel() / 4
    assert long.multiplications < 50 * feats.numel() / 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_device_stops_early_with_the_result_of_the_cpu_and_seldom_waits(dtype):
    feats = planted([50] * 12, 16, 0.3)[0].to(dtype)
    with simulated_device() as device:
        found = [result.cpu() for result in spherical_kmeans(feats, 12, 1000, init=feats[:12], device="cuda")]
    assert_close(found, spherical_kmeans(feats, 12, 1000, init=feats[:12]))
    iterations = device.operations["topk"]
    assert 4 < iterations < 50
    assert sum(wait.startswith("lloyd.py") for wait in device.waits) == iterations / 4


def test_the_sums_on_a_device_do_not_depend_on_the_order_of_rows():
    feats = normal(3000, 8) * torch.logspace(-12, 0, 8)
    with simulated_device():
        fits = [spherical_kmeans(rows, 5, 3, init=feats[:5], device="cuda")[0].cpu() for rows in (feats, feats.flip(0))]
    assert_equal(*fits)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(200, 200, 200), (599, 1, 0), (0, 0, 600)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_shards_equal_one_process(ranks, sizes, dtype):
    feats = normal(600, 7, dtype=dtype)
    with_empties = torch.cat([feats[:5], feats[:4] * 0])

    def fit(sharded):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(plus_plus, "_SAMPLE_ROWS", 100)
            local = feats.split(sizes)[dist.get_rank()] if sharded else feats
            return spherical_kmeans(local, 9, restarts=2), spherical_kmeans(local, 9, init=with_empties)

    for whole, *shards in zip(fit(False), *ranks(3).run(fit, True), strict=True):
        centroids, labels, scores = zip(*shards, strict=True)
        assert_close((centroids[0], torch.cat(labels), torch.cat(scores)), whole)
        assert all(torch.equal(theirs, centroids[0]) for theirs in centroids)


@pytest.mark.parametrize("clusters", [8, 12])
def test_more_clusters_than_a_rank_has_rows(ranks, clusters):
    labels = ranks(3).run(lambda: spherical_kmeans(normal(4, 5, seed=dist.get_rank()), clusters)[1])
    assert len(torch.cat(labels).unique()) == clusters


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda rank: (normal(4, 5), 13), "13 clusters from 12 rows"),
        (lambda rank: (normal(4, 5) / (rank - 1), 2), r"NaN or infinity in 4 rows, first in row 0 \(on rank 1\)"),
        (lambda rank: (normal(4, 5 + rank // 2), 2), r"disagree on dim: \[5, 5, 6\]"),
        (lambda rank: (normal(4, 5), 2 + rank), "disagree on num_clusters"),
        (lambda rank: (normal(4, 5) if rank else torch.zeros(0), 2), r"not \[0\] \(on rank 0\)"),
        (lambda rank: (torch.zeros(4, 5), 2), "rows are zero"),
    ],
)
def test_every_rank_refuses_what_one_does(ranks, arguments, message):
    def attempt():
        with pytest.raises(InputError, match=message):
            spherical_kmeans(*arguments(dist.get_rank()))

    ranks(3).run(attempt)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_clusters": 0}, "num_clusters must be at least 1"),
        ({"restarts": 0}, "restarts must be at least 1"),
        ({"feats": [[1.0]]}, "tensor or a NumPy array, not list"),
        ({"feats": np.array([["a"]])}, "real numbers"),
        ({"feats": torch.full((4, 3), torch.nan)}, "NaN"),
        ({"init": torch.ones(3, 3)}, "init needs 2 centroids"),
        ({"init": torch.ones(2, 4)}, r"\[K, 3\] like the features"),
        ({"init": torch.full((2, 3), torch.nan)}, "init must not hold NaN"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(InputError, match=message):
        spherical_kmeans(**{"feats": normal(4, 3), "num_clusters": 2, **options})


def test_nearest_centroid_refuses_nan():
    with pytest.raises(InputError, match="first in row 1"):
        nearest_centroid(torch.tensor([[1.0, 0], [torch.nan, 0]]), torch.eye(2))
