"""Shards on a web server on loopback, which may fail and may ask for a password."""

import os
from urllib.parse import unquote

import numpy as np
import pytest
from data_samples import contents
from web_server import SECRET, SIGNATURE, serving

from commands import assert_same_run, equipart
from equipart.clusters import cluster, predict
from equipart.clusters.inputs import open_inputs
from equipart.errors import InputError
from equipart.training.config.overrides import as_typed
from equipart.training.evaluate import evaluate
from equipart_data import DataError, load_arrays, open_source
from equipart_data.sources.locations import VARIABLE, hide_credentials, with_credentials, without_credentials
from equipart_data.sources.shards import storage
from shard_samples import encoded, picture, samples, write_tar
from small_runs import small_overrides, small_run


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, "")
    monkeypatch.setenv("EQUIPART_INDEX_DIR", str(tmp_path / "index"))
    monkeypatch.setattr(storage, "FIRST_RETRY_SECONDS", 0)
    (tmp_path / "served/set/more").mkdir(parents=True)
    rows = samples(30)
    for number in range(3):
        write_tar(tmp_path / f"served/set/more/{number}.tar", [row[:2] for row in rows[number::3]])
    with serving(tmp_path / "served") as server:
        yield server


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
        ("az://box/a-?.tar", "az://box/a-?.tar"),
        ("az://box/a.tar?sv=2024&sig=a%2Fb", "az://box/a.tar"),
        ("x=s3://bucket/a.tar?X-Amz-Signature=1", "x=s3://bucket/a.tar"),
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


def test_each_signature_serves_what_it_was_given_for(monkeypatch):
    monkeypatch.setenv(VARIABLE, "https://h/val.tar?v\nhttps://h/set?s\nhttps://h/{0..3}.tar?r\nhttps://h/w/a*.tar?w")
    expected = {"val.tar": "?v", "val.tar.gz": "", "set/a.tar": "?s", "set2/a.tar": "", "2.tar": "?r", "w/": "?w"}
    for name, query in (expected | {"{0..3}.tar": "?r"}).items():
        assert with_credentials(f"https://h/{name}") == f"https://h/{name}{query}"


QUERIES = [
    f"X-Amz-Credential=KEY%2F20260101%2Fs3&X-Amz-SignedHeaders=host&X-Amz-Signature={SECRET}",
    f"sv=2024-01-01&se=2026-01-01T00:00:00Z&sig={SECRET}%2b%2F/+==",
    f"acl=/set/*~ip=::1~hmac={SECRET}&next=a?b",
    f"as=me@h.org/x&range={{0..1}}&sp=r,l&f[0]=(1)&sig={SECRET}&name=x.zip",
    f"rscd=attachment; filename*=UTF-8''ä.parquet; filename=\"a b\"&sig={SECRET}",
]


@pytest.mark.parametrize("query", QUERIES)
@pytest.mark.parametrize("name", ["set/more/1.tar", "set/more/{0..2}.tar", "set/m*/[01].tar", "set"])
def test_a_signature_is_sent_as_it_was_typed(web, name, query):
    web.is_private = True
    web.signature = lambda path: query.replace(" ", "%20").replace('"', "%22").replace("ä", "%C3%A4")
    source = open_source(f"http://{web.host}/{name}?{query}")
    assert (contents(source), source.skipped) == (contents(open_source(f"{web.folder}/{name}")), [])
    web.failure = lambda method, path: 500
    (reason,) = source.splits["train"].images.fetch(np.array([0]))
    assert "500" in reason and SECRET not in reason


@pytest.mark.parametrize(
    ("typed", "query"),
    [
        *((f"https://h/{{0..2}}.tar?{query}", query) for query in QUERIES),
        (f'"https://h/{{0..2}}.tar?{QUERIES[1]}"', QUERIES[1]),
        (r"https\://h/\{0..2\}.tar?a\=1\,2&sig\=3", "a=1,2&sig=3"),
        (r"'https://h/{0..2}.tar?n=\'\'a&sig=3'", "n=''a&sig=3"),
    ],
)
@pytest.mark.parametrize("is_sweep", [False, True])
def test_hydra_gets_no_signature_and_changes_none(monkeypatch, typed, query, is_sweep):
    monkeypatch.setenv(VARIABLE, "")
    (override,) = as_typed([f"data.root={typed}"], is_sweep=is_sweep)
    assert override == "data.root='https://h/{0..2}.tar'"
    assert with_credentials("https://h/1.tar") == f"https://h/1.tar?{query}"


def test_a_range_that_the_shell_has_expanded_is_refused(monkeypatch):
    monkeypatch.setenv(VARIABLE, "")
    with pytest.raises(InputError, match=r"h/9\.tar' is followed by .*h/10\.tar'; .* quotes"):
        as_typed([f"data.root=https://h/{number}.tar?{SIGNATURE}" for number in (9, 10)])
    assert as_typed(["data.root=a", "data.root=b"]) == ["data.root=a", "data.root=b"]


def test_each_shard_may_have_its_own_signature_and_any_name(web, monkeypatch):
    (web.folder / "set/more").rename(web.folder / "größe a::b")
    (web.folder / "größe a::b/3.tar").touch()
    web.is_private = True
    web.signature = lambda path: f"sig={path[-5]}"
    folder = f"http://{web.host}/größe a::b"
    monkeypatch.setenv(VARIABLE, "\n".join(f"{folder}/{number}.tar?sig={number}" for number in range(4)))
    source = open_source(folder + "/{0..3}.tar")
    assert (len(source.splits["train"].images), source.skipped) == (30, [("3.tar", "empty file")])


@pytest.mark.parametrize("status", [400, 403, 410])
def test_an_expired_signature_is_named_at_once(web, status):
    web.failure = lambda method, path: status
    with pytest.raises(DataError, match="refuses the password or signature"):
        open_source(f"http://{web.host}/a.tar?{SIGNATURE}")
    assert web.requests.total() == 1
    with pytest.raises(DataError, match="its path names no zip, tar or Parquet file"):
        open_source(f"http://{web.host}/download?{SIGNATURE}&name=a.tar")


def test_a_file_that_a_public_server_withholds_does_not_stop_the_reading(web):
    images = open_source(f"http://{web.host}/set/more/{{0..2}}.tar").splits["train"].images
    web.failure = lambda method, path: 403 if path.endswith("0.tar") else None
    assert [type(each) for each in images.fetch(np.array([0, 29]))] == [str, bytes]


def test_a_signature_in_the_wrong_place_is_not_repeated(web, tmp_path):
    url = f"http://{web.host}/set/more/0.tar?{SIGNATURE}"
    (tmp_path / "list.txt").write_text("a.png")
    for attempt in (lambda: load_arrays(url), lambda: open_source(tmp_path / "list.txt", image_root=url)):
        with pytest.raises(DataError, match=r"0\.tar") as caught:
            attempt()
        assert SECRET not in str(caught.value)
    (tmp_path / "subset.csv").write_text(f"id,subset_of\ncat/0000.png,{url}\nlost.png,{url}")
    ((_, reason),) = open_source(tmp_path / "subset.csv").skipped
    assert reason.endswith("0.tar")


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


@pytest.mark.slow
def test_commands_go_on_with_a_renewed_signature(web, tmp_path):
    def run(*arguments, status=0):
        variables = {VARIABLE: "", "EQUIPART_INDEX_DIR": str(tmp_path / "index"), "COLUMNS": "999"}
        (ending,) = equipart(*arguments, variables=lambda rank: variables)
        assert ending.status == status and SECRET not in ending.output, ending.output
        return ending.output

    def signed(query):
        web.signature = lambda path: query
        return f"http://{web.host}/set/more/{{0..2}}.tar?{query}"

    web.is_private = True
    small_run(web.folder / "set/more", tmp_path / "disk", kind="folder")
    old = signed(QUERIES[2])
    run("train", *small_overrides(old, tmp_path / "run", "train.max_steps=3", kind="folder"))
    options = "--k", 3, "--encoder", tmp_path / "disk", "--out", tmp_path / "out"
    run("cluster", old, *options)
    clusters = (tmp_path / "out/clusters.csv").read_bytes()

    new = signed(QUERIES[3])
    resume = "train", f"run_dir={tmp_path / 'run'}", "train.max_steps=null"
    assert "refuses the password or signature" in run(*resume, f"data.root={old}", status=1)
    run(*resume, f"data.root={new}")
    assert_same_run(tmp_path / "disk", tmp_path / "run")
    assert "30 of them embedded already" in run("cluster", new, *options)
    assert (tmp_path / "out/clusters.csv").read_bytes() == clusters
    assert "extra argument" in run("cluster", old, new, *options, status=2)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []
