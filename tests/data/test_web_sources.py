"""Shards on a web server on loopback, which may fail and may ask for a password."""

import base64
import os
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import pytest
from data_samples import contents

from equipart.clusters import cluster, predict
from equipart.clusters.inputs import open_inputs
from equipart.training.evaluate import evaluate
from equipart_data import DataError, open_source
from equipart_data.sources.locations import VARIABLE, hide_credentials, with_credentials, without_credentials
from equipart_data.sources.shards import storage
from shard_samples import encoded, picture, samples, write_tar
from small_runs import small_run

SECRET = "s3cr3t"
SIGNATURE = f"Expires=1&Signature={SECRET}%2F%3D"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        path, _, query = self.path.partition("?")
        server.requests[self.command, path] += 1
        is_allowed = self.headers["Authorization"] == "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
        file = server.folder / path.lstrip("/")
        if server.is_private and not (is_allowed or query == SIGNATURE):
            return self.answer(401)
        if status := server.failure(self.command, path):
            return self.answer(status)
        if file.is_dir():
            links = "".join(f'<a href="{each.name}{"/" * each.is_dir()}">x</a>' for each in file.iterdir())
            return self.answer(200, links.encode(), "text/html")
        if not file.exists():
            return self.answer(404)
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self.answer(206, file.read_bytes()[int(part[1]) : int(part[2]) + 1])
        return self.answer(200, file.read_bytes())

    do_HEAD = do_GET

    def answer(self, status, content=b"", kind="application/octet-stream"):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Content-Type", kind)
        self.send_header("ETag", '"same"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, "")
    monkeypatch.setenv("EQUIPART_INDEX_DIR", str(tmp_path / "index"))
    monkeypatch.setattr(storage, "FIRST_RETRY_SECONDS", 0)
    server = Server(("127.0.0.1", 0), Handler)
    server.folder = tmp_path / "served"
    (server.folder / "set/more").mkdir(parents=True)
    rows = samples(30)
    for number in range(3):
        write_tar(server.folder / f"set/more/{number}.tar", [row[:2] for row in rows[number::3]])
    server.host = f"127.0.0.1:{server.server_port}"
    server.is_private = False
    server.requests = Counter()
    server.failure = lambda method, path: None
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("status", [503, 429])
@pytest.mark.parametrize("name", ["set/more/{0..2}.tar", "set/more/*.tar", "set"])
def test_a_passing_failure_drops_no_shard(web, name, status):
    web.failure = lambda method, path: status if web.requests[method, path] in (1, 3) else None
    source = open_source(f"http://{web.host}/{name}")
    assert (contents(source), source.skipped) == (contents(open_source(f"{web.folder}/{name}")), [])


def test_only_a_404_means_that_a_shard_is_missing(web):
    url = f"http://{web.host}/set/more/{{0..3}}.tar"
    assert open_source(url).skipped == [("3.tar", "file not found")]
    web.failure = lambda method, path: 503 if path.endswith("1.tar") else None
    with pytest.raises(DataError, match=r"1\.tar cannot be reached.*503"):
        open_source(url)


def test_a_shard_with_the_same_size_and_tag_is_checked_by_its_bytes(web):
    for seed in (0, 1):
        write_tar(web.folder / "a.tar", {f"{seed}.png": encoded(seed)})
        images = open_source(f"http://{web.host}/a.tar").splits["train"].images
        assert (images.ids, images.read(0).tobytes()) == ([f"{seed}.png"], picture(seed).tobytes())


def ids_and_pixels(url):
    inputs = open_inputs(url, {})
    return (
        list(inputs.ids),
        inputs.skipped,
        np.stack([inputs.images["train"].read(index) for index in range(20)]).tolist(),
    )


@pytest.mark.slow
def test_all_ranks_use_rank_0_s_list_of_shards(web, ranks):
    """The shard appears as soon as one rank has missed it."""
    web.failure = lambda method, path: 404 if path.endswith("1.tar") and web.requests[method, path] == 1 else None
    url = f"http://{web.host}/set/more/{{0..2}}.tar"
    first, *others = ranks(3).run(ids_and_pixels, url)
    assert (len(first[0]), first[1]) == (20, [("1.tar", "file not found")])
    assert others == [first, first]


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("data.root='https://me:p@ss@h:80/a-{0..3}.tar'", "data.root='https://h:80/a-{0..3}.tar'"),
        ("x=s3://KEY:a/b+c@bucket/a,https://token@h/b?sig=1,http://h/c", "x=s3://bucket/a,https://h/b,http://h/c"),
        ("['https://h/{0..3}.tar?s=1','https://h/a[12].tar?s=2']", "['https://h/{0..3}.tar','https://h/a[12].tar']"),
        ("[https://h/{0..3}.tar?s=1,https://h/a[12].tar?s=2]", "[https://h/{0..3}.tar,https://h/a[12].tar]"),
        *((text, text) for text in ["http://h.org:80/a@v1/b.tar", "http://localhost:80/a@v1/b.tar"]),
        *((text, text) for text in ["abfs://box@me.net/a?.tar", "hf://datasets/a/b@v1/x", "http://h:80/a@b.tar"]),
    ],
)
def test_only_secrets_are_taken_out(monkeypatch, text, public):
    monkeypatch.setenv(VARIABLE, "")
    assert without_credentials(text) == public


@pytest.mark.parametrize(
    ("login", "path", "query"),
    [
        ("", "a.tar", "?rscd=filename*=UTF-8''a.tar&sig=1"),
        ("", "a.tar", '?rscd=filename="a b.tar"&sig=1'),
        ("", "a.tar", "?f[0]=1&auth[sig]=1"),
        ("", "john's/a.tar", "?sig=1"),
        *((login, "a.tar", "") for login in ["u:12,ab@", "u:1234/ab@", "u:2024?x@", "o'neil:pw@", "u:p'w@"]),
    ],
)
def test_a_url_may_hold_what_would_end_it_in_a_text(monkeypatch, login, path, query):
    url, public = f"https://{login}h/{path}{query}", f"https://h/{path}"
    for form in ("{}", '"{}"', "['{}', 'x']", "cannot read {} now"):
        monkeypatch.setenv(VARIABLE, "")
        assert hide_credentials(form.format(url)) == without_credentials(form.format(url)) == form.format(public)
        assert unquote(with_credentials(public)) == url


def test_a_whole_url_has_no_delimiters(monkeypatch):
    monkeypatch.setenv(VARIABLE, "")
    assert without_credentials("https://h/my dogs' set/a.tar?n=a b c&sig=[1]") == "https://h/my dogs' set/a.tar"
    assert with_credentials("https://h/my dogs' set/a.tar").endswith("?n=a b c&sig=[1]")


def test_a_secret_goes_only_where_it_came_from(monkeypatch):
    monkeypatch.setenv(VARIABLE, "")
    without_credentials("https://me:old@h/x https://me:p#w@h/a-{0..3}.tar?sig=1")
    assert with_credentials("https://h/a-2.tar") == "https://me:p%23w@h/a-2.tar?sig=1"
    assert with_credentials("https://h/b.tar") == "https://me:p%23w@h/b.tar"
    for url in ("http://h/a-2.tar", "https://h.org/a-2.tar", "https://h:81/a-2.tar"):
        assert with_credentials(url) == url


FORMS = {
    "password": lambda host, name: f"http://me:{SECRET}@{host}/{name}",
    "signature": lambda host, name: f"http://{host}/{name}?{SIGNATURE}",
}


@pytest.mark.parametrize("form", FORMS)
def test_no_message_holds_a_secret_and_its_lack_is_explained(web, form):
    web.is_private = True
    with pytest.raises(DataError, match=f"needs a password or a signature.* USER:PASSWORD@ before {web.host}"):
        open_source(f"http://{web.host}/set/more/0.tar")
    with pytest.raises(DataError, match="refuses the password or signature"):
        open_source(FORMS[form](web.host, "set/more/0.tar").replace(SECRET, "wrong"))
    images = open_source(FORMS[form](web.host, "set/more/0.tar")).splits["train"].images
    assert images.read(0).tobytes() == picture(0).tobytes()
    for status in (404, 500):
        web.failure = lambda method, path, status=status: status
        assert SECRET not in images.fetch(np.array([1]))[0]
        for name in ("a.tar", "{0..1}.tar", "folder"):
            with pytest.raises(DataError) as caught:
                open_source(FORMS[form](web.host, name))
            assert SECRET not in str(caught.getrepr(style="native", chain=True)).replace("{SECRET}", "")


def test_a_password_serves_a_whole_folder(web):
    web.is_private = True
    assert contents(open_source(FORMS["password"](web.host, "set"))) == contents(open_source(web.folder / "set"))


@pytest.mark.slow
def test_no_command_stores_or_prints_a_secret(web, tmp_path, capfd):
    small_run(web.folder / "set", tmp_path / "run", "train.max_steps=1", kind="folder")
    web.is_private = True
    url = FORMS["password"](web.host, "set/more/{0..3}.tar?" + SIGNATURE)
    summary = cluster(url, 3, tmp_path / "out", encoder=tmp_path / "run", device="cpu")
    assert summary["source"] == f"http://{web.host}/set/more/{{0..3}}.tar"
    os.environ[VARIABLE] = ""
    assert len(predict(tmp_path / "out", url, tmp_path / "new.csv", device="cpu")) == 30
    os.environ[VARIABLE] = ""
    evaluate(str(tmp_path / "run"), data=url, device="cpu")
    assert SECRET not in "".join(capfd.readouterr())
    assert [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []
