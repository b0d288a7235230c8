"""Each Triton path against plain PyTorch in float64: on the GPU if there is one, else in Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from equipart.assign import (
    Codes,
    dispatch,
    hard_assignment_loss,
    nearest_centroid,
    sinkhorn,
    sinkhorn_potentials,
    spherical_kmeans,
    swapped_prediction_loss,
)

triton = pytest.importorskip("triton")

from equipart.assign.kernels import kmeans, tiles  # noqa: E402

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


def units(*shape, seed=0):
    return F.normalize(torch.randn(shape, generator=torch.Generator().manual_seed(seed)), dim=-1).to(DEVICE)


def error(found, exact):
    assert found.shape == exact.shape
    return float((found.detach().double() - exact.detach()).norm() / exact.detach().norm())


@pytest.fixture(params=["HOPPER", "COMPACT"])
def either_tiles(request, monkeypatch):
    if request.param == "COMPACT":
        monkeypatch.setattr(tiles, "HOPPER", tiles.COMPACT)


class Kernels:
    """Float32 input of any size takes the kernels here, and float64 plain PyTorch."""

    __test__ = INTERPRETED or DEVICE == "cuda"

    @pytest.fixture(autouse=True)
    def always_fuse(self, monkeypatch):
        monkeypatch.setattr(dispatch, "use_kernels", lambda device, dtype: dtype != torch.float64)
        monkeypatch.setattr(dispatch, "MIN_MATRIX_SCORES", 1)
        monkeypatch.setattr(dispatch, "MIN_PRODUCT_SCORES", 1)


class TestKmeans(Kernels):
    @pytest.mark.parametrize(
        ("rows", "clusters", "dim"), [(1, 256, 3), (301, 257, 100), (131, 300, 250), (70, 515, 333)]
    )
    def test_nearest(self, rows, clusters, dim, either_tiles):
        feats, centroids = units(rows, dim) * 7, units(clusters, dim, seed=1)
        labels, scores = nearest_centroid(feats, centroids)
        cosines = feats.double() @ centroids.double().T / 7
        assert 0 < (scores - cosines.amax(1)).abs().max() < 1e-3
        assert (cosines.amax(1) - cosines.gather(1, labels[:, None])[:, 0]).max() < 3e-4

    def test_negative_cosines_ties_and_extreme_lengths(self):
        centroids = units(300, 20).abs()
        centroids[[150, 299]] = centroids[7].clone()
        feats = torch.stack([-centroids[0], centroids[7] * 1e30, centroids[298] * 1e-30, centroids[0] * 0])
        labels, scores = nearest_centroid(feats, centroids)
        exact_labels, exact_scores = nearest_centroid(feats.double(), centroids)
        assert labels.tolist() == [exact_labels[0], 7, 298, 0]
        assert scores[0] < 0
        torch.testing.assert_close(scores, exact_scores.float(), atol=1e-3, rtol=0)

    def test_a_row_scores_the_same_in_any_batch(self):
        feats, centroids = units(301, 100), units(257, 100, seed=1)
        whole, part = nearest_centroid(feats, centroids), nearest_centroid(feats[171:174], centroids)
        assert all(torch.equal(everything[171:174], some) for everything, some in zip(whole, part, strict=True))

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    def test_bad_values_are_refused(self, bad):
        feats = units(301, 100)
        feats[200, 99] = bad
        with pytest.raises(ValueError, match="first in row 200"):
            spherical_kmeans(feats, 257)

    def test_sums_are_exact(self):
        halves = tiles.to_halves(units(500, 131))
        labels = torch.tensor([0, 3, 3, 3, 6], device=DEVICE).repeat(100)
        sums = torch.ones(7, 131, dtype=torch.float64, device=DEVICE)
        kmeans.add_members(halves, labels, sums)
        assert torch.equal(sums, torch.ones_like(sums).index_add_(0, labels, halves.double()))

    def test_iterations_with_a_reseed(self):
        centres = units(257, 100)
        feats = centres.repeat(2, 1) + 0.1 * units(514, 100, seed=1)
        start = torch.cat([centres[:-1], centres[:1] * 0])
        centroids, labels, scores = spherical_kmeans(feats, 257, 2, init=start)
        exact = spherical_kmeans(feats.double(), 257, 2, init=start)
        assert torch.equal(labels, torch.arange(257, device=DEVICE).repeat(2))
        assert error(centroids, exact[0]) < 5e-4
        assert error(scores, exact[2]) < 5e-4


class TestSinkhorn(Kernels):
    @pytest.mark.parametrize(("rows", "clusters"), [(1, 1), (37, 5), (21, 1100)])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    def test_matrix(self, rows, clusters, dtype):
        scores = (units(clusters, 8) @ units(rows, 8, seed=1).T).T.to(dtype)
        prior = torch.arange(1.0, clusters + 1)
        assert error(sinkhorn(scores, 0.05, prior=prior), sinkhorn(scores.double(), 0.05, prior=prior)) < 1e-5

    def test_matrix_at_extreme_scale(self):
        scores = 100 * units(37, 8) @ units(5, 8, seed=1).T
        scores[:, 2] = -100
        assert error(sinkhorn(scores, 0.001), sinkhorn(scores.double(), 0.001)) < 1e-4

    @pytest.mark.parametrize(("rows", "clusters", "dim"), [(1, 3, 20), (67, 1700, 100), (1700, 131, 256)])
    def test_potentials(self, rows, clusters, dim, either_tiles):
        embeddings, prototypes = units(2, rows, dim), units(clusters, dim, seed=1)
        found = sinkhorn_potentials(embeddings, prototypes, 0.05)
        assert 0 < (found - sinkhorn_potentials(embeddings.double(), prototypes, 0.05)).abs().max() < 5e-3


def loss_and_gradients(loss_of, students, prototypes, size):
    students, prototypes = students.clone().requires_grad_(), prototypes.clone().requires_grad_()
    loss = loss_of(students, prototypes)
    weights = torch.linspace(-1, 2, len(loss), dtype=loss.dtype, device=DEVICE) * size
    return loss, *torch.autograd.grad(loss, (students, prototypes), weights)


class TestLoss(Kernels):
    def check(self, loss_of, students, prototypes, size=1.0):
        found = loss_and_gradients(loss_of, students, prototypes, size)
        exact = loss_and_gradients(loss_of, students.double(), prototypes.double(), size)
        errors = [error(*pair) for pair in zip(found, exact, strict=True)]
        assert 1e-5 < max(errors) < 3e-3, errors  # The lower bound shows that fp16 was at work.

    @pytest.mark.parametrize(
        ("rows", "clusters", "dim", "teacher", "size"),
        [(1, 3, 20, False, 1.0), (67, 1100, 100, True, 1e-9), (531, 70, 256, False, 1e7), (9, 131, 250, True, 1.0)],
    )
    def test_swapped(self, rows, clusters, dim, teacher, size, either_tiles):
        def loss_of(students, prototypes):
            keys = units(clusters, dim, seed=2).to(prototypes) if teacher else prototypes
            potentials = 3 * units(2, clusters, seed=3).to(prototypes)
            return swapped_prediction_loss(students, prototypes, Codes(students[:2], keys, potentials, 0.04), 0.1)

        self.check(loss_of, units(3, rows, dim), units(clusters, dim, seed=1), size)

    def test_hard(self):
        labels = torch.arange(-1, 66, device=DEVICE)
        self.check(lambda *pair: hard_assignment_loss(*pair, labels, 0.1), units(3, 67, 100), units(131, 100, seed=1))

    def test_low_temperature_with_every_prototype_far_away(self):
        labels = torch.arange(67, device=DEVICE)
        students, prototypes = -units(3, 67, 100).abs(), units(131, 100, seed=1).abs()
        self.check(lambda *pair: hard_assignment_loss(*pair, labels, 0.02), students, prototypes)

    def test_nan_reaches_the_loss(self):
        students = units(3, 67, 100)
        students[2, 5, 0] = torch.nan
        loss = hard_assignment_loss(students, units(131, 100), torch.arange(67, device=DEVICE), 0.1)
        assert loss.isnan().nonzero().tolist() == [[5]]


@pytest.mark.slow
@pytest.mark.skipif(Kernels.__test__, reason="the kernels' tests ran in this process")
@pytest.mark.skipif(
    triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0",
    reason="Triton 3.6's interpreter needs NumPy before 2.4 for loops over a runtime bound",
)
def test_in_the_interpreter():
    # Triton reads the variable when it is imported, so it takes a process of its own.
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    result = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout
