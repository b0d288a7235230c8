import numpy as np
import pytest
import torch
from cluster_cases import planted
from scipy.stats import multivariate_normal
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from torch.nn import functional as F

from equipart.assign import spherical_kmeans
from equipart.clusters.fit import candidates, graph
from equipart.clusters.fit.graph import Diffusion, nearest_neighbours
from equipart.clusters.fit.spaces import add_memberships, fit_projection


@pytest.fixture(scope="module")
def digits():
    images, labels = load_digits(return_X_y=True)
    return F.normalize(torch.tensor(images[:600]).float()), torch.tensor(labels[:600])


@pytest.mark.parametrize("pieces", [1, 4])
def test_the_decays_are_those_of_the_dense_walk_even_if_they_repeat(digits, pieces):
    one_piece = nearest_neighbours(digits[0][:200], 8)
    neighbours = torch.cat([one_piece + 200 * piece for piece in range(pieces)])
    links = F.one_hot(neighbours, len(neighbours)).sum(1).double()
    links += links.T.clone()
    expected = 1 - np.sort(np.linalg.eigvals(links / links.sum(1, keepdim=True)).real)[::-1]
    decays = Diffusion.of(neighbours, 12 * pieces, seed=0).decays
    np.testing.assert_allclose(decays[: 6 * pieces], expected[: 6 * pieces], atol=1e-4)


def test_a_graph_in_more_pieces_than_clusters_has_a_finite_map():
    neighbours = torch.arange(40).view(-1, 2).flip(1).reshape(-1, 1)
    assert Diffusion.of(neighbours, 6, seed=0).embed(2, time=4).isfinite().all()


def test_the_likelihood_is_that_of_the_gaussians(monkeypatch):
    monkeypatch.setattr(candidates, "_PRIOR_POINTS", 0)
    points = torch.randn(90, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    clusters = (points[:, 0] > 0.5).long() * 2
    total = 0
    for members in (points[clusters == 0].numpy(), points[clusters == 2].numpy()):
        gaussian = multivariate_normal(members.mean(0), np.cov(members.T, bias=True))
        total += (gaussian.logpdf(members) + np.log(len(members) / 90)).sum()
    constant = -3 / 2 * np.log(2 * np.pi * np.e)
    assert candidates._log_likelihood(points, clusters) + constant == pytest.approx(total / 90)


def test_kmeans_keeps_the_clusters_whose_memberships_are_in_the_projection(digits):
    points, labels = digits
    clusters = labels % 3  # k-means would not find these by itself.

    def kept(projection):
        embeddings = projection(points)
        means = F.one_hot(clusters).T.float() @ embeddings
        return (spherical_kmeans(embeddings, 3, 20, init=means)[1] == clusters).float().mean()

    projection = fit_projection(points)
    assert kept(add_memberships(projection, points, clusters, 3)) > kept(projection) + 0.03


def test_a_low_exponent_keeps_a_large_group_whole():
    # Two large halves with many links between them, and two small cells with few.
    between = np.array([[1000, 100, 1, 0], [100, 1000, 0, 1], [1, 0, 50, 2], [0, 1, 2, 50]], float)
    assert graph.merge(between, 3, exponent=0.5).tolist() == [0, 0, 2, 3]
    assert graph.merge(between, 3, exponent=1.0).tolist() == [0, 1, 2, 2]


def test_smoothing_gives_a_point_to_its_neighbours_and_closes_the_gap():
    ring = (torch.arange(5)[:, None] + torch.arange(1, 3)) % 5
    links = graph.link_matrix(torch.cat([ring, ring + 5]))
    assert graph.smooth(links, np.array([0, 0, 1, 0, 0, 2, 2, 2, 0, 2]), rounds=1).tolist() == [0] * 5 + [1] * 5


def test_merged_cells_replace_even_clusters_only_if_they_are_clearly_better():
    rows, groups = planted([400, 40, 40], dim=16, noise=0.12)
    points = F.normalize(torch.tensor(rows))
    links = graph.link_matrix(nearest_neighbours(points, 10))
    cells = spherical_kmeans(points, 15, 20)[1].numpy()
    rivals = list(candidates._merge_cells(points, links, cells, 3))

    halved = torch.tensor(np.where(groups > 0, 2, rows[:, 0] > np.median(rows[:400, 0])))
    assert adjusted_rand_score(groups, candidates._challenge(halved, rivals, points.double(), links, 3)) > 0.99
    nearly_right = torch.tensor([1, *groups[1:]])
    assert candidates._challenge(nearly_right, rivals, points.double(), links, 3) is nearly_right
