"""As many prototypes or clusters as images, one of which cannot be read."""

import numpy as np
import pytest
from PIL import Image

from equipart.errors import InputError
from equipart.methods import FeatureBank
from equipart.methods.bank import fillable_prototypes
from small_runs import logged, small_run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "size", "fit"),
    [("deepcluster", 1, "kmeans"), ("deepcluster", 2, "kmeans"), ("sela", 1, "auto"), ("propos", 1, "neighbours")],
)
def test_the_run_finishes(tmp_path, ranks, capsys, method, size, fit):
    images = tmp_path / "images"
    images.mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (11, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(images / f"{number}.png")
    (images / "bad.png").write_bytes(b"not a picture")

    def run():
        overrides = ["method.prototypes=12", "clusters=12", "train.epochs=2", f"eval.cluster_method={fit}"]
        return small_run(images, tmp_path / "run", *overrides, method=method, kind="folder")

    summary = run() if size == 1 else ranks(size).run(run)[0]
    assert (summary["status"], summary["clusters"]) == ("done", 11)
    assert np.isfinite(logged(tmp_path / "run")).all()
    assert len((tmp_path / "run/clusters.csv").read_text().splitlines()) == 1 + 11
    assert "bad.png" in (tmp_path / "run/skipped.csv").read_text()
    if size == 1:
        warnings = capsys.readouterr().err
        assert "there are 11 clusters, not 12" in warnings
        assert method == "sela" or "1 of the 12 prototypes get none" in warnings


def test_an_empty_bank_is_explained():
    with pytest.raises(InputError, match="no training image could be embedded"):
        fillable_prototypes(FeatureBank(1, 4, 2), 2)
