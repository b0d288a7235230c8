import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.distributed as dist
from threadpoolctl import threadpool_info
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from equipart.assign import cpu_ops, nearest_centroid, spherical_kmeans
from equipart.assign.kmeans import cpu_search, lloyd, loops, plus_plus, search, unit_rows
from equipart.errors import InputError
from simulated_device import simulated_device

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def planted(sizes, dim, noise, seed=0):
    centres = F.normalize(normal(len(sizes), dim, seed=seed))
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return centres[labels] + noise * normal(len(labels), dim, seed=seed + 100), centres


@pytest.fixture
def searched(monkeypatch):
    """The size of each block of scores that is computed."""
    sizes, linear = [], cpu_ops.linear
    monkeypatch.setattr(
        cpu_ops, "linear", lambda rows, others: sizes.append(len(rows) * len(others)) or linear(rows, others)
    )
    return sizes


@pytest.fixture(params=["int8", "float32"])
def screen(request, monkeypatch):
    """Each screen, on any processor and for any size."""
    linear = cpu_ops.linear
    if not cpu_ops.has_fast_int8():
        wide = lambda rows, others: (rows.double() @ others.double().T).long().int()  # noqa: E731
        monkeypatch.setattr(cpu_ops, "linear", lambda *pair: (wide if pair[0].dtype == torch.int8 else linear)(*pair))
    monkeypatch.setattr(cpu_ops, "has_fast_int8", lambda: request.param == "int8")
    monkeypatch.setattr(cpu_search, "_MIN_PRUNED_CLUSTERS", 1)
    monkeypatch.setattr(lloyd, "_MIN_COMPILED_ROWS", 1)
    monkeypatch.setattr(lloyd, "_MIN_COMPILED_SCORES", 1)
    return request.param


@contextmanager
def dense_search():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lloyd, "_MIN_COMPILED_ROWS", 10**9)
        yield


def awkward(kind):
    """Rows that strain a screen's bounds."""
    feats = planted([100] * 15, 70, 0.2)[0]
    if kind == "one huge column":
        feats[:, 3] = 30 + 10 * normal(1500, seed=1)
    elif kind == "a narrow cone":
        feats = 1 + 1e-2 * feats
    elif kind == "near copies":
        feats = feats[:40].repeat(38, 1) * (1 + 1e-3 * normal(1520, 70))
    elif kind == "sparse counts":
        feats = (feats * 2).round().relu()
    elif kind == "three columns":
        feats = feats[:, :3].contiguous()
    elif kind == "any length":
        feats *= torch.logspace(-42, 36, 1500, dtype=torch.float64).float()[:, None]
    feats[205::500] = 0
    return feats


def assert_equal(found, expected):
    assert_close(found, expected, atol=0, rtol=0)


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    ["groups", "one huge column", "a narrow cone", "near copies", "sparse counts", "three columns", "any length"],
)
@pytest.mark.filterwarnings("ignore:only .* clusters are occupied")
def test_screening_gives_the_labels_of_float64(kind, screen, monkeypatch):
    monkeypatch.setattr(cpu_search, "_BLOCK_ROWS", 64)
    feats = awkward(kind)
    start = torch.cat([feats[::9], feats[:18:9]])
    found = spherical_kmeans(feats, len(start), 6, init=start)
    with dense_search():
        assert_equal(found, spherical_kmeans(feats, len(start), 6, init=start))
    rows = unit_rows.UnitRows(feats, len(start), None)
    cosines = (rows.unit(feats).double() @ rows.unit(found[0]).double().T).float()
    assert_equal(found[1], cosines.argmax(1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["groups", "one huge column", "a narrow cone", "sparse counts"])
def test_int8_scores_are_within_their_errors(kind):
    rows = unit_rows.UnitRows(awkward(kind), 1, None)
    rows.prepare()
    centre = rows.take(slice(100)).mean(0)
    offsets = (rows.take(slice(None)) - centre).double().numpy()
    codes, steps, errors, radius = loops.quantise(rows.locate(np.arange(rows.rows)), centre.numpy())
    rounded = codes * steps[:, None].astype(np.float64)
    bounds = errors[:, None] * np.linalg.norm(rounded, axis=1) + np.linalg.norm(offsets, axis=1)[:, None] * errors
    assert (abs(rounded @ rounded.T - offsets @ offsets.T) <= bounds + 1e-6).all()
    assert np.linalg.norm(offsets, axis=1).max() <= radius
    assert (errors <= 0.02 * np.linalg.norm(offsets, axis=1)).all()


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "dim", "clusters"), [(513, 1, 2), (600, 5, 1), (1025, 33, 33), (700, 1100, 7)])
def test_screening_takes_any_shape(rows, dim, clusters, screen):
    feats = normal(rows, dim)
    found = spherical_kmeans(feats, clusters, 4)
    with dense_search():
        assert_equal(found, spherical_kmeans(feats, clusters, 4))


@pytest.mark.slow
def test_screening_allows_for_products_in_bf16(screen, monkeypatch):
    feats = awkward("groups")
    expected = spherical_kmeans(feats, 150, 3, init=feats[::10])
    linear = cpu_ops.linear
    rough = lambda rows, others: linear(rows.bfloat16().to(rows.dtype), others.bfloat16().to(rows.dtype))  # noqa: E731
    monkeypatch.setattr(cpu_ops, "linear", rough)
    before, torch.backends.mkldnn.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision, "bf16"
    try:
        assert_equal(spherical_kmeans(feats, 150, 3, init=feats[::10]), expected)
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.05, 0.15, 5])
@pytest.mark.parametrize("streamed", [False, True])
def test_pruning_changes_nothing(noise, streamed, screen, searched, monkeypatch):
    feats = planted([300] * 30, 16, noise)[0].double()
    start = torch.cat([feats[::35], feats[:3] * 0])
    feats[5::1000] = 0
    monkeypatch.setattr(cpu_search, "_BLOCK_ROWS", 128)
    if streamed:
        feats = np.asfortranarray(feats.numpy())
        monkeypatch.setattr(unit_rows, "_cache_budget", lambda device: 0)
        monkeypatch.setattr(cpu_search, "_CHUNK_VALUES", 16 * 4000)
        monkeypatch.setattr(cpu_search, "_WINDOW_VALUES", 16 * 4000)
        monkeypatch.setattr(cpu_search, "_MAX_KEPT_BYTES", (0, 0))
    pruned = spherical_kmeans(feats, len(start), 12, init=start)
    passes = sum(searched) / (len(feats) * len(start))
    with dense_search():
        assert_close(pruned, spherical_kmeans(feats, len(start), 12, init=start), atol=1e-12, rtol=0)
    assert 1 < passes < (7 if noise == 0.05 else 13.5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_pruning_follows_centroids_that_jump_or_lose_all_rows(seed, screen, monkeypatch):
    """Rows that lose their centroid must find one that the block has long stopped looking at."""
    monkeypatch.setattr(cpu_search, "_BLOCK_ROWS", 32)
    feats = planted([40] * 64, 16, 0.03, seed=seed)[0].double()
    rows = unit_rows.UnitRows(feats, 64, None)
    rows.prepare()
    centroids = rows.unit(feats[::40])
    dense = search.DenseSearch(rows)
    with lloyd.open_search(rows, centroids) as pruned:
        for step in range(20):
            sums, expected_sums = pruned.accumulate(centroids), dense.accumulate(centroids)
            assert_close(sums, expected_sums)
            assert_equal(sums.any(1), expected_sums.any(1))
            assert_equal(pruned.cosines(), dense.cosines())
            centroids = rows.unit(centroids + 0.01 * normal(64, 16, seed=step))
            centroids[step] *= -1


@pytest.mark.slow
def test_centroids_too_close_for_int8_are_screened_in_float32(screen, monkeypatch):
    feats = planted([1000] * 2, 32, 5e-3)[0]
    rivals, decide = [], loops.decide
    monkeypatch.setattr(loops, "decide", lambda *given: rivals.append(len(given[2])) or decide(*given))
    spherical_kmeans(feats, 200, 3, init=feats[::10])
    assert sum(rivals[-4:]) < 5 * len(feats)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_threads_and_batches_change_no_bit(dtype):
    feats = planted([200] * 30, 40, 0.3)[0].to(dtype)
    before = torch.get_num_threads()
    fits = []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            fits.append(spherical_kmeans(feats, 150, 5, init=feats[::40]))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert_equal(*fits)
    centroids, labels, scores = fits[0]
    for batch in slice(None), slice(5, 300):
        assert_equal(nearest_centroid(feats[batch], centroids), (labels[batch], scores[batch]))


@pytest.mark.slow
def test_ties_in_float64_go_to_the_first_centroid_in_any_batch(screen):
    feats = (normal(1000, 40) > 0.5).double()
    expected = ((feats @ feats[:300].T) ** 2 / feats[:300].sum(1))[300:].argmax(1)  # Ratios of integers tie exactly.
    assert_equal(nearest_centroid(feats[300:], feats[:300])[0], expected)
    with dense_search():
        assert_equal(nearest_centroid(feats[300:], feats[:300])[0], expected)


@pytest.mark.slow
def test_lengths_beyond_the_range_of_their_squares_or_of_float32(screen):
    feats = normal(200, 8, dtype=torch.float64)
    scaled = feats * torch.logspace(-250, 250, 200, dtype=torch.float64)[:, None]
    assert_close(spherical_kmeans(scaled, 5, init=scaled[::40]), spherical_kmeans(feats, 5, init=feats[::40]))
    for centroids in scaled[::40], feats[::40].float() * 1e-40:
        assert_close(nearest_centroid(feats.float(), centroids)[0], nearest_centroid(feats, feats[::40])[0])


@pytest.mark.slow
def test_very_wide_rows_do_not_overflow_int32(screen):
    feats = torch.zeros(2, 2**18)
    feats[0, : 2**15], feats[1, : 2**15] = 1, -1  # Rotated, every code is 127.
    assert nearest_centroid(feats, feats)[0].tolist() == [0, 1]


def test_each_thread_has_the_callers_inference_mode_and_starts_no_more_threads():
    before, barrier = torch.get_num_threads(), threading.Barrier(2, timeout=30)

    def work(item):
        barrier.wait()
        pools = [pool for pool in threadpool_info() if pool["user_api"] == "openmp"]  # Asking torch would set it.
        counts[item] = min(pool["num_threads"] for pool in pools)

    torch.set_num_threads(2)
    try:
        with torch.inference_mode(), cpu_ops.Threads() as threads:
            counts = torch.zeros(2)
            threads.map(work, range(2))
    finally:
        torch.set_num_threads(before)
    assert counts.tolist() == [1, 1]


def test_an_error_in_one_thread_stops_the_others():
    before, failed, done = torch.get_num_threads(), threading.Event(), []

    def work(item):
        if item == 1:
            failed.set()
            raise KeyError(item)
        assert failed.wait(30)
        time.sleep(0.001)
        done.append(item)

    torch.set_num_threads(2)
    try:
        with pytest.raises(KeyError), cpu_ops.Threads() as threads:
            threads.map(work, range(10_000))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    assert len(done) < 9_000


@pytest.mark.slow
def test_ranks_with_large_and_small_shards_equal_one_process(ranks):
    feats = planted([200] * 30, 40, 0.3)[0][torch.randperm(6000, generator=torch.Generator().manual_seed(0))]
    start = torch.cat([feats[:148], feats[:2] * 0])
    shards = ranks(3).run(lambda: spherical_kmeans(feats.split([5000, 1000, 0])[dist.get_rank()], 150, 5, init=start))
    centroids, labels, scores = zip(*shards, strict=True)
    assert_equal((centroids[2], torch.cat(labels), torch.cat(scores)), spherical_kmeans(feats, 150, 5, init=start))


def test_rounding_of_the_input_breaks_no_tie():
    for seed in range(30):
        feats = normal(9, 6, seed=seed, dtype=torch.float64)
        nudged = feats * (1 + 3e-16 * normal(9, 6, seed=seed + 50, dtype=torch.float64))
        assert_close(spherical_kmeans(nudged, 5, restarts=3), spherical_kmeans(feats, 5, restarts=3))


def test_the_score_matrix_is_never_held(searched):
    feats = normal(30_000, 4)
    spherical_kmeans(feats, 1000, 3, init=feats[:1000])
    assert 0 < max(searched) < 30_000 * 1000 / 10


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


def test_the_product_for_amd_processors_equals_the_plain_one(monkeypatch):
    monkeypatch.setattr(cpu_ops, "_IS_AMD", True)
    rows, others = torch.randn(1001, 67), torch.randn(301, 67)
    assert_close(cpu_ops.linear(rows, others.T.contiguous().T), rows @ others.T, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_int8_is_not_used_where_onednn_would_overflow():
    code = "from equipart.assign import cpu_ops; print(cpu_ops.has_fast_int8())"
    found = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    assert found.strip() == b"False"


@pytest.mark.slow
def test_the_processors_own_products_give_the_labels_of_float64():
    """The suite keeps oneDNN to AVX2, so elsewhere the int8 products are a stand-in."""
    code = """
import torch
from equipart.assign import nearest_centroid, spherical_kmeans
from equipart.assign.kmeans import lloyd
lloyd._MIN_COMPILED_SCORES = 1
feats = torch.randn(9 * 512 + 1, 70, generator=torch.Generator().manual_seed(0))
for clusters in 1, 300:
    centroids, labels, _ = spherical_kmeans(feats, clusters, 4, init=feats[:clusters])
    assert torch.equal(labels, torch.cat([nearest_centroid(part, centroids)[0] for part in feats.split(1000)]))
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "ALL"}, check=True)
