import csv
import shutil

import numpy as np
import pytest
import yaml

from equipart.clusters import cluster, predict
from equipart.errors import InputError
from equipart.training.batches import ReadFailures
from equipart_data import Blocks, epoch_batches
from equipart_data import images as fetching
from shard_samples import encoded, samples, write_archive, write_folder, write_parquet, write_tar, write_webdataset
from small_runs import logged, small_run

ROWS = samples(130)
SHORT = ("train.precision=fp64", "train.epochs=2", "train.batch_size=31")
BLOCKS = ("train.shuffle=blocks", "train.shuffle_window=1")


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    root = tmp_path_factory.mktemp("stores")
    return {
        "folder": write_folder(root / "photos", ROWS),
        "zip": write_archive(root / "all", root / "photos", "zip"),
        "tar": write_webdataset(root / "tar", ROWS, 50),
        "parquet": write_parquet(root / "parquet", ROWS, 130, per_group=100),
    }


def run(root, run_dir, *overrides):
    summary = small_run(root, run_dir, *SHORT, *overrides, kind="folder")
    return summary.get("nmi")


def read_rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.reader(file))[1:]


@pytest.mark.slow
@pytest.mark.parametrize(("order", "shared"), [((), "parquet"), (BLOCKS, "tar")], ids=["all", "blocks"])
def test_the_losses_depend_on_neither_the_storage_nor_the_ranks(stores, ranks, tmp_path, order, shared):
    score = run(stores["folder"], tmp_path / "expected", *order)
    expected = logged(tmp_path / "expected")
    assert len(expected) == 8
    for kind in ("zip", "tar", "parquet"):
        assert run(stores[kind], tmp_path / kind, *order) == score
        assert logged(tmp_path / kind) == expected
    ranks(3).run(run, stores[shared], tmp_path / "three", *order)
    assert logged(tmp_path / "three") == pytest.approx(expected, abs=1e-9)


@pytest.mark.slow
def test_a_large_parquet_set_gets_the_block_order_and_resumes_in_it(ranks, tmp_path, monkeypatch):
    root = write_parquet(tmp_path / "parquet", ROWS, 50)
    run(root, tmp_path / "all", "train.max_steps=1")
    monkeypatch.setattr(fetching, "WINDOW_BYTES", 1000)
    run(root, tmp_path / "whole", "train.shuffle_window=8")
    run(root, tmp_path / "parts", "train.shuffle_window=8", "train.max_steps=3")
    assert yaml.safe_load((tmp_path / "parts/config.yaml").read_text())["train"]["shuffle"] == "blocks"
    ranks(3).run(run, root, tmp_path / "parts", "train.shuffle=auto")
    assert logged(tmp_path / "parts") == pytest.approx(logged(tmp_path / "whole"), abs=1e-9)
    assert logged(tmp_path / "all")[0] != pytest.approx(logged(tmp_path / "whole")[0])


@pytest.mark.parametrize(("count", "block_size"), [(9000, 3000), (200_000, 2000), (50_000, 100)])
def test_in_block_order_an_outage_stops_a_run_and_a_damaged_shard_does_not(count, block_size):
    blocks = Blocks(np.arange(0, count + 1, block_size), window=2)
    failures = ReadFailures([str(index) for index in range(count)], blocks)
    shard_size = max(count // 10, block_size)
    for epoch in range(3):
        for batch in epoch_batches(count, 250, seed=0, epoch=epoch, blocks=blocks):
            failures.record(len(batch), dict.fromkeys(batch[batch < shard_size].tolist(), "damaged"))
    assert len(failures.indices) == shard_size

    outage = epoch_batches(count, 250, seed=0, epoch=3, blocks=blocks)[: 33 * block_size // 250]
    with pytest.raises(InputError, match="images cannot be read"):
        for batch in outage:
            failures.record(len(batch), dict.fromkeys(batch.tolist(), "gone"))


@pytest.mark.slow
def test_every_command_lists_a_damaged_shard_and_notices_a_new_one(tmp_path):
    root = write_webdataset(tmp_path / "tar", ROWS[:60], 20)
    (root / "shard-001.tar").write_bytes(b"<html>")
    run(f"'{root}/shard-{{000..002}}.tar'", tmp_path / "run", "train.epochs=1")
    predict(tmp_path / "run", root, tmp_path / "new.csv", device="cpu")
    cluster(root, 3, tmp_path / "out", encoder=tmp_path / "run", device="cpu")
    for name in ("run/skipped.csv", "new.skipped.csv", "out/skipped.csv"):
        assert [row[0] for row in read_rows(tmp_path / name)] == ["shard-001.tar"]
    assert [row[:2] for row in read_rows(tmp_path / "new.csv")] == [
        row[:2] for row in read_rows(tmp_path / "run/clusters.csv")
    ]

    # Other pixels under the same names are embedded again.
    write_tar(root / "shard-000.tar", {f"{number}.png": encoded(0) for number in range(20)})
    cluster(root, 3, tmp_path / "out", device="cpu")
    assert len({tuple(row[1:]) for row in read_rows(tmp_path / "out/clusters.csv")[:20]}) == 1


@pytest.mark.slow
def test_every_command_takes_a_table_of_ids_with_its_root(tmp_path):
    images = write_folder(tmp_path / "elsewhere", ROWS[:60])
    table = tmp_path / "ids.csv"
    table.write_text("id,label,emb0,emb1\n" + "\n".join(f"{n},{ROWS[n][2]},1,{n}.5" for n in range(60)))
    assert run(table, tmp_path / "run", "train.epochs=1", f"data.image_root={images}") is not None
    predict(tmp_path / "run", table, tmp_path / "new.csv", root=images, device="cpu")
    summary = cluster(table, 3, tmp_path / "out", encoder=tmp_path / "run", root=images, device="cpu")
    assert summary["encoder"] == "tiny"  # With an encoder, the table's vectors are left out.
    for name in ("run/clusters.csv", "new.csv", "out/clusters.csv"):
        assert [row[0] for row in read_rows(tmp_path / name)] == [path for path, *_ in ROWS[:60]]


@pytest.mark.slow
def test_a_run_resumes_without_a_shard_that_was_damaged_and_refuses_other_images(tmp_path):
    root = write_webdataset(tmp_path / "tar", ROWS, 30)
    shard = root / "shard-001.tar"
    whole = shard.read_bytes()
    run(root, tmp_path / "run", *BLOCKS, "train.max_steps=2")
    shutil.copytree(tmp_path / "run", tmp_path / "expected")

    write_tar(root / "shard-009.tar", {"new.png": encoded(0)})
    with pytest.raises(ValueError, match=r"the shard shard-009\.tar is new"):
        run(root, tmp_path / "run")
    (root / "shard-009.tar").unlink()
    write_tar(shard, {f"{number}.png": encoded(0) for number in range(30, 60)})
    with pytest.raises(ValueError, match=r"shard-001\.tar has changed"):
        run(root, tmp_path / "run")

    # It goes on as a run does whose shard becomes unreadable while it trains.
    shard.write_bytes(whole[: len(whole) // 2])
    run(root, tmp_path / "run")
    for _, content, _ in ROWS[30:60]:
        whole = whole.replace(content, bytes(len(content)))
    shard.write_bytes(whole)
    run(root, tmp_path / "expected")
    assert logged(tmp_path / "run") == logged(tmp_path / "expected")
    assert read_rows(tmp_path / "run/clusters.csv") == read_rows(tmp_path / "expected/clusters.csv")
    assert sum(row[0].startswith("shard-001.tar/#") for row in read_rows(tmp_path / "run/skipped.csv")) == 30
