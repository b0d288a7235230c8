"""Screening and pruning must give the labels of a full search in float64."""

import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.distributed as dist
from kmeans_cases import assert_equal, normal, planted
from torch.testing import assert_close

from equipart.assign import cpu_ops, nearest_centroid, spherical_kmeans
from equipart.assign.kmeans import cpu_search, lloyd, loops, search, unit_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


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


@pytest.mark.slow
def test_ranks_with_large_and_small_shards_equal_one_process(ranks):
    feats = planted([200] * 30, 40, 0.3)[0][torch.randperm(6000, generator=torch.Generator().manual_seed(0))]
    start = torch.cat([feats[:148], feats[:2] * 0])
    shards = ranks(3).run(lambda: spherical_kmeans(feats.split([5000, 1000, 0])[dist.get_rank()], 150, 5, init=start))
    centroids, labels, scores = zip(*shards, strict=True)
    assert_equal((centroids[2], torch.cat(labels), torch.cat(scores)), spherical_kmeans(feats, 150, 5, init=start))


def test_the_score_matrix_is_never_held(searched):
    feats = normal(30_000, 4)
    spherical_kmeans(feats, 1000, 3, init=feats[:1000])
    assert 0 < max(searched) < 30_000 * 1000 / 10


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
