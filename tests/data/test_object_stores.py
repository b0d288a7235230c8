"""Against an S3 server on loopback. The credentials are dummies, and nothing looks for others."""

import asyncio
import os
import sys
import threading
from functools import partial

import fsspec
import numpy as np
import pytest
from aiobotocore.session import AioSession
from data_samples import contents

from commands import equipart
from equipart_data import DataError, Loader, open_source
from equipart_data.sources.shards import storage
from fresh_ranks import results
from shard_samples import picture, samples, write_archive, write_folder, write_parquet, write_webdataset
from small_runs import logged, small_run

ROWS = samples(24)


class Server:
    """moto's S3, which answers the next `failures` requests for objects with an error."""

    def __init__(self):
        from moto.server import create_backend_app

        self.app = create_backend_app("s3")
        self.failures = 0
        self.code = "OperationAborted"

    def __call__(self, environment, start_response):
        if self.failures and "HTTP_RANGE" in environment:
            self.failures -= 1
            start_response("400 Bad Request", [])  # s3fs and botocore would repeat a 503 themselves, slowly.
            return [f"<Error><Code>{self.code}</Code><Message>Try again</Message></Error>".encode()]
        return self.app(environment, start_response)


def use_server(variables, patch=None):
    patch = patch or pytest.MonkeyPatch()
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "FSSPEC_")) or name.upper().endswith("_PROXY"):
            patch.delenv(name)
    for name, value in variables.items():
        patch.setenv(name, value)
    patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": variables["AWS_ENDPOINT_URL"]})


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    from werkzeug.serving import make_server

    local = tmp_path_factory.mktemp("bucket")
    write_webdataset(local / "tar", ROWS, 10)
    write_webdataset(local / "gz", ROWS, 10, name="%d.tar.gz")
    write_parquet(local / "parquet", ROWS, 10)
    write_archive(local / "all", write_folder(local / "photos", ROWS), "zip")

    server = Server()
    server.local = local
    http = make_server("127.0.0.1", 0, server, threaded=True)
    threading.Thread(target=http.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        server.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{http.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        use_server(server.variables, patch)
        patch.setattr(storage, "FIRST_RETRY_SECONDS", 0)
        server.files = fsspec.filesystem("s3")
        server.files.mkdir("bucket")
        server.files.put(f"{local}/", "bucket/", recursive=True)
        yield server
        server.files.clear_instance_cache()
    http.shutdown()


def load(images, **options):
    with Loader(images, "cpu", **options) as loader:
        (batch,) = loader.load([np.arange(len(images))])
    return batch


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["tar", "tar/", "tar/shard-{000..002}.tar", "t*/*.tar", "gz", "parquet", "all.zip", "photos"]
)
def test_a_store_gives_what_a_disk_gives(s3, name):
    source = open_source(f"s3://bucket/{name}")
    assert contents(source) == contents(open_source(f"{s3.local}/{name}"))
    assert np.array_equal(list(load(source.splits["train"].images, workers=2)), [picture(n) for n in range(24)])


def test_passing_errors_are_retried_and_lasting_ones_are_named(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("EQUIPART_INDEX_DIR", str(tmp_path))
    s3.failures = 99
    with pytest.raises(DataError, match=r"s3://bucket/all\.zip cannot be reached.*Try again"):
        open_source("s3://bucket/all.zip")
    s3.failures = 3
    images = open_source("s3://bucket/all.zip").splits["train"].images
    s3.failures = 3
    assert (len(load(images)), s3.failures) == (24, 0)
    s3.failures = 99
    assert "cannot be reached" in load(images).failures[0][1]
    s3.failures = 0


def test_credentials_that_expire_stop_the_reading(s3, monkeypatch):
    images = open_source("s3://bucket/all.zip").splits["train"].images
    monkeypatch.setattr(s3, "failures", 99)
    monkeypatch.setattr(s3, "code", "ExpiredToken")
    with pytest.raises(DataError, match=r"all\.zip cannot be read"):
        images.fetch(np.array([0]))


def test_ranges_are_read_side_by_side_from_a_back_end_that_blocks(monkeypatch):
    both_asked = threading.Barrier(2)

    def cat_file(self, path, start, end):
        both_asked.wait(10)
        return bytes(end - start)

    monkeypatch.setattr(type(fsspec.filesystem("memory")), "cat_file", cat_file)
    monkeypatch.setattr(storage, "FIRST_RETRY_SECONDS", 0)
    assert storage.Storage("memory://set").read_ranges("a.tar", [(2**20, 2), (0, 1)]) == [bytes(2), bytes(1)]


def test_all_threads_share_one_client(s3, monkeypatch):
    clients = []
    create = AioSession._create_client

    async def create_slowly(*arguments, **options):
        clients.append(options)
        await asyncio.sleep(0.05)  # as when credentials are looked up
        return await create(*arguments, **options)

    monkeypatch.setattr(AioSession, "_create_client", create_slowly)
    monkeypatch.setitem(fsspec.config.conf["s3"], "default_block_size", 2**23)  # So no earlier client will do.
    images = open_source("s3://bucket/tar/shard-{000..002}.tar").splits["train"].images
    assert len(load(images, workers=2)) == 24
    assert len(clients) == 1


def test_a_name_may_hold_two_colons(s3):
    s3.files.put(str(s3.local / "all.zip"), "bucket/a::b/c::d.zip")
    assert len(open_source("s3://bucket/a::b").splits["train"].images) == 24


def test_a_changed_object_is_indexed_again(s3):
    for number in (0, 2):
        s3.files.put(str(s3.local / f"tar/shard-00{number}.tar"), "bucket/changing/a.tar")
        assert open_source("s3://bucket/changing").splits["train"].images.ids[0] == f"a.tar/{10 * number}.png"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://bucket/nothing.tar", "does not exist"),
        ("s3://bucket/nothing", "neither a folder with files nor"),
        ("s4://bucket/a.tar", "cannot be opened: Protocol not known"),
    ],
)
def test_a_wrong_url_is_named(s3, url, message):
    with pytest.raises(DataError, match=f"{url}.* {message}"):
        open_source(url)


def test_a_key_in_a_url_is_not_printed(s3, monkeypatch):
    monkeypatch.setenv("EQUIPART_CREDENTIALS", "")
    with pytest.raises(DataError, match=r"s3://bucket/all\.zip") as caught:
        open_source("s3://dummy:s3cr3t@bucket/all.zip")
    assert "s3cr3t" not in str(caught.value)


def test_a_missing_back_end_gets_its_install_command(s3, monkeypatch):
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(DataError, match="pip install s3fs"):
        open_source("s3://bucket/tar")


@pytest.mark.slow
def test_the_commands_take_a_url(s3, tmp_path):
    for name, root in {"store": "s3://bucket/tar", "disk": s3.local / "tar"}.items():
        small_run(root, tmp_path / name, "train.epochs=2", kind="folder")
    assert logged(tmp_path / "store") == logged(tmp_path / "disk")

    def run(*arguments):
        results(dict(enumerate(equipart(*arguments, before=partial(use_server, s3.variables)))))

    run("predict", tmp_path / "disk", "s3://bucket/tar", "--out", tmp_path / "predicted.csv")
    assert (tmp_path / "predicted.csv").read_bytes() == (tmp_path / "disk/clusters.csv").read_bytes()
    run("cluster", "s3://bucket/parquet", "--k", 3, "--encoder", tmp_path / "disk", "--out", tmp_path / "out")
    assert len((tmp_path / "out/clusters.csv").read_text().splitlines()) == 25
