import numpy as np
import pytest
from cluster_cases import assigned, planted
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.utils.estimator_checks import check_estimator

from equipart import Clusterer
from equipart.clusters import cluster
from equipart.distributed import get_rank


@pytest.mark.slow
@pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.SkipTestWarning", "ignore::sklearn.exceptions.ConvergenceWarning"
)
def test_it_passes_the_checks_of_scikit_learn():
    results = check_estimator(Clusterer(3))
    assert sum(result["status"] == "passed" for result in results) > 40


def test_it_gives_the_clusters_of_the_command(tmp_path):
    rows = load_digits().data[:400]
    assert cluster(rows, 10, tmp_path, seed=3)["method"] == "neighbours"
    clusterer = Clusterer(10, random_state=3)
    labels = clusterer.fit_predict(rows)
    assert labels.tolist() == [*assigned(tmp_path / "clusters.csv").values()]
    assert labels.tolist() == clusterer.predict(rows).tolist() == clusterer.transform(rows).argmin(1).tolist()
    np.testing.assert_allclose(clusterer.cluster_centers_[4], rows[labels == 4].mean(0))


def test_points_go_to_the_nearest_centre():
    points = np.random.default_rng(0).uniform(0, 10, (300, 2))
    clusterer = Clusterer(7, random_state=0).fit(points[:200])
    distances = cdist(points, clusterer.cluster_centers_)
    np.testing.assert_allclose(clusterer.transform(points), distances, atol=1e-5)
    assert clusterer.predict(points).tolist() == distances.argmin(1).tolist()


def test_k_is_chosen_and_a_warm_start_keeps_the_numbers():
    rows, groups = planted([30, 20, 10])
    clusterer = Clusterer([2, 3, 6], random_state=0, warm_start=True).fit(rows)
    assert clusterer.n_clusters_ == 3
    assert clusterer.fit_predict(rows[25:]).tolist() == groups[25:].tolist()
    assert clusterer.set_params(warm_start=False, n_clusters=3).fit_predict(rows[25:])[0] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 0}, "n_clusters must be"),
        ({"n_clusters": 2.5}, "n_clusters must be"),
        ({"n_clusters": 13}, "n_clusters 13 is more than the 12"),
        ({"method": "ward"}, "method must be"),
        ({"metric": "l1"}, "metric must be"),
    ],
)
def test_bad_parameters_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Clusterer(**options).fit(planted([6, 6])[0])


def fit_own_rows():
    if get_rank() == 0:
        return None
    rows, groups = planted([6, 4, 3][: get_rank() + 1])
    return Clusterer(get_rank() + 1, random_state=0).fit_predict(rows).tolist() == groups.tolist()


def test_each_rank_may_fit_alone(ranks):
    assert ranks(3).run(fit_own_rows) == [None, True, True]
