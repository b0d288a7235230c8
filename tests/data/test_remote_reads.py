"""What is asked of a server to index and to read shards: from a stand-in for the Hugging Face Hub, and by signature."""

import io
import multiprocessing
import pickle
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants
from PIL import Image
from web_server import SIGNATURE, Handler, HubHandler, serving

from equipart_data import DataError, Loader, open_source
from equipart_data.sources.locations import VARIABLE
from equipart_data.sources.shards import storage
from equipart_data.sources.shards.find import find_shards
from equipart_data.sources.shards.formats import list_shard
from equipart_data.sources.shards.listing import Wanted
from shard_samples import write_folder, write_tar

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 128, 128, 3), dtype=np.uint8)
CHOSEN = np.array([1, 17, 33])  # too far apart to be read as one


def as_file(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "BMP")
    return file.getvalue()


FILES = {f"{number:02}.bmp": as_file(pixels) for number, pixels in enumerate(PIXELS)}
FILE_BYTES = len(FILES["00.bmp"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write_tar(folder / "a.tar", FILES)
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        for name, content in FILES.items():
            archive.writestr(name, content)
    table = pyarrow.table({"image": [{"bytes": content, "path": name} for name, content in FILES.items()]})
    pyarrow.parquet.write_table(table, folder / "a.parquet", row_group_size=8)
    write_folder(folder / "loose", [(name, content, 0) for name, content in FILES.items()])
    (folder / "parts").mkdir()
    for number in range(20):
        write_tar(folder / f"parts/{number}.tar", list(FILES.items())[2 * number : 2 * number + 2])
    return folder


@pytest.fixture(params=["hub", "signed"])
def server(request, folder, tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, "")
    monkeypatch.setenv("EQUIPART_INDEX_DIR", str(tmp_path))
    monkeypatch.setattr(storage, "FIRST_RETRY_SECONDS", 0)
    with serving(folder, HubHandler if request.param == "hub" else Handler) as server:
        server.is_private = request.param == "signed"
        server.url = (
            f"http://{server.host}/{{}}?{SIGNATURE}" if server.is_private else "hf://datasets/me/set/{}"
        ).format
        settings = {  # The library reads HF_ENDPOINT and the others as it is imported.
            "ENDPOINT": f"http://{server.host}",
            "HUGGINGFACE_CO_URL_TEMPLATE": f"http://{server.host}/{{repo_id}}/resolve/{{revision}}/{{filename}}",
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield server


def train_images(url):
    return open_source(url).splits["train"].images


@pytest.mark.parametrize(
    ("name", "per_image"),
    [
        ("a.tar", FILE_BYTES),
        ("a.zip", FILE_BYTES + 36),  # with its header
        ("loose", FILE_BYTES),
        ("a.parquet", 8 * FILE_BYTES + 2**17),  # its row group, and the footer and the small columns that follow
    ],
)
def test_an_image_costs_one_request_for_its_own_bytes(server, name, per_image):
    images = train_images(server.url(name))
    server.sent.clear()
    server.requests.clear()
    assert images.fetch(CHOSEN) == [FILES[f"{number:02}.bmp"] for number in CHOSEN]
    assert sum(server.sent) <= len(CHOSEN) * per_image
    assert server.requests.total() == len(CHOSEN) + (name == "a.parquet")


@pytest.mark.parametrize(("name", "share"), [("a.tar", 1.001), ("a.zip", 0.01), ("a.parquet", 0.25)])
def test_listing_reads_a_tar_file_once_and_little_of_the_others(server, name, share):
    found = find_shards(server.url(name))
    (shard,) = found.shards
    assert len(list_shard(found.storage, shard, Wanted(None, None), lambda count: None).names) == len(FILES)
    assert sum(server.sent) <= share * shard.size


@pytest.mark.parametrize("server", ["hub"], indirect=True)
@pytest.mark.parametrize("name", ["parts", "parts/{0..19}.tar"])
def test_threads_share_what_they_know_of_the_hub(server, name):
    images = train_images(server.url(name))
    assert sum(count for (_, path), count in server.requests.items() if path.startswith("/api/")) <= 3
    server.requests.clear()
    assert pickle.loads(pickle.dumps(images)).fetch(np.arange(40)) == list(FILES.values())  # as another rank has them
    assert sum(count for (_, path), count in server.requests.items() if path.startswith("/api/")) <= 2


def test_workers_and_forked_programs_read_too(server):
    images = train_images(server.url("parts/{0..19}.tar"))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_equal(images.read(3), PIXELS[3]), daemon=True
    )
    child.start()
    child.join(30)
    assert child.exitcode == 0
    server.sent.clear()
    with Loader(images, "cpu", workers=2) as loader:
        (batch,) = loader.load([np.arange(40)])
    assert np.array_equal(list(batch), PIXELS)
    assert len(server.sent) == 20 and sum(server.sent) < 1.02 * 40 * FILE_BYTES


@pytest.mark.parametrize("name", ["a.tar", "a.zip", "a.parquet", "loose"])
def test_access_that_ends_stops_the_reading_at_once(server, name):
    images = train_images(server.url(name))
    server.requests.clear()
    server.failure = lambda method, path: 403
    with pytest.raises(DataError, match=r"refuses the password or signature|403 Forbidden"):
        images.fetch(np.array([0]))
    assert server.requests.total() == 1
