"""A small file that would unpack to a great deal is refused before it takes the memory."""

import gzip
import struct
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from equipart.clusters.inputs import open_inputs
from equipart_data import open_source
from equipart_data.sources import unpacking
from equipart_data.sources.shards import parquet as parquet_shards
from shard_samples import encoded, write_tar

MIB = 2**20
LARGE = 32 * MIB
IMAGE = encoded(0)


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    for module in (unpacking, parquet_shards):
        monkeypatch.setattr(module, "ALWAYS_ALLOWED_BYTES", MIB)


def within_memory(action):
    tracemalloc.start()
    try:
        result = action()
        assert tracemalloc.get_traced_memory()[1] < LARGE // 2
    finally:
        tracemalloc.stop()
    return result


def header(name, size, kind=tarfile.REGTYPE):
    entry = tarfile.TarInfo(name)
    entry.size = size
    entry.type = kind
    return entry.tobuf()


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def repeated(value, count):
    """Stored once, in the column's dictionary."""
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [value])


def write_table(path, /, **columns):
    pq.write_table(pa.table(columns), path, compression="zstd", store_schema=False)


BOMBS = {
    "member.tar.gz": lambda path: path.write_bytes(gzip.compress(header("a.bmp", 5 * 2**30) + bytes(MIB))),
    "members.tgz": lambda path: write_tar(path, {f"{n}.bmp": bytes(MIB // 2) for n in range(9)}, "w:gz"),
    "misnamed.tar": lambda path: write_tar(path, {"a.txt": bytes(2 * MIB), "a.png": IMAGE}, "w:xz"),
    "zeros.tar.gz": lambda path: path.write_bytes(gzip.compress(bytes(LARGE), 1)[:9999]),
    "name.tar.gz": lambda path: path.write_bytes(gzip.compress(header("x", 2**30, tarfile.GNUTYPE_LONGNAME))),
    "member.zip": lambda path: write_zip(path, {"a.bmp": bytes(LARGE)}),
    "vectors.npz": lambda path: np.savez_compressed(path, embeddings=np.zeros((LARGE // 64, 8))),
    "image.parquet": lambda path: write_table(path, image=[bytes(LARGE)]),
    "images.parquet": lambda path: write_table(path, image=repeated(IMAGE + bytes(2**16), 512)),
    "images.npz": lambda path: np.savez_compressed(path, images=np.zeros((LARGE // 64, 8, 8), np.uint8)),
    "names.parquet": lambda path: write_table(path, image=[IMAGE] * 512, id=repeated("x" * 2**16, 512)),
    "paths.parquet": lambda path: write_table(path, path=repeated("x" * 2**16, 512)),
    "rows.parquet": lambda path: write_table(path, image=pa.nulls(2**21, pa.binary())),
    "vectors.parquet": lambda path: write_table(path, emb=pa.FixedSizeListArray.from_arrays(np.zeros(MIB), 64)),
    "empty_vectors.parquet": lambda path: write_table(path, emb=[[0.5] * 4096] + [None] * 4096),
}


@pytest.mark.parametrize("name", BOMBS)
def test_it_is_refused_with_a_remedy(tmp_path, name):
    BOMBS[name](tmp_path / name)

    def refuse():
        with pytest.raises(ValueError, match=r"unpacks from .* too much to hold in memory[.;] \w+"):
            open_inputs(tmp_path / name, {})

    within_memory(refuse)


def test_a_refused_shard_stops_the_others(tmp_path):
    write_tar(tmp_path / "a.tar", {"a.png": IMAGE})
    BOMBS["members.tgz"](tmp_path / "b.tgz")
    with pytest.raises(ValueError, match=r"b\.tgz unpacks from .* Decompress it"):
        open_source(tmp_path)


def test_one_image_in_every_row_of_a_larger_file_is_not_spelt_out(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_shards, "_SMALL_FILE_BYTES", 0)
    write_table(tmp_path / "a.parquet", image=repeated(IMAGE + bytes(2**16), 512))
    (reason,) = within_memory(lambda: open_source(tmp_path / "a.parquet").splits["train"].images.fetch(np.array([0])))
    assert "too much to hold in memory" in reason


@pytest.mark.slow
@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_large_members_cost_only_themselves(tmp_path, method):
    large = ["a.cls", "b.bmp", "metadata.csv"]
    members = {"a.png": IMAGE, "c.png": IMAGE.ljust(LARGE), "no_suffix": bytes(LARGE), "a.json": bytes(8 * MIB)}
    path = write_zip(tmp_path / "a.zip", members | dict.fromkeys(large, bytes(8 * MIB)), method)
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", LARGE) + b"\5\0", struct.pack("<I", 999) + b"\5\0"))
    source = within_memory(lambda: open_source(path))
    images = source.splits["train"].images
    assert (images.ids, sorted(dict(source.skipped))) == (["a.png", "c.png"], large)
    assert "CRC" in within_memory(lambda: images.fetch(np.array([1])))[0]  # It declares less than it holds.


@pytest.mark.parametrize("pattern", ["x-{0..99999}-{0..99999}.tar", "{0..999}/{0..999}/{0..9}*.tar", "{9..0}.tar"])
def test_a_pattern_stands_for_a_bounded_number_of_names(tmp_path, pattern):
    with pytest.raises(ValueError, match="must rise, and stand for at most 1,000,000 names"):
        open_source(tmp_path / pattern)
