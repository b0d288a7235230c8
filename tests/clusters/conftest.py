import shutil

import pytest
import torch
from cluster_cases import MARKUP, pattern, write_images, write_tiny_encoder
from PIL import Image

from equipart.clusters import cluster
from equipart.clusters.duplicates.matcher import Matcher
from equipart.clusters.embed import embed
from equipart.clusters.folder import store
from equipart.clusters.report import map_layout
from equipart.storage.result_folder import ResultFolder


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return write_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def awkward(encoder, tmp_path_factory):
    """The result for a folder with copies, an oddity, a broken file, and markup in every kind of name."""
    base = tmp_path_factory.mktemp("report")
    photos = write_images(base / MARKUP, [70, 30, 20])
    shutil.copy(photos / "kind1/3.png", photos / f"kind1/{MARKUP}.png")
    Image.fromarray(pattern(0, 0) // 2 + pattern(9, 0) // 2).save(photos / "kind0/odd.png")
    (photos / f"kind0/{MARKUP}.jpg").touch()
    (photos / "kind2").rename(photos / MARKUP)
    cluster(photos, "2,3", base / "out", encoder=encoder)
    return photos, base / "out"


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "photos", [15, 10, 5])


@pytest.fixture(scope="session")
def _clustered(encoder, tmp_path_factory):
    base = tmp_path_factory.mktemp("clustered")
    cluster(write_images(base / "photos", [15, 10, 5]), 3, base / "out", encoder=encoder)
    return base


@pytest.fixture
def out(_clustered, photos, tmp_path):
    """A copy of one result for `photos`, with K = 3, as if it had been made here."""
    copy = shutil.copytree(_clustered / "out", tmp_path / "out")
    summary = (copy / "summary.json").read_text().replace(str(_clustered), str(tmp_path))
    ResultFolder(copy).write_text("summary.json", summary)
    return copy


@pytest.fixture
def quick(monkeypatch):
    """For tests that look at neither the report's map nor near-duplicates, which take most of a small job's time."""
    monkeypatch.setattr(map_layout, "_STEPS", 2)
    monkeypatch.setattr(Matcher, "correlate", lambda _, pairs: torch.zeros(len(pairs)))


@pytest.fixture
def encoded(monkeypatch):
    """Lists, for each call of `cluster`, the ids that went to the encoder."""
    calls = []

    def watched(encoder, inputs, rows, *rest, **options):
        calls.append([inputs.ids[row] for row in rows])
        return embed(encoder, inputs, rows, *rest, **options)

    monkeypatch.setattr(store, "embed", watched)
    return calls
