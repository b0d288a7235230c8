import pytest
import torch
from cluster_cases import write_images

from equipart.clusters import features, pipeline
from equipart.models import build_encoder, save_encoder


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The file of a small untrained encoder, which tells the patterns apart."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("encoder") / "encoder.safetensors"
    save_encoder(build_encoder("tiny", size=16, widths=[8, 8], strides=[2, 2], grid=4), path)
    return path


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "photos", [15, 10, 5])


@pytest.fixture
def encoded(monkeypatch):
    """Lists, for each call of `cluster`, the ids that went to the encoder."""
    calls = []

    def watched(encoder, catalogue, rows, *rest):
        calls.append([catalogue.ids[row] for row in rows])
        return features.stream_features(encoder, catalogue, rows, *rest)

    monkeypatch.setattr(pipeline, "stream_features", watched)
    return calls
