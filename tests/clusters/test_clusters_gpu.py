import numpy as np
import pytest
from cluster_cases import assert_same_table, assigned, write_images

from commands import equipart
from equipart.clusters import cluster, predict

pytestmark = pytest.mark.gpu


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "photos", [70, 40, 20])


def test_a_gpu_clusters_and_predicts_as_a_cpu_does(photos, encoder, tmp_path):
    for device in ("cpu", "cuda"):
        summary = cluster(photos, "2,3,6", tmp_path / device, encoder=encoder, method="neighbours", device=device)
        assert (summary["clusters"], summary["acc"]) == (3, 1.0)
    np.testing.assert_allclose(
        *(np.load(tmp_path / device / "embeddings.npy") for device in ("cpu", "cuda")), atol=1e-4
    )
    for device, batch_size in [("cuda", 1), ("cuda", 37), ("cpu", None)]:
        predict(tmp_path / "cuda", photos, tmp_path / "again.csv", batch_size=batch_size, device=device)
        assert_same_table(tmp_path / "cuda/clusters.csv", tmp_path / "again.csv")


def test_two_ranks_in_bf16_find_the_same_clusters(photos, encoder, tmp_path):
    cluster(photos, 3, tmp_path / "one", encoder=encoder, device="cuda")
    options = "--k", 3, "--encoder", encoder, "--device", "cuda", "--precision", "bf16", "--batch-size", 43
    endings = equipart("cluster", photos, "--out", tmp_path / "two", *options, ranks=2)
    assert [ending.status for ending in endings] == [0, 0], endings
    assert assigned(tmp_path / "one/clusters.csv") == assigned(tmp_path / "two/clusters.csv")
